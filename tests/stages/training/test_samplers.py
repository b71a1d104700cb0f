from collections import namedtuple
from dataclasses import dataclass, field

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from stages.training.loader import compute_micro_batch_ranges
from stages.training.samplers import ContiguousStreamSampler, EvaluationSampler, ShuffledSampler, sample_rows

Block = namedtuple("Block", "first rows")
block_sizes = st.lists(st.integers(1, 9), min_size=1, max_size=150)


@dataclass
class NumberedSource:
    streams: list
    reads: list = field(default_factory=list)

    def read(self, block, epoch):
        self.reads.append(block)
        return pa.table({"row": range(block.first, block.first + block.rows), "epoch": [epoch] * block.rows})


def build_source(*streams):
    first, built = 0, []
    for sizes in streams:
        built.append([Block(first + sum(sizes[:index]), size) for index, size in enumerate(sizes)])
        first += sum(sizes)
    return NumberedSource(built)


@given(block_sizes, st.integers(1, 40))
def test_each_epoch_has_every_row_once_with_its_own_draw(sizes, batch_size):
    total, sampler = sum(sizes), ShuffledSampler(build_source(sizes), batch_size, seed=1)
    rows = pa.concat_tables(sampler.get_rows(step, 0, batch_size) for step in range(2 * total // batch_size + 1))
    for epoch in range(2):
        part = rows.slice(epoch * total, total)
        assert sorted(part["row"].to_pylist()) == list(range(total))
        assert set(part["epoch"].to_pylist()) == {epoch}


@given(block_sizes, st.integers(1, 40), st.integers(1, 9), st.integers(1, 5), st.integers(0, 10**6))
def test_any_workers_slice_the_same_global_batch(sizes, batch_size, micro_batch_size, world_size, step):
    ranges_by_rank = [
        compute_micro_batch_ranges(batch_size, micro_batch_size, rank, world_size) for rank in range(world_size)
    ]
    assert len({len(ranges) for ranges in ranges_by_rank}) == 1
    spans = [(start, stop) for ranges in ranges_by_rank for start, stop in ranges if start < stop]
    assert max(stop - start for start, stop in spans) <= micro_batch_size
    parts = [ShuffledSampler(build_source(sizes), batch_size, seed=1).get_rows(step, *span) for span in spans]
    assert pa.concat_tables(parts) == ShuffledSampler(build_source(sizes), batch_size, seed=1).get_rows(
        step, 0, batch_size
    )


def test_a_late_step_reads_one_window_of_blocks():
    source = build_source([100] * 1000)
    ShuffledSampler(source, 10, seed=0).get_rows(10**9, 0, 10)
    assert len(source.reads) <= 64


def test_epochs_and_seeds_shuffle_differently():
    batches = [
        ShuffledSampler(build_source([50] * 4), 200, seed).get_rows(step, 0, 200) for seed in (0, 1) for step in (0, 1)
    ]
    assert len({tuple(batch["row"].to_pylist()) for batch in batches}) == 4


@given(block_sizes, st.integers(1, 12), st.booleans())
def test_slots_continue_from_step_to_step_and_keep_their_direction(sizes, batch_size, is_bidirectional):
    total, sampler = (
        sum(sizes),
        ContiguousStreamSampler(build_source(*[sizes] * (1 + is_bidirectional)), batch_size, seed=1),
    )
    steps = [sampler.get_rows(step, 0, batch_size) for step in range(2 * sampler.steps_per_epoch)]
    backward = (
        [False] * batch_size if not is_bidirectional else [slot >= (batch_size + 1) // 2 for slot in range(batch_size)]
    )
    for step, rows in enumerate(steps):
        assert [row >= total for row in rows["row"].to_pylist()] == backward
        assert set(rows["epoch"].to_pylist()) == {step // sampler.steps_per_epoch}
        assert sampler.is_continuation(step) == (step not in (0, sampler.steps_per_epoch))
        if sampler.is_continuation(step):
            assert ((rows["row"].to_numpy() - steps[step - 1]["row"].to_numpy()) == 1).all()
    late = ContiguousStreamSampler(build_source(*[sizes] * (1 + is_bidirectional)), batch_size, seed=1)
    assert late.get_rows(len(steps) - 1, batch_size // 2, batch_size) == steps[-1].slice(batch_size // 2)


def test_an_epoch_of_slots_reads_no_row_twice_and_leaves_less_than_a_batch():
    sampler = ContiguousStreamSampler(build_source([7] * 15), 8, seed=0)
    for epoch in range(2):
        rows = [row for step in range(13) for row in sampler.get_rows(13 * epoch + step, 0, 8)["row"].to_pylist()]
        assert len(set(rows)) == 104


@given(st.integers(1, 120), st.integers(1, 40))
def test_evaluation_gives_each_row_once_in_contiguous_slots(total, slot_count):
    sampler = EvaluationSampler(pa.table({"row": range(total)}), slot_count)
    steps = [sampler.get_rows(step, 0, slot_count)["row"].to_pylist() for step in range(sampler.step_count)]
    assert [rows[slot] for slot in range(slot_count) for rows in steps if slot < len(rows)] == list(range(total))


def test_a_sample_is_spread_over_the_source_or_is_all_of_it():
    rows = sample_rows(build_source([100] * 200), 320)["row"].to_pylist()
    assert (len(rows), rows[0], rows[-1] // 100) == (320, 0, 199)
    assert sample_rows(build_source([3] * 40), 1000)["row"].to_pylist() == list(range(120))
