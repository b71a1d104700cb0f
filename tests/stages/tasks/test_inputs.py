import numpy as np
import pyarrow as pa
import pytest
import transformers
from hypothesis import given, strategies

from pipeline.folder import Folder
from stages.tasks.inputs import summarised, windows
from stages.tokenization.spans import Spans
from stages.tokenization.vocabulary import Vocabulary

FIRSTS = ["The music.", "The old garden hides the very old swamp.", "The old garden hides music."]
SECONDS = ["The thunder brings very old noise.", "Old.", "The old garden hides the very old swamp."]


@pytest.fixture
def vocabulary(toy_corpus):
    return Vocabulary.load(toy_corpus["vocab"].folder)


@pytest.mark.parametrize("template", ["bert", "xlnet", "causal"])
@pytest.mark.parametrize("length", [8, 13, 14, 200])
@pytest.mark.parametrize("texts", [{"text": FIRSTS}, {"text": FIRSTS, "text_pair": SECONDS}])
def test_rows_are_those_of_the_saved_tokenizer(tmp_path, vocabulary, template, length, texts):
    vocabulary.save(Folder.at(tmp_path), template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = tokenizer(**texts, truncation=True, max_length=length)
    rows = summarised(vocabulary, template, pa.table(texts), length, "start")
    assert rows["tokens"].to_pylist() == expected["input_ids"]
    assert rows["segments"].to_pylist() == expected.get(
        "token_type_ids", [[0] * len(ids) for ids in expected["input_ids"]]
    )
    assert rows["truncated"].to_pylist() == [max(0, len(ids) - length) for ids in tokenizer(**texts)["input_ids"]]


def test_a_long_text_keeps_its_start_its_end_or_both(vocabulary):
    whole = vocabulary.tokenizer.encode(FIRSTS[1]).ids
    for keep, expected in {"start": whole[:8], "end": whole[-8:], "ends": whole[:2] + whole[-6:]}.items():
        (row,) = summarised(vocabulary, "bert", pa.table({"text": FIRSTS[1:2]}), 10, keep)["tokens"].to_pylist()
        assert row[1:-1] == expected != whole


@given(strategies.integers(0, 60), strategies.integers(1, 20), strategies.integers(0, 30))
def test_windows_fit_and_their_middles_cover_the_text_once(length, room, overlap):
    cut = windows(Spans(np.array([7]), np.array([length])), np.array([room]), overlap)
    owned = [token for start, size in zip(*cut.own, strict=True) for token in range(start, start + size)]
    assert owned == list(range(7, 7 + length))
    assert cut.spans.lengths.max() <= room
    assert (cut.spans.starts <= cut.own.starts).all()
    assert (sum(cut.own) <= sum(cut.spans)).all()
