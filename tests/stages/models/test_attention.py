import pytest
import torch
from torch._subclasses import FakeTensorMode

from stages.models.attention import build_attention_metadata
from stages.models.devices import CPU
from tests.stages.models.attention_checks import WINDOWS, assert_attention_equals_reference, build_ragged_batch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("outputs_only", [False, True])
@pytest.mark.parametrize("document_ends", [(), (0, 30, 90)])
@pytest.mark.parametrize("window", WINDOWS)
def test_outputs_and_gradients_equal_a_masked_softmax(prepare_batch, window, document_ends, outputs_only, dtype):
    assert_attention_equals_reference("sdpa", prepare_batch, WINDOWS[window], document_ends, outputs_only, dtype)


def test_flash_attention_accepts_the_call_for_sequences_of_any_lengths():
    sequences = CPU.transfer(build_ragged_batch().sequences)
    metadata = build_attention_metadata("varlen", sequences, WINDOWS["local"])
    with FakeTensorMode(allow_non_fake_inputs=True):
        query, key, value = torch.empty(3, len(sequences.input_ids), 2, 16)
        assert metadata.attend(query, key, value, 0.0).shape == query.shape
