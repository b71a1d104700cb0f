import numpy as np
import pytest
import torch
import transformers

from stages.model_io.artifact import build_hf_config
from stages.models.config import ModelConfig
from stages.models.devices import CPU, Device
from stages.models.packing import pack_sequences
from stages.models.registry import FAMILIES
from stages.objectives.shards import Shards
from stages.pretrain import Pretrain
from tests.batches import build_unlabeled_batch
from tests.reference import assert_same_gradients, bert_inputs, bert_losses, randomised, twin_of
from tests.toy import stored_rows

BERT = FAMILIES["bert"]


@pytest.fixture
def model(toy_masks):
    size = Shards(toy_masks.folder).objective.vocabulary.size
    return randomised(
        BERT.language_model_class(
            ModelConfig(size, num_layers=3, hidden_size=32, num_heads=4, intermediate_size=48, max_positions=48)
        )
    )


@pytest.fixture
def rows(toy_masks):
    rows = stored_rows(toy_masks)
    return rows.take([*range(9), len(rows) - 2])  # ragged, and the last has no next-sentence label


def test_logits_equal_the_reference_at_every_token(model, rows, prepare_batch):
    inputs, _, _ = bert_inputs(rows)
    valid_mask = inputs["attention_mask"].bool()
    packed = pack_sequences(
        inputs["input_ids"].numpy(), valid_mask.sum(1).numpy(), valid_mask.numpy(), inputs["token_type_ids"].numpy()
    )
    assert not valid_mask.all()
    actual = model.predict_masked_tokens(prepare_batch(build_unlabeled_batch(packed)).sequences)
    expected = twin_of(BERT, model)(**inputs).prediction_logits[valid_mask]
    torch.testing.assert_close(actual[: len(packed.output_indices)], expected)


def test_losses_and_gradients_equal_the_reference(model, rows, toy_masks, prepare_batch):
    batch = Shards(toy_masks.folder).objective.batch(rows)
    assert batch.counts["nsp_loss"] == len(rows) - 1
    sums, _ = model(prepare_batch(batch))
    actual = [sums[name] / batch.counts[name] for name in ("loss", "nsp_loss")]
    hf_model = twin_of(BERT, model)
    expected = bert_losses(hf_model, rows)
    torch.testing.assert_close(actual, expected)
    sum(actual).backward()
    sum(expected).backward()
    assert_same_gradients(model, hf_model)


def test_bf16_gradients_stay_close_to_fp32(model, rows, toy_masks, prepare_batch):
    batch = prepare_batch(Shards(toy_masks.folder).objective.batch(rows))
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        with Device(CPU.torch_device, dtype).autocast():
            sums, _ = model(batch)
        parts = torch.autograd.grad(sums["loss"] + sums["nsp_loss"], list(model.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()


def test_a_batch_without_targets_adds_zero_and_reaches_every_parameter(model, rows, toy_masks, prepare_batch):
    for name in ("targets", "replacements"):
        emptied = rows[name].combine_chunks().take(np.zeros(len(rows), int))
        emptied = type(emptied).from_arrays(np.zeros(len(rows) + 1, np.int32), emptied.values)
        rows = rows.set_column(rows.column_names.index(name), name, emptied)
    sums, _ = model(prepare_batch(Shards(toy_masks.folder).objective.batch(rows)))
    (sums["loss"] + sums["nsp_loss"]).backward()
    assert sums["loss"] == 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(("size", "parameters"), [("base", 110_106_428), ("large", 336_226_108)])
def test_sizes_are_the_published_ones(size, parameters):
    with torch.device("meta"):
        model = BERT.language_model_class(Pretrain(shards="masks", size=size).build_config(30522, 128))
        hf_model = transformers.BertForPreTraining(transformers.BertConfig(**build_hf_config(BERT, model)))
    assert sum(parameter.numel() for parameter in model.parameters()) == hf_model.num_parameters() == parameters
