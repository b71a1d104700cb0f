import pytest

from pipeline import cluster
from pipeline.display import Display
from pipeline.lease import Lease
from pipeline.options import Capacity
from pipeline.plan import Planner

TRAIN = "stages: {model: {uses: toy.py:Train}}"


def pair(options):
    return "stages:\n" + "".join(f"  {tag}: {{uses: toy.py:Meet, tag: {tag}, {options}}}\n" for tag in "ab")


def test_stages_that_fit_run_side_by_side(project):
    project.write("pipeline.yaml", pair("resources: {workers: 2, cpus: 0.5}"))
    project("run")
    assert [project.show(name)["counts"]["met"] for name in "ab"] == [1, 1]


def test_stages_that_do_not_fit_take_turns(project):
    project.write("pipeline.yaml", pair("resources: {workers: 3, cpus: 0.5}, patience: 0.5"))
    project("run")
    assert [project.show(name)["counts"]["met"] for name in "ab"] == [0, 0]


@pytest.mark.parametrize(
    ("resources", "message"),
    [("{workers: 3, cpus: 1}", "3 x 1 cores, but there are 2"), ("{gpus: 1}", "1 x 1 GPUs, but there are 0")],
)
def test_a_request_that_can_never_fit_stops_the_run_before_any_work(project, resources, message):
    project.write("pipeline.yaml", "stages: {a: {uses: toy.py:Train}, b: {uses: toy.py:Train}}")
    assert message in project.refusal("run", "--set", f"b.resources={resources}")
    assert not (project.folder / "runs/Train").exists()


def test_a_request_is_not_refused_where_an_autoscaler_may_meet_it(project, monkeypatch):
    monkeypatch.setattr(type(cluster.connect(None).__enter__()), "capacity", Capacity(((0, 0),), grows=True))
    project.write("pipeline.yaml", TRAIN)
    assert "no worker node is up" in project.refusal("run")
    assert project.ran("--set", "model.resources={workers: 8, gpus: 1}") == ["model"]


def test_preflight_stops_the_run_before_any_work(project):
    project.write("data/c.txt", "")
    assert project.refusal("run") == "error: text: a file is empty"
    assert not (project.folder / "runs").exists()


def test_two_stages_with_one_fingerprint_run_once(project):
    stage = "{uses: toy.py:Train, resources: {cpus: 1}}"
    project.write("pipeline.yaml", f"stages: {{a: {stage}, b: {stage}}}")
    assert project.ran() == ["a"]
    assert project.show("a")["path"] == project.show("b")["path"]


def test_counts_that_do_not_balance_are_not_kept(project):
    project.write("pipeline.yaml", "stages: {leak: {uses: toy.py:Leak}}")
    assert "counts do not balance: rows_in is 10" in project("run", status=1).err
    assert list(project.stale()) == ["leak"]


def test_a_source_edited_during_its_stage_is_not_stored_under_the_old_fingerprint(project):
    project.write("meddle", "")
    assert "text: data/a.txt changed during the run" in project.refusal("run")
    project.write("data/a.txt", "one\ntwo\n")
    assert "text" in project.stale()


def fail(project, *arguments):
    project.write("fail", "")
    assert project.refusal("run", *arguments) == "error: model: told to fail"
    (project.folder / "fail").unlink()


def test_the_next_run_adopts_unfinished_work_and_then_clears_it(project):
    project.write("pipeline.yaml", TRAIN)
    fail(project)
    fail(project)
    assert project.stale() == {"model": "an earlier attempt did not finish"}
    project("run")
    assert project.show("model")["counts"] == {"first": 3, "earlier": 2}
    assert not list(project.folder.glob("runs/**/work"))


def test_force_starts_afresh_and_can_itself_be_resumed(project):
    project.write("pipeline.yaml", TRAIN)
    fail(project)
    project("run", "--force")
    assert project.show("model")["counts"] == {"first": 1, "earlier": 0}
    fail(project, "--force")
    fail(project, "--force")
    assert project.stale() == {"model": "a forced rerun did not finish"}
    assert project.show("model")["counts"]["first"] == 1
    project("run")
    assert project.show("model")["counts"] == {"first": 3, "earlier": 1}


def test_a_run_waits_for_another_that_is_making_the_same_thing(project, monkeypatch):
    project.write("pipeline.yaml", TRAIN)
    planner = Planner(project.spec())
    other = Lease(planner.store.leases).__enter__()
    attempt, _ = planner.store.begin("Train", planner.plan()[0].fingerprint, other.id, forced=False)

    def save_and_die():
        attempt.work.write_json("step", 4)
        other.__exit__()

    monkeypatch.setattr(Display, "once", lambda self, message: save_and_die())
    project("run")
    assert project.show("model")["counts"] == {"first": 5, "earlier": 1}


def test_stages_side_by_side_can_enter_one_library_at_different_modules(project, monkeypatch):
    project.write("site/slow_library/__init__.py", "import time; time.sleep(0.3); from slow_library.part import VALUE")
    project.write("site/slow_library/part.py", "from slow_library import base; VALUE = base.VALUE")
    project.write("site/slow_library/base.py", "VALUE = 1")
    monkeypatch.syspath_prepend(project.folder / "site")
    stage = "{{uses: toy.py:Import, module: {}, resources: {{workers: 1}}}}".format
    project.write("pipeline.yaml", f"stages: {{a: {stage('slow_library')}, b: {stage('slow_library.part')}}}")
    assert project.ran() == ["a", "b"]
