"""The GPU's attention backends against attention that is written out in fp64."""

import numpy as np
import pytest
import torch

from stages.models.attention import CAUSAL_WINDOW, FULL_WINDOW, Window, build_attention_metadata
from stages.models.devices import Device
from stages.models.packing import Batch, pack_concatenated, split_documents
from stages.models.static_shapes import BatchShape, pad_batch

LENGTHS = np.array([300, 7, 1, 130, 64])
TOKEN_COUNT = int(LENGTHS.sum())
DOCUMENT_ENDS = [40, 41, 350]


def run_backend(backend, sequences, window, inputs, grad_output):
    device = Device.select(True, "bf16")
    fused = torch.stack(inputs, dim=1).to(device.torch_device, torch.bfloat16).requires_grad_()
    inputs = fused.unbind(1)  # strided, as a model's are
    with device.autocast():
        output = build_attention_metadata(backend, device.transfer(sequences), window).attend(*inputs, 0.0)
    gradients = torch.autograd.grad(output, inputs, grad_output.to(output))
    return [tensor.cpu().double() for tensor in (output, *gradients)]


def run_reference(is_visible, inputs, grad_output):
    inputs = [tensor.bfloat16().double().requires_grad_() for tensor in inputs]
    query, key, value = (tensor.transpose(0, 1) for tensor in inputs)
    scores = (query @ key.mT / query.shape[2] ** 0.5).masked_fill(~is_visible, -torch.inf)
    output = (scores.softmax(2) @ value).transpose(0, 1)
    return [output, *torch.autograd.grad(output, inputs, grad_output.double())]


def assert_close(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual[: len(expected)] - expected).norm() <= 0.012 * expected.norm()


@pytest.mark.parametrize("window", [FULL_WINDOW, CAUSAL_WINDOW, Window(64, 64)])
@pytest.mark.parametrize(("backend", "head_dim"), [("sdpa", 64), ("varlen", 64), ("varlen", 24)])
def test_backend_matches_reference_with_documents_and_filler(backend, head_dim, window):
    sequences = pack_concatenated(np.zeros(TOKEN_COUNT, int), LENGTHS)
    sequences = split_documents(sequences, np.isin(np.arange(TOKEN_COUNT), DOCUMENT_ENDS))
    batch = pad_batch(Batch(sequences, np.zeros(TOKEN_COUNT, int), {}, {}), BatchShape(896, 896, 16, 304, 304))
    torch.manual_seed(0)
    *inputs, grad_output = torch.randn(4, 896, 3, head_dim)
    grad_output[TOKEN_COUNT:] = 0

    indices = torch.arange(TOKEN_COUNT)
    spans = torch.bucketize(indices, torch.tensor(sorted([*DOCUMENT_ENDS, *(LENGTHS.cumsum() - 1)])))
    offsets = indices - indices[:, None]
    is_visible = (spans == spans[:, None]) & (offsets >= -window.left) & (offsets <= window.right)
    actual = run_backend(backend, batch.sequences, window, inputs, grad_output)
    assert_close(
        actual, run_reference(is_visible, [tensor[:TOKEN_COUNT] for tensor in inputs], grad_output[:TOKEN_COUNT])
    )
    assert actual[0].isfinite().all()
    assert not any(gradient[TOKEN_COUNT:].any() for gradient in actual[1:])
