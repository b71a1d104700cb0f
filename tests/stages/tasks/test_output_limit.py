"""A translation that reaches its output limit says so."""

import pytest
import torch

from pipeline.folder import Folder
from stages.model_io.artifact import save_model
from stages.models.config import ModelConfig
from stages.models.registry import FAMILIES
from stages.models.transformer import TranslationModel
from stages.tasks.answering import answer
from stages.tokenization.vocabulary import Vocabulary


@pytest.mark.parametrize("reaches_limit", [False, True])
def test_translation_reports_whether_it_reached_the_output_limit(tmp_path, monkeypatch, toy_corpus, reaches_limit):
    vocabulary = Vocabulary.load(toy_corpus["vocab"].folder)
    model = TranslationModel(ModelConfig(vocabulary.size, 1, 8, 1, 8, max_positions=64))
    model.initialize()
    directory = Folder.at(tmp_path)
    save_model(FAMILIES["transformer"], model, vocabulary, 64, {"clozeline": {}}, directory, model.state_dict())
    decode = TranslationModel.decode

    def decode_with_end_bias(*arguments):
        return decode(*arguments).index_fill(-1, torch.tensor([vocabulary.eod]), -100 if reaches_limit else 100)

    monkeypatch.setattr(TranslationModel, "decode", decode_with_end_bias)
    for prediction in answer(directory, ["old", "old garden music"], {"precision": "fp32"}):
        assert prediction.data["reached_output_limit"] is reaches_limit
        assert prediction.line.endswith("\t[incomplete: reached the output limit]") is reaches_limit
