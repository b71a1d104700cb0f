"""Scores of word vectors on word pairs and analogies."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import stats

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Result
from stages.vectors.arrays import unit_rows
from stages.vectors.stored import FIRST_WORD, MISSING, Vectors, WordIndex
from stages.vectors.unknown import UnknownWords

PREDICTIONS = "predictions.parquet"
COMMONEST = 300_000
"""By custom only so many words count as known, and as possible answers."""
SIMILARITIES_AT_ONCE = 1 << 24
FEWEST_PAIRS = 4

Estimate = tuple[float, tuple[float, float]]


@dataclass(frozen=True)
class _Space:
    index: WordIndex
    units: np.ndarray
    """The words of `index`, then a row for each unknown word of the examples."""

    def is_known(self, rows: np.ndarray) -> np.ndarray:
        return rows.max(1) < len(self.index.words)


def score_vectors(
    vectors: Vectors, unknown: UnknownWords | None, examples: pa.Table, task: str, output: Folder
) -> Result:
    """Words match in any case. Without `unknown`, an example that holds an unknown word is left out."""
    if task == "similarity":
        pairs = zip(examples["text"].to_pylist(), examples["text_pair"].to_pylist(), strict=True)
        words = [word for pair in pairs for word in pair]
    else:
        words = pc.list_flatten(examples["words"]).to_pylist()
    space, rows = _look_up(vectors, unknown, words)
    rows = rows.reshape(len(examples), -1)
    known = space.is_known(rows)
    scored = known | (unknown is not None)
    if scored.sum() < (FEWEST_PAIRS if task == "similarity" else 1):
        raise UserError(
            f"only {scored.sum()} of the {len(examples):,} examples can be scored. Use more examples, in the language "
            "of the vectors; or set `oov`, which scores those with unknown words too"
        )

    judge = _judge_pairs if task == "similarity" else _judge_analogies
    examples, estimates = judge(space, rows, scored, examples)
    examples = examples.select([name for name in examples.column_names if name != "key"])
    with output.create(PREDICTIONS) as file:
        pq.write_table(examples.append_column("known", pa.array(known)), file, compression="zstd")
    return Result(
        counts={"rows": int(scored.sum()), "rows_with_unknown_words": int((~known).sum())},
        metrics={**{name: value for name, (value, _) in estimates.items()}, "coverage": float(known.mean())},
        intervals={name: interval for name, (_, interval) in estimates.items()},
        headline=(next(iter(estimates)), "coverage", "rows"),
    )


def _look_up(vectors: Vectors, unknown: UnknownWords | None, words: Sequence[str]) -> tuple[_Space, np.ndarray]:
    index = WordIndex(vectors.index.words[:COMMONEST])
    rows = index.find_in_any_case(words)
    places = np.flatnonzero(rows == MISSING)
    rows[places] = len(index.words) + np.arange(len(places))
    others = np.zeros((len(places), vectors.width), np.float32)
    if unknown:
        others = unknown.beside(vectors, [words[place] for place in places.tolist()])
    return _Space(index, unit_rows(np.concatenate([vectors.matrix[FIRST_WORD:][:COMMONEST], others]))), rows


def _judge_pairs(
    space: _Space, rows: np.ndarray, scored: np.ndarray, examples: pa.Table
) -> tuple[pa.Table, dict[str, Estimate]]:
    gold = examples["label"].to_numpy()
    cosines = np.einsum("ij,ij->i", space.units[rows[:, 0]], space.units[rows[:, 1]]).astype(np.float64)
    groups = {"spearman": scored, "spearman_unknown": scored & ~space.is_known(rows)}
    estimates = {name: _spearman(gold[of], cosines[of]) for name, of in groups.items() if of.sum() >= FEWEST_PAIRS}
    return examples.append_column("predicted", pa.array(cosines, mask=~scored)), estimates


def _judge_analogies(
    space: _Space, rows: np.ndarray, scored: np.ndarray, examples: pa.Table
) -> tuple[pa.Table, dict[str, Estimate]]:
    """The answer to "a is to b as c is to" is the known word nearest to b - a + c, but none of those in any case."""
    words = space.index.words
    usual = space.index.find_in_any_case(words)
    answers, asked = np.zeros(len(rows), np.int64), np.flatnonzero(scored)
    for chosen in np.array_split(asked, 1 + len(asked) * len(words) // SIMILARITIES_AT_ONCE):
        given = rows[chosen, :3]
        a, b, c = space.units[given.T]
        closeness = (b - a + c) @ space.units[: len(words)].T
        barred, place = np.nonzero(given < len(words))
        closeness[barred, given[barred, place]] = -np.inf
        answers[chosen] = closeness.argmax(1)
        for row in np.flatnonzero((usual[answers[chosen], None] == given).any(1)):
            answers[chosen[row]] = np.where(np.isin(usual, given[row]), -np.inf, closeness[row]).argmax()

    correct, sections = usual[answers] == rows[:, 3], examples["section"].to_pylist()
    groups = {"accuracy": scored, "accuracy_unknown": scored & ~space.is_known(rows)}
    # MLflow takes few kinds of character in a metric's name.
    names = np.array([re.sub(r"[^\w-]+", "_", section or "")[:100] for section in sections])
    groups |= {f"accuracy_in_{name}": scored & (names == name) for name in dict.fromkeys(names.tolist()) if name}
    columns = {
        "label": pc.list_element(examples["words"], 3),
        "predicted": pa.array([words[row] for row in answers.tolist()], pa.string(), mask=~scored),
        "correct": pa.array(correct, mask=~scored),
    }
    for name, column in columns.items():
        examples = examples.append_column(name, column)
    return examples, {name: _accuracy(correct[of]) for name, of in groups.items() if of.any()}


def _spearman(gold: np.ndarray, predicted: np.ndarray) -> Estimate:
    """The interval is Fisher's, with the variance of Bonett and Wright (2000). A constant ranks nothing: 0."""
    rho = float(stats.spearmanr(gold, predicted).statistic) if np.ptp(gold) and np.ptp(predicted) else 0.0
    if abs(rho) >= 1:
        return rho, (rho, rho)
    margin = 1.96 * math.sqrt((1 + rho**2 / 2) / (len(gold) - 3))
    return rho, (math.tanh(math.atanh(rho) - margin), math.tanh(math.atanh(rho) + margin))


def _accuracy(correct: np.ndarray) -> Estimate:
    low, high = stats.binomtest(int(correct.sum()), len(correct)).proportion_ci(method="wilson")
    return float(correct.mean()), (float(low), float(high))
