import pytest
import torch

from stages.models.dropout import Dropout, apply_dropout


def test_elements_are_dropped_independently_at_the_given_rate():
    inputs = torch.ones(301, 333, requires_grad=True)
    torch.manual_seed(0)
    output = apply_dropout(inputs, 0.3)
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert torch.equal(torch.autograd.grad(output.sum(), inputs)[0], output)
    keep_mask = output != 0
    assert keep_mask.double().mean() == pytest.approx(0.7, abs=0.01)
    for other_mask in (keep_mask.roll(1, 0), keep_mask.roll(1, 1), apply_dropout(inputs, 0.3) != 0):
        assert (keep_mask & other_mask).double().mean() == pytest.approx(0.49, abs=0.01)


def test_mask_follows_the_seed_and_evaluation_has_none():
    dropout = Dropout(0.5)
    inputs = torch.randn(7, 9)
    outputs = []
    for _ in range(2):
        torch.manual_seed(3)
        outputs.append(dropout(inputs))
    assert torch.equal(*outputs)
    assert torch.equal(dropout.eval()(inputs), inputs)
