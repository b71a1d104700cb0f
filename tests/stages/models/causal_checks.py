"""The checks that GPT and Transformer-XL share."""

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from stages.models.devices import CPU
from stages.models.registry import FAMILIES
from stages.objectives.shards import Shards
from tests.batches import TOKEN_IDS, pack_dense
from tests.reference import assert_same_gradients, twin_of
from tests.tiny_models import build_language_model
from tests.toy import stored_rows


def assert_parity_with_transformers(family, shards, prepare_batch):
    model = build_language_model(family)
    hf_model = twin_of(FAMILIES[family], model)
    all_rows = stored_rows(shards)
    rows = all_rows.take([0, len(all_rows) - 1, 7])
    tokens = pad_sequence([torch.tensor(row) for row in rows["tokens"].to_pylist()], True, padding_value=-100)
    valid_mask = tokens[:, 1:] >= 0
    assert not valid_mask.all()
    expected_logits = hf_model(tokens[:, :-1].clamp(min=0)).logits[valid_mask]
    batch = Shards(shards.folder).objective.batch(rows)
    actual_logits = model.compute_logits(prepare_batch(batch).sequences)
    torch.testing.assert_close(actual_logits[: len(batch.labels)], expected_logits)
    actual = model(prepare_batch(batch))[0]["loss"] / batch.counts["loss"]
    expected = cross_entropy(expected_logits, tokens[:, 1:][valid_mask])
    torch.testing.assert_close(actual, expected)
    (actual + expected).backward()
    assert_same_gradients(model, hf_model)


def assert_cached_logits_equal_uncached(family):
    model = build_language_model(family)
    cache = None
    segment_logits = []
    for segment in np.split(TOKEN_IDS, [9, 10, 11, 30], axis=1):
        logits, cache = model.predict_next_tokens(CPU.transfer(pack_dense(segment)), cache)
        segment_logits.append(logits.unflatten(0, segment.shape))
    expected = model.compute_logits(CPU.transfer(pack_dense(TOKEN_IDS)))
    torch.testing.assert_close(torch.cat(segment_logits, dim=1).flatten(0, 1), expected)
