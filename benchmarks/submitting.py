"""python -m benchmarks.submitting 'enwiki/*/wiki_*' [INPUT...]: `submit`, on the cluster of `make test-cluster`."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.project import seconds_for
from benchmarks.wide import INPUTS, articles_of
from tests.cluster.project import Project
from tests.cluster.rig import Rig


def main(corpus: str, *names: str) -> None:
    articles = articles_of(corpus)
    print(
        "| Input | Until the job starts | Until `ingest` is done | Again, with nothing to do |\n" + "| --- " * 4 + "|"
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as root:  # Ray's sockets need a short path
        rig = Rig(Path(root))
        try:
            rig.start()
            for name in names or ("chinese", "one-file", "tiny-files"):
                project = Project(rig, name)
                (inputs := project.folder / "inputs").mkdir()
                stages = {"corpus": {"uses": "ingest", **INPUTS[name](inputs, articles)["corpus"]}}
                (project.folder / "pipeline.yaml").write_text(json.dumps({"store": project.store, "stages": stages}))
                commands = ["submit", "--no-follow"], ["logs", "--follow"], ["submit"]
                sent, ran, again = (seconds_for(partial(project, *command)) for command in commands)
                print(f"| {name} | {sent:.1f} | {sent + ran:.1f} | {again:.1f} |", flush=True)
        finally:
            rig.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
