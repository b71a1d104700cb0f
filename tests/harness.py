"""Runs one stage in this process, for tests of what a stage computes. `e2e/` runs the same stages on Ray."""

import os
import pickle
from dataclasses import dataclass, field

from pyarrow import fs

from pipeline.folder import Folder
from pipeline.options import Allocation
from pipeline.stage import Artifact, Context, SourceFile

GPUS = int(bool(os.environ.get("TEST_ON_GPU")))
"""`make test-gpu` gives every worker the one GPU."""


class InlineWorkers:
    def __init__(self, gpus=GPUS):
        self.allocation = Allocation(workers=1, cpus=1, gpus=gpus)

    def map(self, function, items, label):
        return (pickle.loads(pickle.dumps(function))(item) for item in items)

    def together(self, function):
        return function()


@dataclass
class Recorder:
    logged: list = field(default_factory=list)

    def progress(self, label, done, total):
        pass

    def metrics(self, step, values):
        self.logged.append((step, dict(values)))

    def should_save(self):
        return False

    def saved(self):
        pass


def local_files(source):
    """`source.path` is an absolute path, with wildcards in its last part at most."""
    from pathlib import Path

    pattern = Path(source.path)
    found = sorted(pattern.parent.glob(pattern.name))
    return [SourceFile(path.name, fs.LocalFileSystem(), str(path), path.stat().st_size) for path in found]


def run_stage(stage, folder, *, seed=0, workers=None, reporter=None, earlier_work=(), files=local_files, **inputs):
    """Run `stage` under `folder`; `inputs` are artifacts by stage name."""
    root = Folder.at(folder)
    context = Context(
        seed=seed,
        inputs=inputs,
        files=files,
        output=root / "output",
        work=root / "work",
        earlier_work=earlier_work,
        attachments=root / "attachments",
        workers=workers or InlineWorkers(),
        reporter=reporter or Recorder(),
    )
    stage.preflight(files)
    return Artifact(context.output, stage.run(context))
