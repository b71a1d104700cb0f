import pytest
import torch
from torch.nn import functional

from stages.models import loss
from stages.models.loss import compute_cross_entropy
from stages.models.packing import IGNORE_INDEX

LABELS = {
    "all targets": torch.arange(50),
    "ignored labels": torch.arange(50).where(torch.arange(50) % 20 > 9, IGNORE_INDEX),
    "only ignored labels": torch.full((50,), IGNORE_INDEX),
    "no targets": torch.arange(0),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.bfloat16, 0.012)])
@pytest.mark.parametrize("chunk_size", [512, 7])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("case", LABELS)
def test_losses_and_gradients_equal_cross_entropy(monkeypatch, case, has_bias, chunk_size, dtype, tolerance):
    monkeypatch.setattr(loss, "CPU_CHUNK_TARGETS", chunk_size)
    torch.manual_seed(0)
    labels = LABELS[case]
    hidden_states = torch.randn(len(labels), 12, requires_grad=True)
    weight = (torch.randn(50, 12) / 3).requires_grad_()
    bias = torch.randn(50, requires_grad=True) if has_bias else None
    inputs = [hidden_states, weight, bias][: 2 + has_bias]

    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        total, token_losses = compute_cross_entropy(hidden_states, weight, bias, labels)
        with torch.no_grad():
            assert compute_cross_entropy(hidden_states, weight, bias, labels)[0] == total
    actual_values = [total, token_losses, *torch.autograd.grad(0.3 * total, inputs)]
    losses = functional.cross_entropy(functional.linear(*inputs), labels, ignore_index=IGNORE_INDEX, reduction="none")
    expected_values = [losses.sum(), losses, *torch.autograd.grad(0.3 * losses.sum(), inputs)]
    for actual, expected in zip(actual_values, expected_values, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("offset", [-200.0, 0.0, 200.0])
def test_losses_are_exact_at_extreme_logits(offset):
    bias = torch.tensor([0.0, -150.0, -1.0]) + offset
    _, actual = compute_cross_entropy(torch.zeros(2, 4), torch.randn(3, 4), bias, torch.tensor([0, 1]))
    assert actual.tolist() == pytest.approx([0.3133, 150.3133], abs=1e-3)


def test_bf16_keeps_the_losses_of_logits_that_share_a_large_offset_as_gpt2s_do():
    torch.manual_seed(0)
    hidden_states = torch.randn(64, 16)
    weight = torch.randn(50, 16) / 2
    labels = torch.randint(50, (64,))
    hidden_states[:, 0] = 100
    weight[:, 0] = -1 + torch.randn(50) / 100
    with torch.autocast("cpu", torch.bfloat16):
        _, actual = compute_cross_entropy(hidden_states, weight, None, labels)
    expected = functional.cross_entropy(hidden_states @ weight.T, labels, reduction="none")
    torch.testing.assert_close(actual, expected, atol=0.06, rtol=0)
