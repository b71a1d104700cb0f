"""The benchmark's inputs: shards, a dataset and a model, made by the stages without Ray."""

import glob
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pyarrow import fs

from pipeline.folder import Folder
from pipeline.options import Allocation, Files
from pipeline.stage import Artifact, Result, SourceFile, Stage
from stages.dataset import Dataset
from stages.ingest import Ingest
from stages.shard import Shard
from stages.vocab import Vocab
from tests.harness import run_stage

VOCABULARIES: dict[str, dict[str, Any]] = {
    "wordpiece": {"kind": "wordpiece", "size": 30522},
    "bpe": {"kind": "bpe", "size": 50368},
}
SHARDS: dict[str, dict[str, Any]] = {
    "packed-1024": {"vocab": "bpe", "nsp": False, "length": 1024},
    "packed-128": {"vocab": "bpe", "nsp": False, "length": 128},
    "pairs-128": {"vocab": "wordpiece", "length": 128, "draws": 1},
    "pairs-512": {"vocab": "wordpiece", "length": 512, "draws": 1},
    "permutations-512": {"vocab": "wordpiece", "objective": "plm", "length": 512, "draws": 1},
}


@dataclass(frozen=True)
class Workspace:
    """The directory of the inputs, and the scale of the benchmark."""

    directory: Path
    sst2_path: Path
    size: str
    step_tokens: int

    def get_artifact(self, name: str) -> Artifact:
        """Return the output of a stage that has run."""
        return Artifact(Folder.at(self.directory / name / "output"), Result())


@dataclass(frozen=True)
class _PoolWorkers:
    pool: ProcessPoolExecutor
    allocation: Allocation

    def map(self, function: Callable, items: Sequence, label: str) -> Iterator:
        return self.pool.map(function, items)


def _list_files(source: Files) -> list[SourceFile]:
    paths = sorted(glob.glob(source.path))
    return [SourceFile(path, fs.LocalFileSystem(), path, os.path.getsize(path)) for path in paths]


def prepare_inputs(workspace: Workspace, corpus_pattern: str) -> None:
    """Run the data stages on all cores."""
    worker_count = os.cpu_count() or 1
    with (
        ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool,
        ThreadPoolExecutor() as threads,
    ):
        workers = _PoolWorkers(pool, Allocation(worker_count, cpus=1, gpus=0))

        def run_stages(stages: dict[str, Stage]) -> None:
            inputs = {name: workspace.get_artifact(name) for name in ("corpus", *VOCABULARIES)}
            run = partial(run_stage, workers=workers, files=_list_files, **inputs)
            list(threads.map(run, stages.values(), [workspace.directory / name for name in stages]))

        corpus = Ingest.model_validate({"sources": [{"path": corpus_pattern, "format": "wikiextractor"}]})
        sst2 = Dataset.model_validate({"train": str(workspace.sst2_path), "text": "text_a", "split": {}})
        run_stages({"corpus": corpus, "sst2": sst2})
        run_stages({name: Vocab(corpus="corpus", **options) for name, options in VOCABULARIES.items()})
        run_stages({name: Shard(corpus="corpus", **options) for name, options in SHARDS.items()})
