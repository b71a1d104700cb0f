"""ModernBERT through the stages."""

import pytest
import transformers

from stages.objectives.shards import Shards
from tests.reference import bert_inputs, load_whole
from tests.toy import stored_rows
from tests.training import assert_same_model, pretrain, resume_on_changing_workers


def test_it_learns_from_pairs_and_is_a_stock_masked_language_model(tmp_path, toy_masks):
    options = {"width": 32, "inner": 48, "batch_size": 16, "steps": 100, "log_steps": 50, "validation_rows": 2048}
    model = pretrain(tmp_path, toy_masks, family="modernbert", **options)
    twin = load_whole(transformers.AutoModelForMaskedLM, model)
    inputs, labels, _ = bert_inputs(stored_rows(toy_masks, "validation"))
    loss = twin(inputs["input_ids"], inputs["attention_mask"], labels=labels).loss.item()
    assert model.result.metrics["loss"] == pytest.approx(loss, abs=1e-4)
    assert loss < -Shards(toy_masks.folder).log_frequencies[labels[labels >= 0]].mean() - 0.2
    assert "nsp_loss" not in model.result.metrics
    assert set(transformers.AutoTokenizer.from_pretrained(model.folder.path)("a")) == {"input_ids", "attention_mask"}


def test_it_resumes_on_other_workers_and_zero_stages(tmp_path, toy_masks):
    unbroken = pretrain(tmp_path / "unbroken", toy_masks, family="modernbert")
    assert_same_model(resume_on_changing_workers(tmp_path, toy_masks, family="modernbert"), unbroken)
