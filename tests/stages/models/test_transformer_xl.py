import numpy as np
import pytest
import torch

from stages.models.packing import Batch
from stages.models.registry import FAMILIES
from stages.objectives.shards import Shards
from tests.batches import TOKEN_IDS, pack_dense
from tests.reference import twin_of
from tests.stages.models.causal_checks import assert_cached_logits_equal_uncached, assert_parity_with_transformers
from tests.tiny_models import build_language_model
from tests.toy import stored_rows


def test_logits_loss_and_gradients_equal_the_reference(toy_stream, prepare_batch):
    assert_parity_with_transformers("transformer-xl", toy_stream, prepare_batch)


def test_a_cache_gives_the_logits_of_one_pass():
    assert_cached_logits_equal_uncached("transformer-xl")


def compute_loss_in_segments(model, length, prepare_batch):
    total = 0
    memory = None
    for start in range(0, TOKEN_IDS.shape[1] - 1, length):
        segment = TOKEN_IDS[:, start : start + length + 1]
        batch = Batch(pack_dense(segment[:, :-1]), segment[:, 1:].flatten(), {}, {"reuse_length": length})
        sums, memory = model(prepare_batch(batch), memory)
        total += sums["loss"].item()
    return total, memory


def test_segments_with_full_memory_have_the_loss_of_one_pass(prepare_batch):
    def compute_loss(length, memory_length):
        model = build_language_model("transformer-xl", memory_length=memory_length)
        return compute_loss_in_segments(model, length, prepare_batch)[0]

    expected = compute_loss(40, memory_length=0)
    assert compute_loss(7, memory_length=40) == pytest.approx(expected, rel=1e-6)
    assert compute_loss(7, memory_length=3) != pytest.approx(expected, rel=1e-4)


def test_the_memory_equals_the_reference(prepare_batch):
    model = build_language_model("transformer-xl", memory_length=13)
    hf_model = twin_of(FAMILIES["transformer-xl"], model)
    mems = None
    for segment in np.split(TOKEN_IDS[:, :-1], 5, axis=1):
        mems = hf_model(torch.tensor(segment), mems=mems, use_mems=True).mems
    _, actual = compute_loss_in_segments(model, 8, prepare_batch)
    torch.testing.assert_close(actual, torch.stack(mems).permute(2, 0, 1, 3))


def test_a_short_row_leaves_the_same_memory_whatever_shares_its_batch(toy_stream, prepare_batch):
    model = build_language_model("transformer-xl", memory_length=30)
    rows = stored_rows(toy_stream)
    objective = Shards(toy_stream.folder).objective
    batches = [objective.batch(rows.take(indices)) for indices in ([len(rows) - 1], [len(rows) - 1, 0])]
    torch.testing.assert_close(*(model(prepare_batch(batch))[1][0] for batch in batches))
