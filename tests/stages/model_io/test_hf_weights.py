import pytest
import torch

from stages.model_io.hf_weights import load_hf_tensors, to_hf_tensors
from stages.models.registry import FAMILIES
from tests.reference import randomised
from tests.tiny_models import build_language_model


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_round_trip_through_the_layout_of_transformers(family):
    expected = build_language_model(family)
    actual = randomised(build_language_model(family), seed=1)
    assert load_hf_tensors(actual, to_hf_tensors(expected, expected.state_dict())) == []
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_missing_tensor_is_returned_and_a_wrong_shape_is_refused():
    model = build_language_model("bert")
    tensors = to_hf_tensors(model, model.state_dict())
    del tensors["bert.encoder.layer.1.attention.self.key.bias"]
    assert load_hf_tensors(model, tensors) == ["backbone.blocks.1.attention.key.bias"]
    with pytest.raises(ValueError, match=r"has the shape \[1\], expected \[24\]"):
        load_hf_tensors(model, {"bert.pooler.dense.bias": torch.zeros(1)})
