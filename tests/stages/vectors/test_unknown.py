import subprocess
import sys

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.tokenization.arrays import texts_of
from stages.tokenization.encoding import encode
from stages.vectors.ngrams import Hashing, NGrams
from stages.vectors.stored import Vectors
from stages.vectors.unknown import UnknownWords
from tests.stages.vectors.made import noise, vectors_of

WORDS = [f"word{number}" for number in range(60)]
HASHING = Hashing(3, 6, 2_000_000)
THEIRS = noise(62, 12)
OURS = THEIRS @ noise(12, 8, seed=1) + 1


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    buckets = np.unique(HASHING.bags([*WORDS, "北京"])[0])
    ngrams = NGrams(HASHING, buckets, noise(len(buckets), 8))
    return vectors_of(tmp_path_factory.mktemp("ours"), WORDS, OURS[:60], ngrams=ngrams)


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    return vectors_of(tmp_path_factory.mktemp("larger"), [*WORDS, "Zebra", "yak"], THEIRS, lowercase=False)


def test_vectors_are_told_from_other_folders(ours, tmp_path):
    assert Vectors.are_in(ours.folder)
    assert not Vectors.are_in(Folder.at(tmp_path))


def test_unk_gives_every_word_the_one_vector(ours):
    assert UnknownWords.of(ours, "unk")(texts_of(["a", "b"])).tolist() == [[0.25] * 8] * 2


def test_a_random_vector_belongs_to_its_word_and_has_the_trained_scale(ours):
    unknown = UnknownWords.of(ours, "random")
    question, passage = (
        unknown(encode(ours.vocabulary, texts_of([text])).unknown) for text in ("word1 Zebra", "yak word2 gnu zebra")
    )
    assert np.array_equal(question[0], passage[2])
    many = unknown(texts_of([f"new{number}" for number in range(2000)]))
    assert len(np.unique(many, axis=0)) == 2000
    assert np.square(many).mean() == pytest.approx(np.square(OURS[:60]).mean(), rel=0.03)
    assert np.abs(np.corrcoef(many.T) - np.eye(8)).max() < 0.1


def test_a_random_vector_is_the_same_in_another_process(ours, tmp_path):
    unknown = UnknownWords.of(ours, "random")
    unknown.save(Folder.at(tmp_path))
    program = (
        "from stages.vectors.unknown import *; from stages.tokenization.arrays import texts_of;"
        f"print(UnknownWords.load(Folder.at({str(tmp_path)!r}))(texts_of(['zebra'])).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == str(unknown(texts_of(["zebra"])).tolist())


def test_pretrained_maps_the_larger_set_into_our_space_and_else_is_random(ours, larger):
    unknown = UnknownWords.of(ours, "pretrained", larger)
    found = unknown(texts_of(["zebra", "yak", "gnu"]))
    np.testing.assert_allclose(found[:2], OURS[60:], atol=1e-4)
    assert np.array_equal(found[2:], UnknownWords.of(ours, "random")(texts_of(["gnu"])))
    assert unknown.borrowed.index.words == ["Zebra", "yak"]


@pytest.mark.parametrize(("word", "count"), [("a", 1), ("where", 14), ("naïve", 14), ("北京", 5), ("x" * 500, 394)])
def test_a_word_has_its_ngrams_of_three_to_six_and_its_chinese_characters(word, count):
    buckets, offsets = HASHING.bags(["other", word, "words"])
    assert offsets[2] - offsets[1] == count
    assert np.array_equal(buckets[offsets[1] : offsets[2]], HASHING.bags([word])[0])


def test_characters_gives_the_mean_of_the_ngrams_and_else_is_random(ours):
    trained = dict(zip(ours.ngrams.buckets, ours.ngrams.matrix, strict=True))
    found = UnknownWords.of(ours, "characters")(texts_of(["wordy", "南京", "qqq"]))
    for vector, word in zip(found, ["wordy", "南京"], strict=False):
        rows = [trained.get(bucket, np.zeros(8)) for bucket in HASHING.bags([word])[0]]
        np.testing.assert_allclose(vector, np.mean(rows, 0), atol=1e-6)
    assert np.array_equal(found[2:], UnknownWords.of(ours, "random")(texts_of(["qqq"])))


@pytest.mark.parametrize(("strategy", "files"), [("unk", 1), ("random", 1), ("pretrained", 3), ("characters", 4)])
def test_a_saved_strategy_needs_nothing_else(ours, larger, tmp_path, strategy, files):
    unknown, folder = UnknownWords.of(ours, strategy, larger), Folder.at(tmp_path)
    unknown.save(folder)
    spellings = texts_of(["zebra", "wordy", "qqq", "zebra"])
    reloaded = UnknownWords.load(folder)
    assert np.array_equal(reloaded(spellings), unknown(spellings))
    assert (reloaded(spellings).dtype, reloaded(texts_of([])).shape, len(folder.names())) == (np.float32, (0, 8), files)


def test_a_strategy_that_lacks_what_it_needs_is_refused(ours, larger, tmp_path):
    with pytest.raises(UserError, match="method: fasttext"):
        UnknownWords.of(larger, "characters")
    with pytest.raises(UserError, match="larger set"):
        UnknownWords.of(ours, "pretrained")
    with pytest.raises(UserError, match="these share 1"):
        UnknownWords.of(ours, "pretrained", vectors_of(tmp_path, ["word1", "mot"], noise(2, 4)))
