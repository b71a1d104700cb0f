"""Starts a training stage's workers, and turns what they return into the stage's result."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

from pipeline.folder import Folder
from pipeline.stage import Context, Reporter, Result
from stages.training.options import TrainingStage


@dataclass(frozen=True)
class TrainingContext:
    """What a worker needs of the stage's context, for one seed."""

    options: TrainingStage
    seed: int
    gpu_fraction: float
    """How much of a GPU the worker has; 0 on a CPU."""
    output_directory: Folder
    work_directory: Folder
    previous_work_directories: Sequence[Folder]
    reporter: Reporter
    name: str = ""
    """The subdirectory and metric prefix of a seed after the first."""
    has_next_seed: bool = False
    """If so, the run ends with a checkpoint, so that a rerun repeats none of its steps."""

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Send `values` to the terminal and MLflow."""
        self.reporter.metrics(step, {f"{self.name}/{key}".lstrip("/"): value for key, value in values.items()})

    def for_seed(self, seed: int) -> TrainingContext:
        """Return the context of a further seed."""
        name = f"seed-{seed}"
        return replace(
            self,
            seed=seed,
            name=name,
            output_directory=self.output_directory / name,
            work_directory=self.work_directory / name,
            previous_work_directories=[directory / name for directory in self.previous_work_directories],
        )


@dataclass(frozen=True)
class TrainingResult:
    """The result of one seed."""

    metrics: dict[str, float]
    """The saved model's validation metrics."""
    history: dict[str, list[tuple[int, float]]]
    step_count: int
    token_count: int
    notes: list[str]
    resolved: dict[str, Any]
    """The hyperparameters and the backend that the run used."""
    counts: dict[str, int] = field(default_factory=dict)
    """Those that the stage adds."""


TrainFunction = Callable[[TrainingContext], TrainingResult]


def launch_training(stage: TrainingStage, context: Context, train: TrainFunction, seeds: Sequence[int] = ()) -> Result:
    """Run `train` on the stage's workers once for each seed, and plot the curves. Metrics are the seeds' means."""
    first_seed, *other_seeds = seeds or [context.seed]
    gpu_fraction = context.workers.allocation.gpus
    directories = context.output, context.work, context.earlier_work
    first_context = TrainingContext(stage, first_seed, gpu_fraction, *directories, context.reporter)
    contexts = [first_context, *map(first_context.for_seed, sorted(other_seeds))]
    results = context.workers.together(partial(_train_seeds, train, contexts))
    first_result = results[0]
    counts = {"steps": first_result.step_count, "tokens": first_result.token_count, **first_result.counts}
    headline = ["steps"]
    if first_result.step_count:
        _plot_curves(context, [result.history for result in results])
        headline.append("tokens_per_second")
    if other_seeds:
        counts["seeds"] = len(contexts)
        headline.append("seeds")
    notes = list(first_result.notes)
    for seed_context, result in zip(contexts[1:], results[1:], strict=True):
        notes += [f"Seed {seed_context.seed}: {note}" for note in result.notes if note not in first_result.notes]
    metrics = {name: fmean(result.metrics[name] for result in results) for name in first_result.metrics}
    return Result(counts, metrics, headline=headline, notes=notes, resolved=first_result.resolved)


def _train_seeds(train: TrainFunction, contexts: Sequence[TrainingContext]) -> list[TrainingResult]:
    results = []
    for context in contexts[:-1]:
        results.append(train(replace(context, has_next_seed=True)))
        gc.collect()  # DeepSpeed's engine has reference cycles
    return [*results, train(contexts[-1])]


def _plot_curves(context: Context, histories: Sequence[dict[str, list[tuple[int, float]]]]) -> None:
    names = [name.removeprefix("train_") for name in histories[0] if name.startswith("train_")]
    names = [name for name in names if name.endswith(("loss", "accuracy", "f1", "rate"))]
    with context.figure("curves", (3.6 * len(names), 3.4)) as figure:
        for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
            for split, line_format in (("train", "C0-"), ("validation", "C1o-")):
                for seed_index, history in enumerate(histories):
                    if points := history.get(f"{split}_{name}"):
                        style: dict[str, Any] = {"alpha": 0.4} if seed_index else {"label": split}
                        axes.plot(*zip(*points, strict=True), line_format, linewidth=1.2, markersize=4, **style)
            axes.set(title=name, xlabel="step")
            axes.grid(alpha=0.3)
        figure.axes[0].legend()
