"""Both sides as users run them: each measurement is a fresh process."""

import json
import os
import sqlite3
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.precision import DTYPE
from pipeline.workers import KEEP_FREED_MEMORY

HERE = Path(__file__).parent
Contender = Callable[[], float]


class FailedError(Exception):
    """It ends one case, and the others go on."""


@dataclass(frozen=True)
class Contest:
    work: str
    unit: str
    ours: dict[str, Contender]
    peers: dict[str, dict[str, Contender]]
    """Each peer in each of its settings, of which the best in a trial competes."""
    afterwards: Callable[[], None] = lambda: None
    """Prints more rows, about what the last round made."""
    flops: float = 0
    """Of use in each unit of the work, to set beside the machine's matrix rate."""


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _output(*arguments: str, environment: dict[str, str] | None = None) -> str:
    environment = os.environ | (environment or {})
    done = subprocess.run([sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise FailedError(done.stderr)
    return done.stdout


def script(name: str, *arguments: str, environment: dict[str, str] | None = None) -> str:
    """The last line that a script here prints. It gets the allocator settings that Clozeline's workers have."""
    environment = (environment or {}) | KEEP_FREED_MEMORY | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(HERE.parent)}
    return _output(f"benchmarks.{name}", *arguments, environment=environment).splitlines()[-1]


def figure(name: str, *arguments: object) -> float:
    return float(script(name, *map(str, arguments)))


def settings_of(name: str, arguments: Sequence[object], settings: Sequence[str]) -> dict[str, Contender]:
    """A script that takes each of the settings as its last argument."""
    return {setting: partial(figure, name, *arguments, setting) for setting in settings}


def matrix_rate() -> float:
    """In GFLOP/s, on all the cores."""
    left, right = (torch.randn(2048, 2048, dtype=DTYPE) for _ in range(2))
    product = partial(torch.mm, left, right, out=left @ right)
    return 2 * 2048**3 / statistics.median(seconds_for(product) for _ in range(50)) / 1e9


@dataclass(frozen=True)
class Project:
    folder: Path
    corpus: str
    epochs: int = 3
    word_sets: tuple[str, ...] = ()
    spec: str = "pipeline.yaml"

    def clozeline(self, *arguments: str, environment: dict[str, str] | None = None) -> str:
        spec = self.folder / "pipeline.yaml"
        if not spec.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "data").symlink_to(HERE / "data")
        spec.write_text((HERE / self.spec).read_text().replace("CORPUS", json.dumps(self.corpus)))
        return _output("pipeline", *arguments, "-f", str(spec), environment=environment)

    def manifest(self, stage: str, *overrides: str) -> dict[str, Any]:
        return json.loads(self.clozeline("show", stage, "--json", *overrides))

    def made(self, stage: str, *overrides: str, force: bool = False) -> dict[str, Any]:
        """The manifest of `stage`, once it has run."""
        self.clozeline("run", stage, *overrides, *["--force"] * force)
        return self.manifest(stage, *overrides)

    def path(self, stage: str, **options: object) -> str:
        return self.made(stage, *overrides_of(stage, **options))["path"]

    def speed(self, stage: str, **options: object) -> float:
        """Real tokens a second as a fresh run logs them to MLflow, less the first point. A peer warms up too."""
        self.clozeline("run", stage, "--force", *overrides_of(stage, **options))
        latest = "SELECT run_uuid FROM metrics WHERE key = :key ORDER BY timestamp DESC LIMIT 1"
        points = f"SELECT value FROM metrics WHERE key = :key AND run_uuid = ({latest}) ORDER BY step"
        with closing(sqlite3.connect(self.folder / ".clozeline/mlflow.db")) as database:
            speeds = database.execute(points, {"key": "train_tokens_per_second"}).fetchall()
        return statistics.harmonic_mean([speed for (speed,) in speeds[1:]])


def overrides_of(stage: str, **options: object) -> list[str]:
    return [f"--set={stage}.{name}={json.dumps(value)}" for name, value in options.items()]
