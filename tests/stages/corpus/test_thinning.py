"""Near-duplicate removal and quality filters."""

import random
import re
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest

from pipeline.errors import UserError
from stages.corpus import minhash, pieces, shingles, sorting
from stages.corpus.documents import SPLITS, Corpus
from stages.ingest import Ingest
from tests.harness import run_stage

LANGUAGES = {
    "english": ([f"w{number}" for number in range(2000)], " "),
    "chinese": ([chr(0x4E00 + number) for number in range(2000)], ""),
}


@pytest.fixture
def ingest(tmp_path_factory):
    def ingest(*sources, **options):
        folder = tmp_path_factory.mktemp("corpus")
        for number, lines in enumerate(sources):
            (folder / f"{number}.txt").write_text("\n".join(lines), encoding="utf-8")
        paths = [str(folder / f"{number}.txt") for number in range(len(sources))]
        stage = Ingest(sources=[{"path": path, "documents": "line"} for path in paths], **options)
        artifact = run_stage(stage, folder)
        ingest.counts = artifact.result.counts
        ingest.content = {name: artifact.folder.read(name) for name in artifact.folder.sizes()}
        chunks = [chunk for split in SPLITS for chunk in Corpus(artifact.folder).chunks(split)]
        return {"".join(each) for chunk in chunks for each in chunk.read()["sentences"].to_pylist()}

    return ingest


def shingled(text):
    words = re.findall(r"[a-z0-9]+|[\u4e00-\u9fff]", text)
    return {tuple(words[start : start + 5]) for start in range(max(1, len(words) - 4))}


def jaccard(one, other):
    return len(one & other) / len(one | other)


def pairs(language, count, length):
    """Texts, each with a copy in which up to one word in twelve is changed."""
    (vocabulary, space), draw = LANGUAGES[language], random.Random(0)
    for _ in range(count):
        words, rate = draw.choices(vocabulary, k=length), draw.random() / 12
        yield space.join(words), space.join(draw.choice(vocabulary) if draw.random() < rate else word for word in words)


@pytest.mark.parametrize("length", [3, 12, 60, 1500])
@pytest.mark.parametrize("language", LANGUAGES)
def test_sketches_estimate_the_exact_jaccard_similarity(language, length):
    originals, copies = zip(*pairs(language, 60, length), strict=True)
    exact = np.array([jaccard(shingled(one), shingled(other)) for one, other in zip(originals, copies, strict=True)])
    errors = (minhash.sketches(pa.array(originals)) == minhash.sketches(pa.array(copies))).mean(axis=1) - exact
    assert abs(errors.mean()) < 0.015
    assert abs(errors).max() < 0.15


@pytest.mark.parametrize("threshold", [0.6, 0.8])
@pytest.mark.parametrize("language", LANGUAGES)
def test_copies_above_the_threshold_go_from_the_later_source_and_others_stay(ingest, language, threshold):
    originals, copies = zip(*pairs(language, 200, 150), strict=True)
    kept = ingest(originals, copies, near_duplicates=threshold, split={"test": 0.5})
    assert kept >= set(originals)
    exact = {other: jaccard(shingled(one), shingled(other)) for one, other in zip(originals, copies, strict=True)}
    alike = [copy in kept for copy in copies if threshold + 0.1 < exact[copy] < 1]
    unlike = [copy in kept for copy in copies if exact[copy] < threshold - 0.12]
    assert min(len(alike), len(unlike)) > 10
    assert (any(alike), all(unlike)) == (False, True)
    assert ingest.counts["dropped_duplicate"] == sum(value == 1 for value in exact.values())
    assert ingest.counts["dropped_near_duplicate"] == 400 - len(kept) - ingest.counts["dropped_duplicate"]


def test_many_copies_of_one_text_leave_one_whatever_the_order_and_the_tasks(ingest, monkeypatch):
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 8_000)
    others = [one for one, _ in pairs("english", 6, 100)]
    lines = [*others[1:], *(f"{others[0]} {number}" for number in range(300))]
    kept, content = ingest(lines, near_duplicates=0.85), ingest.content
    assert len(kept) == 6
    assert all(jaccard(shingled(one), shingled(other)) < 0.5 for one, other in combinations(kept, 2))
    assert (ingest.counts["train"], ingest.counts["validation"]) == (4, 2)
    monkeypatch.setattr(pieces, "TASK_BYTES", 30_000)
    monkeypatch.setattr(shingles, "BLOCK", 20_000)
    ingest(lines[::-1], near_duplicates=0.85)
    assert ingest.content == content


def test_texts_with_no_words_resemble_nothing(ingest):
    assert ingest(["😀", "!!", "??"], near_duplicates=True) == {"😀", "!!", "??"}
    assert len(ingest(["😀", "Good!", "good"], near_duplicates=True)) == 2


def test_each_filter_drops_its_own_and_counts_it(ingest):
    good = ["Five plain words are here.", "这家店很好吃，下次再来！", "यह एक बहुत अच्छी किताब है"]
    bad = {
        "dropped_short": ["Only four words here.", "好吃", "1 2", "!!!"],
        "dropped_long": [" ".join(f"word{number}" for number in range(51))],
        "dropped_few_letters": ["In 1990 1991 1992 1993 1994"],
        "dropped_long_words": ["see a b c " + "QUJD" * 40],
        "dropped_repetitive": ["Buy it now, buy it NOW. " * 4, "好" * 20],
    }
    lines = [*good, "<br>", *(line for each in bad.values() for line in each)]
    assert len(ingest(lines, strip_markup=True)) == len(lines) - 1
    assert ingest(lines, filters=True) == {*good, *bad["dropped_long"]}
    limits = {"min_words": 5, "max_words": 50, "min_letters": 0.5, "max_word_length": 20, "max_repetition": 0.5}
    assert ingest(lines, filters=limits, strip_markup=True) == set(good)
    drops = {reason: count for reason, count in ingest.counts.items() if reason.startswith("dropped_") and count}
    assert drops == {"dropped_empty": 1} | {reason: len(each) for reason, each in bad.items()}


def test_filters_that_leave_nothing_of_a_source_are_refused(ingest):
    with pytest.raises(UserError, match=r"1.txt passes `filters` \(dropped_short 2\)"):
        ingest(["one two three"], ["a", "b"], filters={"min_words": 3})
