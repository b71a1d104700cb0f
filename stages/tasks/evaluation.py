"""A fine-tuned model's scores on a dataset: over its seeds, beside a baseline, and on the rows that are in doubt."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Context, Result
from stages.corpus.cleaning import clean
from stages.corpus.documents import Corpus
from stages.corpus.examples import Examples
from stages.corpus.overlap import occurring
from stages.models.backend_config import BackendConfig
from stages.models.config import InferenceConfig
from stages.tasks.comparison import Interval, Scores
from stages.tasks.kinds import PREDICTIONS, TASKS, seed_folders
from stages.tasks.running import Answerer, task_in, truncation
from stages.tasks.task import Setup, Task, extended

TASK_ROWS = 1024
"""Work is cut by this and never by the number of workers, so that the scores do not depend on it."""


@dataclass(frozen=True)
class Evaluation:
    context: Context
    dataset: str
    split: str
    inference: InferenceConfig
    search: Mapping[str, Any]
    """The user's options for a translation."""
    backends: list[BackendConfig] = field(default_factory=list)
    """What each item of work ran on, starting with the model's."""

    @cached_property
    def examples(self) -> Examples:
        return Examples(self.context.inputs[self.dataset].folder)

    @cached_property
    def rows(self) -> pa.Table:
        return self.examples.read(self.split)

    def run(
        self,
        model: str,
        partners: Sequence[str],
        baseline: str | None,
        corpora: Sequence[str],
        trained_on: Sequence[str],
    ) -> Result:
        task = self._task(model)
        notes = task.check(self.rows)
        other = self._stored(baseline, task) if baseline else None
        baseline_task = self._task(baseline) if baseline and not other else None
        runs, first = self._judged(model, task), Result()
        runs = self._averaged(model, task, runs, partners) if partners else runs
        scores = self._scores(task, runs)
        if baseline:
            other = other or self._judged(baseline, baseline_task or task)
            first = _compared(model, baseline, task.headline[0], scores, self._scores(task, other))

        cut, cut_notes = truncation(runs[0]["truncated_tokens"].to_numpy(), runs[0]["windows"].to_numpy(), self.split)
        counts = {"rows": len(self.rows), **task.counts(runs[0]), **cut, "seeds": len(runs)}
        own = Result(counts, scores.means, scores.intervals(), [*task.headline, "rows"], [*notes, *cut_notes])
        parts = [own, _compare_with_majority(model, task, runs), _by_seed(task.headline[0], scores)]
        if task.model.vocabulary.kind == "word":
            parts.append(self._subset(task, runs, "with_unknown", runs[0]["unknown_tokens"].to_numpy() > 0))
        if corpora:
            is_seen = self._in_corpora(corpora)
            runs = [extended(run, in_corpus=is_seen) for run in runs]
            parts.append(self._contamination(task, runs, is_seen, corpora))
        if trained_on:
            parts.append(self._measure_training_overlap(task, runs, trained_on))

        with self.context.figure("predictions") as figure:
            task.draw(figure, pa.concat_tables(runs))
            figure.suptitle(f"{self.split} split, " + (f"all {len(runs)} seeds pooled" if len(runs) > 1 else "1 seed"))
        for name, run in zip(seed_folders(self.context.inputs[model].folder), runs, strict=True):
            with self.context.output.create(name + PREDICTIONS) as file:
                pq.write_table(run, file, compression="zstd")
        whole = _merged([*parts, first])
        return replace(whole, notes=_merged([first, *parts]).notes)

    def _task(self, model: str) -> Task:
        task = task_in(self.context.inputs[model].folder)
        if task is None:
            raise UserError(f"`{model}` has no head for a task; fine-tune it first, with a `finetune` stage")
        if not isinstance(task, TASKS[self.examples.task]):
            raise UserError(f"`{model}` is for {task.model.task}, but `{self.dataset}` is for {self.examples.task}")
        if task.setup.pair not in (None, self.examples.pair):
            kinds = "single texts", "pairs"
            own, theirs = kinds[not self.examples.pair], kinds[self.examples.pair]
            raise UserError(f"`{model}` takes {own}, but `{self.dataset}` has {theirs}")
        task = replace(task, setup=replace(task.setup, **self.search)).suited_to(self.rows)
        task.check(self.rows)
        return task

    def _judged(self, model: str, task: Task) -> list[pa.Table]:
        """For each of the model's seeds."""
        folder, count, runs = self.context.inputs[model].folder, len(self.rows), []
        # A slice would take the whole table with it to the worker.
        parts = [self.rows.take(part) for part in np.split(np.arange(count), range(TASK_ROWS, count, TASK_ROWS))]
        if task.setup.strip_markup and not self.examples.strip_markup:
            parts = [_strip_markup(part) for part in parts]
        for name in seed_folders(folder):
            judge = partial(_judge, folder / name[:-1] if name else folder, self.inference, task.setup)
            results = self.context.workers.map(judge, parts, f"scoring {model} {name[:-1]}".strip())
            tables, backends = zip(*results, strict=True)
            runs.append(pa.concat_tables(tables))
            self.backends.extend(backends)
        return runs

    def _averaged(self, model: str, task: Task, runs: list[pa.Table], partners: Sequence[str]) -> list[pa.Table]:
        """Seed by seed."""
        members = [runs]
        for name in partners:
            other = self._task(name)
            members.append(self._judged(name, other))
            if other.labels != task.labels or len(members[-1]) != len(runs):
                raise UserError(f"`{name}` and `{model}` must have the same labels and number of seeds to be averaged")
        averaged = []
        for tables in zip(*members, strict=True):
            chances = np.mean([np.stack(table["probabilities"].to_numpy()) for table in tables], axis=0)
            averaged.append(
                task.judge(extended(tables[0], **task.decode(self.rows, self.rows, np.log(chances + 1e-37))))
            )
        return averaged

    def _stored(self, baseline: str, task: Task) -> list[pa.Table] | None:
        """Its predictions, if it is an evaluation."""
        folder = self.context.inputs[baseline].folder
        if not folder.has(PREDICTIONS):
            return None
        runs = [pq.ParquetFile(folder.open(name + PREDICTIONS)).read() for name in seed_folders(folder)]
        truth, theirs = task.truth(self.rows), runs[0]
        names = [name for name in ("key", "question", "label", "answers") if name in truth.column_names]
        if not all(name in theirs.column_names and theirs[name].equals(truth[name]) for name in names):
            raise UserError(f"`{baseline}` scored other rows or labels; give it the same `dataset` and `split`")
        return runs

    def _scores(self, task: Task, runs: Sequence[pa.Table]) -> Scores:
        return Scores([task.terms(run) for run in runs], runs[0]["key"].to_numpy(), task.metrics, task.shares)

    def _subset(self, task: Task, runs: Sequence[pa.Table], name: str, chosen: np.ndarray) -> Result:
        counts, metric = {f"rows_{name}": int(chosen.sum())}, task.headline[0]
        if not chosen.any():
            return Result(counts)
        scores, named = self._scores(task, [run.filter(chosen) for run in runs]), f"{metric}_{name}"
        return Result(counts, {named: scores.means[metric]}, _interval(scores, metric, named), [named])

    def _in_corpora(self, names: Sequence[str]) -> np.ndarray:
        """Whether each row's text, or either of a pair's, is in one of them."""
        corpora = [Corpus(self.context.inputs[name].folder) for name in names]
        halves = [self.rows[half].combine_chunks() for half in ("text", "text_pair") if half in self.rows.column_names]
        return occurring(pa.concat_arrays(halves), corpora, self.context.workers).reshape(len(halves), -1).max(0)

    def _measure_training_overlap(self, task: Task, runs: list[pa.Table], datasets: Sequence[str]) -> Result:
        """Count the rows whose key is in a training split of `datasets`, and score the other rows."""
        is_seen = np.zeros(len(self.rows), bool)
        for name in datasets:
            examples = Examples(self.context.inputs[name].folder)
            if "train" in examples.splits:
                is_seen |= np.isin(self.rows["key"].to_numpy(), examples.read("train")["key"].to_numpy())
        overlap = Result({"rows_in_training": int(is_seen.sum())})
        if not is_seen.any():
            return overlap
        note = (
            f"{is_seen.sum():,} of the {len(is_seen):,} {self.split} rows are training rows of "
            f"`{'` or `'.join(datasets)}`, which the model was fine-tuned on."
        )
        unseen_scores = self._subset(task, runs, "not_in_training", ~is_seen)
        return _merged([replace(overlap, headline=["rows_in_training"], notes=[note]), unseen_scores])

    def _contamination(self, task: Task, runs: list[pa.Table], is_seen: np.ndarray, corpora: Sequence[str]) -> Result:
        found = Result({"rows_in_corpus": int(is_seen.sum())}, {"contamination": float(is_seen.mean())})
        if not is_seen.any():
            return found
        rest = self._subset(task, runs, "not_in_corpus", ~is_seen)
        note = f"{is_seen.sum():,} of the {len(is_seen):,} {self.split} rows occur in `{'` or `'.join(corpora)}`"
        note += ", which the model was pretrained on."
        note += "".join(f" On the others {task.headline[0]} is {value:.3f}." for value in rest.metrics.values())
        return _merged([found, replace(rest, headline=(), notes=[note])])


def _judge(
    folder: Folder, inference: InferenceConfig, setup: Setup, examples: pa.Table
) -> tuple[pa.Table, BackendConfig]:
    answerer = Answerer.of(folder, inference).with_setup(**vars(setup))
    return answerer.task.judge(answerer.decoded(examples)), answerer.backend


def _strip_markup(examples: pa.Table) -> pa.Table:
    """Clean the texts as `predict` does for a model that was trained with `strip_markup`."""
    names = [name for name in ("text", "text_pair") if name in examples.column_names]
    return extended(examples, **{name: clean(examples[name].combine_chunks(), strip_markup=True) for name in names})


def _compare_with_majority(model: str, task: Task, runs: Sequence[pa.Table]) -> Result:
    """Return the majority baseline, with a note for each label that is some seed's only prediction."""
    metrics = task.compute_majority_baseline(runs[0])
    seed_counts = Counter(label for run in runs if (label := task.find_constant_label(run)) is not None)
    notes = [
        f"`{model}` predicts {label!r} for every row"
        + f" with {seed_count} of its {len(runs)} seeds" * (len(runs) > 1)
        + ", which is no better than the majority baseline. Check `learning_rate`, `epochs` and the class balance."
        for label, seed_count in seed_counts.items()
    ]
    return Result(
        metrics=metrics, headline=[name for name in metrics if name == f"majority_{task.headline[0]}"], notes=notes
    )


def _compared(model: str, baseline: str, metric: str, own: Scores, other: Scores) -> Result:
    difference, named = own.against(other, metric), f"baseline_{metric}"
    result = Result(
        {},
        {named: other.means[metric], "difference": difference.gain, "p_value": difference.p_value},
        _interval(other, metric, named) | {"difference": difference.interval},
        ["difference"],
        [difference.in_words(model, baseline, metric, own, other)],
    )
    return _merged([result, _by_seed(metric, other, f" of `{baseline}`")])


def _interval(scores: Scores, metric: str, named: str) -> dict[str, Interval]:
    return {named: ends} if (ends := scores.intervals().get(metric)) else {}


def _by_seed(metric: str, scores: Scores, whose: str = "") -> Result:
    values = [f"{value:.3f}" for value in scores.by_seed[metric]]
    return Result(notes=[f"By seed, the {metric}{whose} was {', '.join(values)}."] * (len(values) > 1))


def _merged(parts: Sequence[Result]) -> Result:
    return Result(
        {name: value for part in parts for name, value in part.counts.items()},
        {name: value for part in parts for name, value in part.metrics.items()},
        {name: value for part in parts for name, value in part.intervals.items()},
        [name for part in parts for name in part.headline],
        [note for part in parts for note in part.notes],
    )
