"""The objectives that read the corpus as one stream: permutations, and the next token."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.stage import Inspection
from stages.objectives.plm import Permutation
from stages.objectives.shards import Shards
from stages.shard import Shard
from stages.training.samplers import ContiguousStreamSampler
from tests.reference import sees
from tests.toy import corpus_of, reviews, shards_of, stored_rows

CLS, SEP, MASK, EOD = range(2, 6)


def stream_of(toy_corpus, vocabulary, backward=False):
    documents = pq.read_table(f"{toy_corpus['corpus'].folder}/train")["sentences"].to_pylist()
    encoded = [vocabulary.tokenizer.encode("".join(sentences)).ids for sentences in documents]
    way = -1 if backward else 1
    return [token for ids in encoded[::way] for token in [*ids[::way], EOD]]


@settings(max_examples=10)
@given(st.integers(16, 300), st.sampled_from([None, 3, 8]), st.integers(0, 1), st.integers(0, 9))
def test_rows_follow_the_stream_and_fit_the_template(tmp_path_factory, toy_corpus, length, reuse_len, backward, seed):
    options = {"objective": "plm", "length": length, "reuse_len": reuse_len, "bi_data": True}
    shards = shards_of(tmp_path_factory.mktemp("orders"), toy_corpus, seed, **options)
    stream = stream_of(toy_corpus, Shards(shards.folder).objective.vocabulary, backward)
    rows, reuse = stored_rows(shards, stream=backward).to_pylist(), reuse_len or length // 2
    assert 0 <= len(stream) - (len(rows) - 1) * reuse - (length - 3) < reuse
    for number, row in enumerate(rows):
        tokens, split = row["tokens"], row["first_length"] - 1
        assert len(tokens) == length
        assert row["backward"] == backward
        assert reuse < split < length - 3
        assert [place for place, token in enumerate(tokens) if token in (CLS, SEP, MASK)] == [
            split,
            length - 2,
            length - 1,
        ]
        assert tokens[-2:] == [SEP, CLS]
        text = tokens[:split] + tokens[split + 1 : -2] * row["is_next"]
        assert text == stream[number * reuse :][: len(text)]
        assert len(set(row["order"])) == len(row["order"]) == round(length / 6) + 3
        assert {split, length - 2, length - 1} <= set(row["order"])
        assert row["order"] == sorted(row["order"], key=lambda place: place >= reuse)


def test_half_the_targets_are_in_each_half_and_half_the_rows_continue(tmp_path, toy_corpus, toy_orders):
    for row in stored_rows(shards_of(tmp_path, toy_corpus, objective="plm")).to_pylist():
        assert (sum(place < 64 for place in row["order"]), len(row["order"])) == (11, 21 + 3)
    assert stored_rows(toy_orders)["is_next"].to_numpy().mean() == pytest.approx(0.5, abs=0.05)


def drawn(length, pieces_a_word, rows):
    objective = Permutation(None, length, seed=0, reuse_len=None, bi_data=False)
    starts_word = [place % pieces_a_word == 0 for place in range(length)]
    table = pa.table({"row": range(rows), "word_starts": [starts_word] * rows, "first_length": [length - 4] * rows})
    table = table.append_column("order", objective.draw(table, 0)["order"])
    return table, objective.ranks(table)[1]


def test_spans_are_whole_words_one_to_five_long_with_chance_as_one_over_the_length():
    _, is_target = drawn(12000, pieces_a_word=2, rows=50)
    edges = np.flatnonzero(np.diff(is_target.ravel(), prepend=False, append=False))
    starts, lengths = edges[::2], edges[1::2] - edges[::2]
    assert ((starts % 2 == 0) & (lengths % 2 == 0)).mean() > 0.95
    harmonic = 1 / np.arange(1, 6)
    assert np.bincount(lengths)[2:12:2] / len(lengths) == pytest.approx(harmonic / harmonic.sum(), abs=0.03)


def test_the_order_is_uniformly_random():
    table, _ = drawn(128, pieces_a_word=1, rows=4000)
    first_part = np.array(table["order"].to_pylist())[:, :11]
    assert np.bincount(first_part.argmin(1)) / 4000 == pytest.approx([1 / 11] * 11, abs=0.02)


@pytest.mark.parametrize(("batch_size", "length"), [(1, 32), (3, 33), (4, 128)])
def test_no_lane_ever_remembers_or_repeats_a_token_of_its_row(tmp_path, batch_size, length):
    """Every word is different, and the memory is taken to hold all that its lane has read in the epoch."""
    documents = [" ".join(f"w{document}x{word}" for word in range(53)) for document in range(20)]
    inputs = corpus_of(tmp_path, documents, validation=0, kind="word", min_count=1)
    source = Shards(shards_of(tmp_path, inputs, objective="plm", length=length, bi_data=True).folder).split("train")
    order = ContiguousStreamSampler(source, batch_size, seed=0)
    for step in range(4 * order.steps_per_epoch):
        if not order.is_continuation(step):
            memories = [set() for _ in range(batch_size)]
        for memory, tokens in zip(memories, order.get_rows(step, 0, batch_size)["tokens"].to_pylist(), strict=True):
            words = [token for token in tokens if token > EOD]
            assert len(set(words) - memory) == len(words) > length // 2
            memory.update(tokens[: length // 2])


def test_a_stored_draw_takes_under_half_a_byte_a_token(tmp_path):
    inputs = corpus_of(tmp_path, [text for text, _ in reviews(2000)], validation=0, size=70)
    one, three = (shards_of(tmp_path / str(draws), inputs, objective="plm", draws=draws) for draws in (1, 3))
    added = sum(three.folder.sizes().values()) - sum(one.folder.sizes().values())
    assert 0.1 < added / 2 / one.result.counts["tokens"] < 0.5


def test_held_out_rows_read_forward_only(toy_orders):
    assert len(Shards(toy_orders.folder).split("validation").streams) == 1


def test_inspect_draws_the_masks_that_the_rules_give(toy_orders):
    rows = stored_rows(toy_orders).slice(0, 1)
    (row,), masks = rows.to_pylist(), Shards(toy_orders.folder).objective.masks(rows)
    strict = np.array([[sees(row, 16, query, key) for key in range(32)] for query in range(32)])
    assert (masks["content stream"] == strict | np.eye(32, dtype=bool)).all()
    targets = sorted(set(row["order"]) - {row["first_length"] - 1, 30, 31})
    assert (masks["query stream"][targets] == strict[targets]).all()

    stage = Shard(corpus="corpus", vocab="vocab", objective="plm")
    shown = [part.plain for part in stage.inspect(Inspection(toy_orders, {}, seed=0, rows=1))]
    dots = [sum((ord(cell) - 0x2800).bit_count() for cell in shown[at] if cell != "\n") for at in (3, 5)]
    assert dots == [mask.sum() for mask in masks.values()]
    assert shown[1].split("\n")[-1].replace("| ", "").split()[row["order"][0]].startswith("1:")


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_causal_rows_predict_every_token_once(tmp_path, toy_corpus, direction):
    shards = shards_of(tmp_path, toy_corpus, objective="causal", length=19, direction=direction)
    objective = Shards(shards.folder).objective
    batch, stream = (
        objective.batch(stored_rows(shards)),
        stream_of(toy_corpus, objective.vocabulary, direction == "backward"),
    )
    assert batch.labels.tolist() == stream
    assert batch.sequences.input_ids.tolist() == [EOD, *stream[:-1]]


def test_another_objectives_option_is_refused():
    with pytest.raises(ValueError, match="`bi_data` is an option of `objective: plm`"):
        Shard(corpus="corpus", vocab="vocab", bi_data=True)
