"""Compares an attention backend with a softmax over all tokens, under a mask that is built in plain Python."""

import numpy as np
import torch

from stages.models.attention import CAUSAL_WINDOW, FULL_WINDOW, Window, build_attention_metadata
from stages.models.packing import pack_sequences, split_documents
from tests.batches import build_unlabeled_batch

LENGTHS = np.array([70, 1, 33, 16])
WINDOWS = {"full": FULL_WINDOW, "causal": CAUSAL_WINDOW, "local": Window(5, 20)}


def build_ragged_batch(document_ends=()):
    """Every third token is an output."""
    positions = np.tile(np.arange(LENGTHS.max()), (len(LENGTHS), 1))
    sequences = pack_sequences(positions, LENGTHS, (positions % 3 == 0) & (positions < LENGTHS[:, None]))
    if document_ends:
        sequences = split_documents(sequences, np.isin(np.arange(LENGTHS.sum()), document_ends))
    return build_unlabeled_batch(sequences)


def assert_attention_equals_reference(backend, prepare_batch, window, document_ends, outputs_only, dtype):
    batch = build_ragged_batch(document_ends)
    sequences = prepare_batch(batch).sequences
    token_count = int(LENGTHS.sum())
    last_tokens = [*(LENGTHS.cumsum() - 1).tolist(), *document_ends]
    span_ids = [sum(index > last for last in last_tokens) for index in range(token_count)]
    is_visible = torch.tensor(
        [
            [
                key_span == query_span and -window.left <= key - query <= window.right
                for key, key_span in enumerate(span_ids)
            ]
            for query, query_span in enumerate(span_ids)
        ]
    )
    torch.manual_seed(0)
    inputs = torch.randn(3, len(sequences.input_ids), 2, 24).to(dtype).float().requires_grad_()
    query, key, value = inputs[:, :token_count].transpose(1, 2)
    scores = (query @ key.mT / 24**0.5).masked_fill(~is_visible, -torch.inf)
    expected = (scores.softmax(2) @ value).transpose(0, 1)
    if outputs_only:
        expected = expected[batch.sequences.output_indices]

    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        metadata = build_attention_metadata(backend, sequences, window, outputs_only)
        output = metadata.attend(*inputs.to(dtype), 0.0)
    assert output.isfinite().all()
    actual = output[: len(expected)].float()
    tolerance = 0.012 if dtype == torch.bfloat16 else 3e-6
    assert (actual - expected).norm() <= tolerance * expected.norm()
    grad_output = torch.randn_like(expected)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(item, inputs, grad_output)[0] for item in (actual, expected)
    )
    assert (actual_gradient - expected_gradient).norm() <= tolerance * expected_gradient.norm()
