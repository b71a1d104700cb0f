"""Text to shards, beside `datasets` and `tokenizers`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.project import Contender, Contest, Project, script, seconds_for, settings_of


def shards(project: Project) -> Contest:
    def ours() -> float:
        with tempfile.TemporaryDirectory() as folder:
            return seconds_for(partial(Project(Path(folder), project.corpus).clozeline, "run", "masks"))

    def peer(parallel: str) -> float:
        return seconds_for(partial(script, "datasets_preparation", project.corpus, parallel))

    settings: dict[str, Contender] = {name: partial(peer, name) for name in ("threads", "processes")}
    return Contest(
        "Raw text to masked shards", "s", {"Clozeline": ours}, {"`datasets` + `tokenizers`, no masks": settings}
    )


def encoding(project: Project) -> Contest:
    """The stage's own time, after the one that it follows in a pipeline."""

    def ours() -> float:
        project.clozeline("run", "wordpieces", "masks", "--force")
        return project.manifest("masks")["seconds"]

    peer = settings_of("batch_encoding", [project.path("corpus"), project.path("wordpieces")], ["100", "2000"])
    return Contest("`shard`, masks included", "s", {"Clozeline": ours}, {"`tokenizers`' batch encoding alone": peer})


CASES: dict[str, Callable[[Project], Contest]] = {"shards": shards, "encoding": encoding}
