import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gensim.models import KeyedVectors
from scipy import stats

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.vectors import scoring
from stages.vectors.neighbours import find_neighbours
from stages.vectors.scoring import PREDICTIONS, score_vectors
from stages.vectors.unknown import UnknownWords
from tests.stages.vectors.made import noise, vectors_of

# Word n and word n + 30 are a noisy pair. Some come again with a capital, close by; the last ten are past the limit.
WORDS = [*(f"w{n}" for n in range(60)), *(f"W{n}" for n in range(0, 60, 2)), *(f"rare{n}" for n in range(10))]
_FIRST = noise(30, 12)
_LOWER = np.concatenate([_FIRST, _FIRST + noise(1, 12, seed=1) + 0.7 * noise(30, 12, seed=2)])
MATRIX = np.concatenate([_LOWER, _LOWER[::2] + 0.2 * noise(30, 12, seed=3), noise(10, 12, seed=4)])
LIMIT = 90

CHANCE = np.random.default_rng(0)
PAIRS = [(*CHANCE.choice([*WORDS, "new", "novel"], 2, False).tolist(), CHANCE.integers(10) / 2) for _ in range(200)]
QUESTIONS = {
    "odd ones (1)": [[f"w{a}", f"W{a + 30}", f"w{b}", f"w{b + 30}"] for a in range(1, 30, 2) for b in range(0, 30, 2)],
    "rest": [["w1", "w31", f"w{b}", word] for b in range(2, 30) for word in (f"w{b + 30}", "rare1", "new")],
}
PAIR_TABLE = pa.table(dict(zip(("text", "text_pair", "label"), zip(*PAIRS, strict=True), strict=True)))
QUESTION_TABLE = pa.Table.from_pylist([{"section": s, "words": q} for s, rows in QUESTIONS.items() for q in rows])


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(scoring, "COMMONEST", LIMIT)
    monkeypatch.setattr(scoring, "SIMILARITIES_AT_ONCE", 5000)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return vectors_of(tmp_path_factory.mktemp("vectors"), WORDS, MATRIX, lowercase=False)


@pytest.fixture(scope="module")
def theirs():
    vectors = KeyedVectors(12)
    vectors.add_vectors(WORDS, MATRIX)
    return vectors


def test_similarity_equals_gensims(ours, theirs, tmp_path):
    (tmp_path / "pairs").write_text("".join("\t".join(map(str, pair)) + "\n" for pair in PAIRS))
    _, spearman, unknown_percent = theirs.evaluate_word_pairs(tmp_path / "pairs", restrict_vocab=LIMIT)
    result = score_vectors(ours, None, PAIR_TABLE, "similarity", Folder.at(tmp_path))
    assert result.metrics == pytest.approx({"spearman": spearman[0], "coverage": 1 - unknown_percent / 100}, abs=1e-3)

    rows = pq.read_table(tmp_path / PREDICTIONS)
    assert (len(rows), len(rows.drop_null())) == (200, result.counts["rows"])
    gold, predicted = (rows.drop_null()[name].to_numpy() for name in ("label", "predicted"))
    draws = np.random.default_rng(0).integers(len(gold), size=(400, len(gold)))
    resampled = [stats.spearmanr(gold[draw], predicted[draw])[0] for draw in draws]
    assert result.intervals["spearman"] == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.04)


def test_analogies_equal_gensims(ours, theirs, tmp_path):
    lines = [line for name, rows in QUESTIONS.items() for line in (f": {name}", *map(" ".join, rows))]
    (tmp_path / "questions").write_text("\n".join(lines))
    accuracy, sections = theirs.evaluate_word_analogies(tmp_path / "questions", restrict_vocab=LIMIT)
    odd, rest, _ = (len(each["correct"]) / len(each["correct"] + each["incorrect"]) for each in sections)
    result = score_vectors(ours, None, QUESTION_TABLE, "analogy", Folder.at(tmp_path))
    assert 0.2 < result.intervals["accuracy"][0] < accuracy < result.intervals["accuracy"][1] < 0.9
    expected = {"accuracy": accuracy, "accuracy_in_odd_ones_1_": odd, "accuracy_in_rest": rest, "coverage": 253 / 309}
    assert (result.metrics, result.counts["rows"]) == (pytest.approx(expected), 253)
    right = [row for row in pq.read_table(tmp_path / PREDICTIONS).to_pylist() if row["correct"]]
    assert [tuple(map(str.upper, [*row["words"][:3], row["predicted"]])) for row in right] == sections[-1]["correct"]


def test_with_a_strategy_every_example_is_scored(ours, theirs, tmp_path):
    unknown, output = UnknownWords.of(ours, "unk"), Folder.at(tmp_path)
    result = score_vectors(ours, unknown, QUESTION_TABLE, "analogy", output)
    assert (result.counts, result.metrics["accuracy_unknown"]) == ({"rows": 309, "rows_with_unknown_words": 56}, 0)

    pairs = {"text": ["new", "rare1", "w1", "w1"], "text_pair": ["novel", "w1", "w2", "w3"], "label": [4.0, 3, 2, 1]}
    result = score_vectors(ours, unknown, pa.table(pairs), "similarity", output)
    assert (result.counts["rows"], result.metrics["coverage"]) == (4, 0.5)
    predicted = pq.read_table(tmp_path / PREDICTIONS)["predicted"].to_pylist()
    assert predicted[:2] == pytest.approx([1, theirs.similarity("rare1", "w1")], abs=1e-6)
    with pytest.raises(UserError, match="only 2 of the 4 examples"):
        score_vectors(ours, None, pa.table(pairs), "similarity", output)


@pytest.mark.parametrize(
    ("text", "plus", "minus"),
    [("w1", ["w1"], []), ("w1 w31 w3", ["w31", "w3"], ["w1"]), ("w31 - w1 + w3", ["w31", "w3"], ["w1"])],
)
def test_neighbours_equal_gensims(ours, theirs, text, plus, minus):
    (answer,) = find_neighbours(ours.folder, [text], {"top": 4})
    expected = [{"word": w, "cosine": pytest.approx(c, abs=1e-5)} for w, c in theirs.most_similar(plus, minus, 4)]
    assert answer.data["neighbours"] == expected


def test_an_unknown_word_has_neighbours_only_by_a_strategy(ours):
    blank, answer = find_neighbours(ours.folder, ["", "new"], {})
    assert (blank.line, answer.data["neighbours"], answer.data["unknown"]) == ("", [], ["new"])
    assert "oov=" in answer.line
    (answer,) = find_neighbours(ours.folder, ["new"], {"oov": "pretrained", "larger": str(ours.folder)})
    assert len(answer.data["neighbours"]) == 10
    assert answer.line.endswith("[not in the vocabulary: new; oov=pretrained]")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [("w1 w2", {}, "give a word"), ("w1", {"tpo": 1}, "'top'"), ("w1", {"oov": "pretrained"}, "larger=PATH")],
)
def test_a_bad_question_is_refused(ours, text, options, message):
    with pytest.raises(UserError, match=message):
        list(find_neighbours(ours.folder, [text], options))
