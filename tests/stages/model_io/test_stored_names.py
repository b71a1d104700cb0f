import pytest
import torch

from stages.model_io.stored_names import from_stored_tensors, to_stored_tensors
from stages.models.registry import FAMILIES
from tests.tiny_models import build_language_model


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_round_trip_through_format_1(family):
    model = build_language_model(family)
    expected = dict(model.named_parameters())
    torch.testing.assert_close(from_stored_tensors(model, to_stored_tensors(model, expected)), expected, rtol=0, atol=0)


def test_a_fused_projection_is_stored_as_separate_tensors():
    model = build_language_model("bert")
    stored = to_stored_tensors(model, model.state_dict())
    actual = torch.cat([stored[f"backbone.blocks.0.attention.{name}.weight"] for name in ("query", "key", "value")])
    assert torch.equal(actual, model.backbone.blocks[0].attention.qkv.weight)
    assert torch.equal(stored["backbone.words.weight"], model.backbone.token_embedding.weight)
