import gzip
import json
import subprocess
import sys

import pytest

from pipeline.cli import execute
from pipeline.commands import init


@pytest.fixture
def made(project):
    project("run")
    return project


def test_help_loads_no_heavy_library():
    script = "from pipeline.cli import execute; execute(['run', '--help']); import sys; print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "--force" in words
    assert not {"pyarrow", "numpy", "ray", "mlflow", "torch"} & set(words)


def test_a_missing_spec_stage_source_or_result_is_explained(project):
    assert "no stage 'lout'; did you mean 'loud'?" in project.refusal("run", "lout")
    assert "text: gone.txt matches no file" in project.refusal("run", "--set", "text.sources.0.path=gone.txt")
    assert "make it with `clozeline run loud`" in project.refusal("show", "loud")
    (project.folder / "pipeline.yaml").unlink()
    assert "`clozeline init` writes one" in project.refusal("plan")


def test_a_store_that_cannot_be_written_is_explained(project):
    assert "data/a.txt" in project.refusal("run", "--set", "store=data/a.txt/runs")


def test_a_stale_result_is_used_only_on_request_and_with_its_own_options(made):
    change = ("--set", "loud.marks=3")
    for command in (["show"], ["inspect"], ["predict"]):
        assert "loud is stale (marks 1 -> 3)" in made.refusal(*command, "loud", *change)
    outcome = made("predict", "loud", "hi", "--stale", *change)
    assert outcome.out == "HI!\n"
    assert "loud is stale" in outcome.err


def test_result_of_earlier_stage_version_opens_with_its_stored_defaults(made, tmp_path):
    source = (made.folder / "toy.py").read_text()
    made.write("toy.py", source.replace("    marks: int = 1", "    version = 2\n    marks: int = 3"))
    assert "--stale uses its last result" in made.refusal("predict", "loud", "hi")
    assert made("predict", "loud", "hi", "--stale").out == "HI!\n"
    made("export", "loud", str(tmp_path / "exported"), "--stale", "--with", "times=1")
    assert (tmp_path / "exported/text.txt").read_text() == "ONE\nTWO\nTHREE!"


def test_result_of_later_stage_version_is_refused(project):
    source = (project.folder / "toy.py").read_text()
    project.write("toy.py", source.replace("    marks: int = 1", "    version = 2\n    marks: int = 1"))
    project("run", "loud")
    project.write("toy.py", source)
    assert "loud is stale" in project.refusal("predict", "loud", "hi", "--stale")


def test_a_model_outlives_its_sources(made):
    (made.folder / "data").rename(made.folder / "gone")
    assert made("predict", "loud", "hi", "--stale").out == "HI!\n"


def test_show_without_json_is_for_a_person(made):
    outcome = made("show", "size")
    assert outcome.out == ""
    assert made.show("size")["path"] in outcome.err
    assert "accuracy 0.861 (0.847 to 0.874)" in outcome.err


def test_inspect_passes_on_the_request_and_the_inputs(made):
    outcome = made("inspect", "loud", "--rows", "2", "--split", "test", "--step", "0")
    assert outcome.out == "one\ntwo\nthree\n[bold]2 test 0 1\n"
    assert "size: this stage has nothing to inspect" in made.refusal("inspect", "size")


@pytest.mark.parametrize(("name", "encode"), [("in.txt", bytes), ("in.txt.gz", gzip.compress)])
def test_predict_splits_a_file_at_line_ends_only(made, name, encode):
    texts = ["a\u2028b\x85c\x0cd\re", "", "[red]好"]
    path = made.folder / name
    path.write_bytes(encode(f"\ufeff{texts[0]}\r\n{texts[1]}\n{texts[2]}".encode()))
    out = made("predict", "loud", "--input", str(path), "--json", "--with", "top=3", "--with", "p=1e-1").out
    assert [json.loads(line) for line in out.splitlines()] == [{"text": text, "top": 3, "p": 0.1} for text in texts]


def test_predict_explains_bad_input(made):
    (made.folder / "bad.txt").write_bytes(b"\xff\n")
    assert "bad.txt, line 1 is not UTF-8" in made.refusal("predict", "loud", "--input", str(made.folder / "bad.txt"))
    assert "there is no file" in made.refusal("predict", "loud", "--input", "gone.txt")
    assert "either texts or --input" in made.refusal("predict", "loud")


def test_export_copies_the_artifact_and_never_overwrites(made):
    target = made.folder / "out/model"
    made("export", "size", str(target))
    assert sorted(path.name for path in target.rglob("*")) == ["deep", "size.json"]
    assert "not an empty folder" in made.refusal("export", "loud", str(target))
    assert [path.read_text() for path in target.rglob("*.*")] == ["14\n"]


def test_a_stage_decides_what_its_export_holds_and_a_refused_one_leaves_no_file(made):
    target = made.folder / "out"
    assert "leave out --with times" in made.refusal("export", "size", str(target), "--with", "times=2")
    assert "loud: give times" in made.refusal("export", "loud", str(target))
    assert "(28 B)" in made("export", "loud", str(target), "--with", "times=2").err
    assert [path.read_text() for path in target.iterdir()] == ["ONE\nTWO\nTHREE!" * 2]


@pytest.mark.parametrize("example", [None, *sorted(path.stem for path in init.STARTERS.glob("examples/*.yaml"))])
def test_init_writes_the_repositorys_own_file_once(tmp_path, capfd, request, example):
    source = request.config.rootpath / (f"examples/{example}.yaml" if example else "pipeline.yaml")
    command = ["init", str(tmp_path / "new"), *(["--example", example] if example else [])]
    assert execute(command) == 0
    assert (tmp_path / "new/pipeline.yaml").read_bytes() == source.read_bytes()
    (tmp_path / "new/pipeline.yaml").write_text("mine")
    assert execute(command) == 2
    assert "exists already" in capfd.readouterr().err
    assert (tmp_path / "new/pipeline.yaml").read_text() == "mine"


def test_init_refuses_an_unknown_example(tmp_path, capfd):
    assert execute(["init", str(tmp_path), "--example", "../pipeline"]) == 2
    assert "there is no example '../pipeline'" in capfd.readouterr().err
