import random
import re

import pyarrow as pa
import pytest

from stages.corpus import documents, shingles, sorting
from stages.corpus.documents import Corpus
from stages.corpus.overlap import GRAM, occurring
from stages.ingest import Ingest
from tests.harness import InlineWorkers, run_stage

ENGLISH = [f"w{number}" for number in range(40)]
CHINESE = [chr(0x4E00 + number) for number in range(40)]


@pytest.fixture
def corpus_of(tmp_path_factory):
    def corpus_of(lines, validation=0.0):
        folder = tmp_path_factory.mktemp("corpus")
        (folder / "a.txt").write_text("\n".join(lines), encoding="utf-8")
        stage = Ingest(sources=[str(folder / "a.txt")], split={"validation": validation})
        return Corpus(run_stage(stage, folder).folder)

    return corpus_of


def words(text):
    return tuple(re.findall(r"[a-z0-9]+|[\u4e00-\u9fff]", text.lower()))


def grams(text):
    found = words(text)
    return [found[start : start + GRAM] for start in range(len(found) - GRAM + 1)]


def naive(texts, corpus):
    stored = [each for chunk in corpus.chunks("train") for each in chunk.read()["sentences"].to_pylist()]
    known = {gram for sentences in stored for gram in grams("".join(sentences))}
    wholes = {words(text) for sentences in stored for text in (*sentences, "".join(sentences))} - {()}
    return [
        2 * sum(gram in known for gram in grams(text)) > len(grams(text)) if grams(text) else words(text) in wholes
        for text in texts
    ]


@pytest.mark.parametrize(("vocabulary", "space", "stop"), [(ENGLISH, " ", ". "), (CHINESE, "", "。")])
def test_the_answers_are_those_of_a_naive_search(corpus_of, monkeypatch, vocabulary, space, stop):
    for module in (documents, sorting):
        monkeypatch.setattr(module, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(shingles, "BLOCK", 1000)
    draw = random.Random(0)

    def sentence():
        return space.join(draw.choices(vocabulary, k=draw.randint(1, 20))).capitalize() + stop

    written = [[sentence() for _ in range(draw.randint(1, 5))] for _ in range(150)]
    corpus = corpus_of(map("".join, written), validation=0.3)
    texts = [draw.choice(each) + sentence() * draw.randint(0, 1) for each in written]
    texts += [" , ".join(words("".join(each))[draw.randint(0, 3) :]).upper() for each in written]
    expected = naive(texts, corpus)
    assert len(corpus.chunks("train")) > 2
    assert 80 < sum(expected) < 220
    assert occurring(pa.array(texts), [corpus], InlineWorkers()).tolist() == expected


def test_spelling_aside_a_text_is_found_inside_a_document_of_any_corpus(corpus_of):
    english = corpus_of(["I went. The café (sadly) doesn’t serve well-made tea, and it's cold. Truly awful!"])
    chinese = corpus_of(["昨天点的外卖，送了2个小时才到，ＯＫ吗？", "很好。好吃"])
    expected = {
        "the cafe -LRB- sadly -RRB- does n't serve well - made tea , and it 's cold .": True,
        "送 了 ２ 个 小时 才 到 , ok 吗": True,
        "truly awful": True,
        "很好，好吃！": True,
        "well-made tea": False,
        "the cafe sadly does not serve well made coffee and it is cold": False,
        "...": False,
        "": False,
    }
    assert occurring(pa.array(expected), [english, chinese], InlineWorkers()).tolist() == list(expected.values())
    assert occurring(pa.array(["truly awful"]), [], InlineWorkers()).tolist() == [False]
    assert occurring(pa.array([], pa.string()), [english], InlineWorkers()).tolist() == []
