"""Runs the real commands in this process, with a cluster of threads in place of Ray. `e2e/` uses Ray."""

import contextlib
import json
import os
import shutil
import signal
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from pipeline import cluster, mlflow_home, terminal
from pipeline.cli import execute
from pipeline.news import StageReporter
from pipeline.options import Capacity
from pipeline.spec import load_spec
from tests.harness import InlineWorkers

SPEC = """
name: toy
stages:
  text: {uses: toy.py:Read, sources: [{path: data}]}
  loud: {uses: toy.py:Shout, text: text}
  size: {uses: toy.py:Measure, text: loud}
"""


class ThreadCluster:
    capacity = Capacity(((2, 0),))

    def reporter(self, stage, deliver):
        return StageReporter(stage, None, deliver)

    def workers(self, allocation, reporter, journal, runs_network):
        return InlineWorkers()

    def news(self):
        return []

    def ask_to_save(self):
        pass


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@dataclass
class Project:
    folder: Path
    capture: pytest.CaptureFixture

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def spec(self, *overrides):
        return load_spec(self.folder / "pipeline.yaml", overrides)

    def __call__(self, *arguments, status=0):
        self.capture.readouterr()
        handlers = {number: signal.getsignal(number) for number in terminal.SIGNALS}
        try:
            got = execute([*arguments, "-f", str(self.folder / "pipeline.yaml")])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        outcome = Outcome(got, *self.capture.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    def refusal(self, *arguments):
        """The one line of a user's mistake."""
        outcome = self(*arguments, status=2)
        assert outcome.out == ""
        assert "Traceback" not in outcome.err
        assert outcome.err.count("error: ") == 1
        return outcome.err.splitlines()[-1]

    def ran(self, *arguments):
        rows = [line.split() for line in self("run", *arguments).err.splitlines()]
        return [row[0] for row in rows if row[1:2] == ["ran"]]

    def stale(self, *arguments):
        steps = json.loads(self("plan", "--json", *arguments).out)
        return {step["stage"]: step["why"] for step in steps if step["state"] == "stale"}

    def show(self, stage, *arguments):
        return json.loads(self("show", stage, "--json", *arguments).out)

    def moved(self):
        return Project(self.folder.rename(self.folder.with_name("moved [1] here")), self.capture)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Making one takes MLflow seconds."""
    mlflow_home.configure()
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    mlflow_home._create(path)
    return path


@pytest.fixture
def unstarted(tmp_path, capfd, monkeypatch):
    """A project for tests that never reach MLflow."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cluster, "connect", lambda address: contextlib.nullcontext(ThreadCluster()))
    project = Project(tmp_path / "project", capfd)
    project.write("pipeline.yaml", SPEC)
    project.write("data/a.txt", "one\ntwo\n")
    project.write("data/b.txt", "three\n")
    shutil.copy(Path(__file__).with_name("toy_stages.py"), project.folder / "toy.py")
    return project


@pytest.fixture
def tracked(unstarted, empty_database):
    (unstarted.folder / ".clozeline").mkdir()
    shutil.copy(empty_database, unstarted.folder / ".clozeline" / "mlflow.db")
    return unstarted


@pytest.fixture
def project(unstarted, monkeypatch):
    """For tests of the engine apart from tracking, which would take most of their time."""
    monkeypatch.setattr("pipeline.mlflow_writer.Writer.send", lambda self, message: None)
    monkeypatch.setattr("pipeline.mlflow_writer.Writer.ping", lambda self: None)  # it would create a database
    return unstarted
