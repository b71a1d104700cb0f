import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.models.devices import CPU
from stages.models.packing import Batch
from stages.models.registry import FAMILIES
from stages.objectives.shards import Shards
from tests.batches import add_filler, pack_dense
from tests.reference import assert_same_gradients, twin_of, xlnet_inputs
from tests.tiny_models import build_language_model
from tests.toy import shards_of, stored_rows

XLNET = FAMILIES["xlnet"]


def build_xlnet(vocab_size=70, memory_length=24):
    return build_language_model("xlnet", vocab_size=vocab_size, memory_length=memory_length)


def compute_logits(model, batch, memory):
    hidden_states, memory = model.run_query_stream(batch, memory)
    return model.project_to_vocabulary(hidden_states), memory


@pytest.mark.parametrize("bi_data", [False, True])
def test_logits_memories_and_gradients_equal_the_reference_over_three_rows(toy_orders, bi_data, prepare_batch):
    model, objective = build_xlnet(), Shards(toy_orders.folder).objective
    hf_model = twin_of(XLNET, model, reuse_len=16, bi_data=bi_data)
    forward, other = stored_rows(toy_orders), stored_rows(toy_orders, stream=int(bi_data))
    memory = mems = None
    for step in range(3):
        rows = pa.concat_tables([forward.take([step, 50 + step]), other.take([100 + step, 200 + step])])
        batch, (inputs, labels) = prepare_batch(objective.batch(rows)), xlnet_inputs(rows, reuse=16)
        expected = hf_model(**inputs, labels=labels, mems=mems, use_mems=True)
        torch.testing.assert_close(
            compute_logits(model, batch, memory)[0][: labels.numel()], expected.logits.flatten(0, 1)
        )
        sums, memory = model(batch, memory)
        mems = expected.mems
        torch.testing.assert_close(memory, torch.stack(mems).permute(2, 0, 1, 3))
        torch.testing.assert_close(loss := sums["loss"] / batch.counts["loss"], expected.loss)
        (loss + expected.loss).backward()
    assert memory.shape[2] == 24
    assert_same_gradients(model, hf_model)


@settings(max_examples=12)
@given(
    st.booleans(),
    st.integers(17, 45),
    st.sampled_from([None, 1, 5, 9]),
    st.integers(0, 1),
    st.integers(0, 300),
    st.integers(0, 3),
)
def test_no_target_reaches_its_own_logits_or_earlier_ones(
    tmp_path_factory, toy_corpus, has_filler, length, reuse, stream, first_row, epoch
):
    """Over two consecutive rows. The second's reuse part repeats the text of the first's second part."""
    options = {"objective": "plm", "length": length, "reuse_len": reuse, "bi_data": True}
    shards = shards_of(tmp_path_factory.mktemp("orders"), toy_corpus, **options)
    model, objective = build_xlnet(memory_length=length), Shards(shards.folder).objective
    stored = stored_rows(shards, epoch=epoch, stream=stream).slice(first_row, 2)
    rows = stored.to_pylist()

    @torch.no_grad()
    def compute_target_logits(changed_row=None, position=0):
        """Of both rows, by row and position, once a token of the text is changed wherever the rows hold it."""
        logits_by_target, memory = {}, None
        for row_index, row in enumerate(rows):
            batch = objective.batch(stored.slice(row_index, 1))
            if changed_row is not None:
                same_token = position + (changed_row - row_index) * objective.reuse
                separator_indices = (row["first_length"] - 1, rows[changed_row]["first_length"] - 1)
                if row_index == changed_row or (
                    0 <= same_token < separator_indices[0] and position < separator_indices[1]
                ):
                    batch.sequences.input_ids[same_token] = 6 + (batch.sequences.input_ids[same_token] + 1) % 60
            scores, memory = compute_logits(model, CPU.transfer(add_filler(batch) if has_filler else batch), memory)
            logits_by_target |= {
                (row_index, int(index)): score
                for index, score in zip(batch.sequences.output_indices, scores, strict=False)
            }
        return logits_by_target

    before = compute_target_logits()
    for row_index, position in before:
        after, order = compute_target_logits(row_index, position), rows[row_index]["order"]
        for other in (other for row, other in before if row == row_index):
            unchanged = torch.equal(before[row_index, other], after[row_index, other])
            assert unchanged == (order.index(other) <= order.index(position))


@pytest.mark.parametrize("order", [(1, 2, 3, 4), (3, 1, 4, 2)])
def test_the_probabilities_of_all_sequences_sum_to_one(order, prepare_batch):
    sequences = np.array(list(itertools.product(range(3), repeat=4)))
    packed = pack_dense(sequences)._replace(permutation_ranks=np.tile(order, len(sequences)))
    batch = prepare_batch(Batch(packed, sequences.ravel(), {}, {"reuse_length": 2}))
    logits, _ = compute_logits(build_xlnet(vocab_size=3), batch, None)
    losses = torch.nn.functional.cross_entropy(
        logits[: sequences.size], batch.labels[: sequences.size], reduction="none"
    )
    probabilities = (-losses.view(-1, 4).sum(1)).exp()
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-5)
    assert probabilities.max() > 2 * probabilities.min()
