"""What a run shows on the terminal."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Self

from rich import box, progress
from rich.console import Console
from rich.progress import TaskID
from rich.table import Table
from rich.text import Text

from pipeline.manifest import Manifest
from pipeline.news import Metrics, Notice, Progress
from pipeline.redact import redact

PLAIN_LINE_SECONDS = 20
PLAIN_WIDTH = 160
LINK = "MLflow: "
"""Starts the line that a run on a cluster prints once its checks have passed."""
WORKING = "…"


def make_console(file: object = None, stderr: bool = True) -> Console:
    """Text is never read as markup, and is not folded to a width that nobody is looking at."""
    console = Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False)  # type: ignore[arg-type]
    if not console.is_terminal:
        console.width = PLAIN_WIDTH
    return console


def say(console: Console, message: str, style: str | None = None) -> None:
    console.print(redact(message), style=style, soft_wrap=True)


class Display:
    """A bar for each running stage on a terminal, and otherwise a plain line now and then."""

    def __init__(self, console: Console, opening: str = "starting Ray and MLflow") -> None:
        self._console = console
        self._opening = opening
        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.fields[stage]}", style="bold", markup=False),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[figures]}", markup=False),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_interactive,
        )
        self._tasks: dict[str, dict[str, TaskID]] = {}
        self._losses: dict[str, float] = {}
        self._printed: dict[str, float] = {}
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bars.start()
            self._bar("", self._opening)
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bars.stop()

    def once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(self._console, message)

    def notice(self, news: Notice) -> None:
        say(self._console, f"{news.stage}: {news.text}", "yellow")

    def started(self, stage: str, why: str) -> None:
        say(self._console, f"{stage}: running ({why})", "dim")
        self._printed[stage] = time.monotonic()
        self._drop("")
        self._bar(stage, WORKING)

    def progress(self, news: Progress) -> None:
        figures = f"{news.done:,}/{news.total:,}"
        if news.stage in self._losses:
            figures += f"  loss {self._losses[news.stage]:.3f}"
        self._bars.update(self._bar(news.stage, news.label), completed=news.done, total=news.total, figures=figures)
        if news.done >= news.total:  # the stage goes on, so back to its bar that has no end
            self._bar(news.stage, WORKING)
            self._bars.remove_task(self._tasks[news.stage].pop(news.label))
        if not self._console.is_interactive and time.monotonic() - self._printed[news.stage] >= PLAIN_LINE_SECONDS:
            self._printed[news.stage] = time.monotonic()
            say(self._console, f"{news.stage}: {news.label} {figures}")

    def metrics(self, news: Metrics) -> None:
        for name in news.values.keys() & {"loss", "train_loss"}:
            self._losses[news.stage] = news.values[name]

    def finished(self, stage: str, seconds: float) -> None:
        self._drop(stage)
        say(self._console, f"{stage}: done in {duration(seconds)}")

    def _bar(self, stage: str, label: str) -> TaskID:
        """A stage shows one bar. The others keep their clocks, as training does across a validation."""
        bars = self._tasks.setdefault(stage, {})
        if label not in bars:
            bars[label] = self._bars.add_task(label, total=None, visible=False, stage=stage, figures="")
        for other, task in bars.items():
            self._bars.update(task, visible=other == label)
        return bars[label]

    def _drop(self, stage: str) -> None:
        for task in self._tasks.pop(stage, {}).values():
            self._bars.remove_task(task)


def print_results(console: Console, manifests: Mapping[str, Manifest], ran: Collection[str]) -> None:
    table = Table("stage", "state", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("time", justify="right")
    table.add_column("results", overflow="fold")
    for name, manifest in manifests.items():
        style = "" if name in ran else "dim"
        results = [figure(manifest, key) for key in manifest.headline if key in manifest.counts | manifest.metrics]
        table.add_row(
            Text(name, "bold"),
            Text("ran" if name in ran else "reused", style),
            Text(duration(manifest.seconds), style),
            Text(_lines(results, console.width - max(map(len, [*manifests, "stage"])) - 24)),
        )
    console.print()
    console.print(table)
    notes = [f"{name}: {note}" for name, manifest in manifests.items() for note in manifest.notes]
    if notes:
        say(console, "\n" + "\n".join(notes))


def _lines(results: list[str], width: int) -> str:
    """Breaks between figures, never inside one."""
    lines: list[str] = []
    for result in results:
        if lines and len(lines[-1]) + len(result) + 2 <= width:
            lines[-1] += f", {result}"
        else:
            lines.append(result)
    return "\n".join(lines)


def figure(manifest: Manifest, key: str, interval: bool = True) -> str:
    if key not in manifest.metrics:
        return f"{key} {manifest.counts[key]:,}"
    ends = manifest.intervals.get(key) if interval else None
    return f"{key} {number(manifest.metrics[key])}" + (" ({} to {})".format(*map(number, ends)) if ends else "")


def number(value: float) -> str:
    if not math.isfinite(value) or 0 < abs(value) < 0.01:
        return f"{value:.2g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 100 else f"{value:.3f}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{seconds:.1f}s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
