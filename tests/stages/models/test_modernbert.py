import pytest
import torch
import transformers

from stages.model_io.artifact import build_hf_config
from stages.models.config import ModelConfig
from stages.models.heads import SequenceClassificationModel
from stages.models.packing import pack_sequences
from stages.models.registry import FAMILIES
from stages.objectives.shards import Shards
from stages.pretrain import Pretrain
from tests.batches import build_unlabeled_batch
from tests.reference import assert_same_gradients, bert_inputs, randomised, twin_of
from tests.toy import shards_of, stored_rows

FAMILY = FAMILIES["modernbert"]


def build_config(shards, **overrides):
    size = Shards(shards.folder).objective.vocabulary.size
    return ModelConfig(
        size,
        hidden_size=32,
        num_heads=4,
        intermediate_size=48,
        max_positions=48,
        window_size=6,
        global_rope_theta=300,
        local_rope_theta=20,
        **overrides,
    )


@pytest.fixture
def rows(toy_masks):
    rows = stored_rows(toy_masks)
    return rows.take([*range(9), len(rows) - 2])  # ragged pairs


@pytest.mark.parametrize("layers", [3, 4])  # the last block is local, or global
def test_losses_and_gradients_equal_the_reference(toy_masks, rows, layers, prepare_batch):
    model = randomised(FAMILY.language_model_class(build_config(toy_masks, num_layers=layers)))
    batch, hf_model = Shards(toy_masks.folder).objective.batch(rows), twin_of(FAMILY, model)
    inputs, labels, _ = bert_inputs(rows)
    actual = model(prepare_batch(batch))[0]["loss"] / batch.counts["loss"]
    expected = hf_model(inputs["input_ids"], inputs["attention_mask"], labels=labels).loss
    torch.testing.assert_close(actual, expected)
    (actual + expected).backward()
    assert_same_gradients(model, hf_model)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_classifier_pools_ragged_rows_as_the_reference_does(toy_masks, rows, pooling, prepare_batch):
    model = randomised(SequenceClassificationModel(FAMILY, build_config(toy_masks, num_layers=2, pooling=pooling), 2))
    inputs, _, _ = bert_inputs(rows)
    ids, valid_mask = inputs["input_ids"], inputs["attention_mask"]
    packed = pack_sequences(ids.numpy(), valid_mask.sum(1).numpy(), (valid_mask.cumsum(1) == 1).numpy())
    torch.testing.assert_close(
        model.compute_logits(prepare_batch(build_unlabeled_batch(packed)).sequences),
        twin_of(FAMILY, model)(ids, valid_mask).logits,
    )


def test_base_is_the_published_size():
    with torch.device("meta"):
        model = FAMILY.language_model_class(
            Pretrain(shards="masks", family="modernbert", size="base").build_config(50368, 128)
        )
        hf_model = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**build_hf_config(FAMILY, model)))
    assert sum(parameter.numel() for parameter in model.parameters()) == hf_model.num_parameters() == 149_655_232


def test_each_document_of_a_packed_row_is_read_as_if_it_were_alone(tmp_path, toy_corpus, prepare_batch):
    shards = shards_of(tmp_path, toy_corpus, nsp=False, length=48)
    objective, rows = Shards(shards.folder).objective, stored_rows(shards).slice(0, 30)
    model = randomised(FAMILY.language_model_class(build_config(shards, num_layers=3)))
    hf_model, (inputs, labels, _) = twin_of(FAMILY, model), bert_inputs(rows)
    losses = []
    for ids, row_labels in zip(inputs["input_ids"], labels, strict=True):
        ends = ((ids == objective.vocabulary.sep).nonzero()[:-1, 0] + 1).tolist()
        for document_ids, document_labels in zip(ids.tensor_split(ends), row_labels.tensor_split(ends), strict=True):
            losses.append(
                torch.nn.functional.cross_entropy(
                    hf_model(document_ids[None]).logits[0], document_labels, reduction="sum"
                )
            )
    assert len(losses) > len(rows) + 5
    actual, expected = model(prepare_batch(objective.batch(rows)))[0]["loss"] / 200, sum(losses) / 200
    torch.testing.assert_close(actual, expected)
    (actual + expected).backward()
    assert_same_gradients(model, hf_model)
