import json
import re
import shutil
from pathlib import Path

import pytest

from pipeline.lease import Lease
from pipeline.store import Store
from tests.pipeline.conftest import Project

UNNAMED_SPEC = """
store: ../store
stages:
  text: {uses: toy.py:Read, sources: [{path: data}]}
  loud: {uses: toy.py:Shout, text: text}
"""


def run_with_marks(project, marks):
    """Return the directory of the artifact of `loud`."""
    project("run", "--set", f"loud.marks={marks}")
    return Path(project.show("loud", "--set", f"loud.marks={marks}")["path"])


def copy_project(project):
    return Project(shutil.copytree(project.folder, project.folder.with_name("other")), project.capture)


def begin_attempt(project, fingerprint, forced=False):
    spec = project.spec()
    attempt, _ = Store(spec.store).begin("Shout", fingerprint, "dead", forced)
    attempt.claim(spec, "loud")
    attempt.work.write("checkpoint", b"x")
    return attempt


def convert_to_first_release(store_directory):
    for path in store_directory.glob("*/*/*/attempt.json"):
        record = json.loads(path.read_text())
        del record["started"]
        path.write_text(json.dumps(record))
        shutil.rmtree(path.with_name("projects"))
    for path in list(store_directory.glob("_latest/*")):
        shutil.copytree(path, path.with_name(path.name.partition("@")[0]), dirs_exist_ok=True)
        shutil.rmtree(path)


@pytest.fixture
def shared(project):
    project.write("pipeline.yaml", UNNAMED_SPEC)
    return project


def test_superseded_result_is_listed_and_removed_only_on_confirmation(project):
    old_path = run_with_marks(project, 2)
    new_location = run_with_marks(project, 1).parent.relative_to(project.folder / "runs")
    project.write("runs/notes/mine/1-00000000/keep.txt", "not the store's")
    moved = project.moved()
    old_path = moved.folder / old_path.relative_to(project.folder)
    date = r"\d{4}-\d\d-\d\d \d\d:\d\d"
    expected = rf"kept +loud  {date}  [\d.]+ k?B  Shout/\S+  superseded by {new_location} of {date} \(marks 2 -> 1\)"
    assert re.search(expected, moved("gc").err)
    assert old_path.exists()
    assert moved("gc", "--yes").err.count("removed  ") == 2
    assert not old_path.exists()
    assert moved.stale() == {}
    assert (moved.folder / "runs/notes/mine/1-00000000/keep.txt").exists()


def test_newest_result_of_each_stage_is_never_removed(project):
    project("run")
    run_with_marks(project, 2)
    project("run")  # reuses the older results
    project("gc", "--yes")
    assert project.stale() == project.stale("--set", "loud.marks=2") == {}

    project.write("data/a.txt", "one\n\ntwo\n")  # `text` will come out the same
    project("gc", "--yes")
    assert project.ran() == ["text"]

    project.write("pipeline.yaml", "{name: toy, stages: {model: {uses: toy.py:Train}}}")
    project("gc", "--yes")
    assert {path.parents[2].name for path in project.folder.glob("runs/*/*/*/output")} == {"Read", "Shout", "Measure"}


def test_only_model_survives_an_edited_option(project):
    project("run", "loud")
    project("gc", "--yes", "--set", "loud.marks=3")
    assert project("predict", "loud", "hi", "--stale", "--set", "loud.marks=3").out == "HI!\n"


@pytest.mark.parametrize("corrupt", [lambda text: "", str.swapcase], ids=["truncated", "same-size"])
def test_corrupt_result_supersedes_nothing(project, corrupt):
    intact_path = run_with_marks(project, 2)
    path = run_with_marks(project, 1) / "text.txt"
    path.write_text(corrupt(path.read_text()))
    project("gc", "--yes")
    assert intact_path.exists()


def test_work_of_another_project_with_the_same_name_is_never_removed(shared):
    common_path = run_with_marks(shared, 2)
    other = copy_project(shared)
    assert run_with_marks(other, 2) == common_path
    other_paths = [run_with_marks(other, 3), run_with_marks(other, 4)]
    other_work = begin_attempt(other, "0" * 32)
    shared("run")
    assert str(other.folder / "pipeline.yaml") in shared("gc", "--yes", "--unowned").err
    assert all(path.exists() for path in (common_path, *other_paths))
    assert other_work.work.names() == ["checkpoint"]
    assert shared("predict", "loud", "hi", "--stale", "--set", "loud.marks=9").out == "HI!\n"

    other("gc", "--yes")  # the last project that claims it
    assert not common_path.exists()


def test_stale_result_comes_from_the_same_project_only(shared):
    shared("run")
    other = copy_project(shared)
    shutil.rmtree(other.folder / ".clozeline")
    other.write("data/a.txt", "other text")
    assert "has no finished result" in other.refusal("predict", "loud", "hi", "--stale")
    assert shared.moved()("predict", "loud", "hi", "--stale", "--set", "loud.marks=9").out == "HI!\n"


def test_artifacts_of_the_first_release_are_removed_only_as_unowned(shared):
    other_path = run_with_marks(copy_project(shared), 2)
    shared("run")
    convert_to_first_release(shared.folder.with_name("store"))
    shared("predict", "loud", "hi", "--stale", "--set", "loud.marks=9")
    shutil.rmtree(shared.folder.with_name("store") / "_latest")
    assert "no project is recorded" in shared("gc", "--yes").err
    assert other_path.exists()
    shared("gc", "--yes", "--unowned")
    assert not other_path.exists()
    assert shared.stale() == {}


def test_unfinished_work_is_removed_only_once_a_newer_result_exists(project):
    abandoned = begin_attempt(project, "0" * 32)
    resumable = begin_attempt(project, "0" * 32, forced=True)  # which makes the first useless
    assert "a run would resume it" in project("gc", "--yes").err
    assert (abandoned.work.names(), resumable.work.names()) == ([], ["checkpoint"])
    project("run")
    project("gc")
    assert resumable.work.names() == ["checkpoint"]
    project("gc", "--yes")
    assert resumable.work.names() == []


def test_nothing_that_a_live_run_holds_is_removed(project):
    old_path = run_with_marks(project, 2)
    project("run")
    store = Store(project.spec().store)
    with Lease(store.leases) as lease:
        lease.hold("0" * 32, old_path.parents[1].name)
        running, _ = store.begin("Shout", "0" * 32, lease.id, forced=False)
        project("gc", "--yes")
        assert running.folder.names() == ["attempt.json"]
        assert old_path.exists()
