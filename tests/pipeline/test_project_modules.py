import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import parcel, registry
from pipeline.folder import Folder
from pipeline.hashing import hash_data
from pipeline.plan import Planner
from pipeline.portable import PortableStage
from pipeline.shipment import Request, Shipment, pack

STAGE = """
import importlib

import helper
from pipeline.stage import Result, Stage

from .relative import OFFSET


class Sum(Stage):
    def run(self, context):
        return Result({"total": self.compute_total()})

    def compute_total(self):
        from library import lazy

        return helper.VALUE + lazy.VALUE + OFFSET + importlib.import_module("named").VALUE
"""
MODULES = {
    "stages/helper.py": "from namespace.deep import VALUE",
    "stages/relative.py": "OFFSET = 1000",
    "namespace/deep.py": "VALUE = 1",
    "library/__init__.py": "",
    "library/lazy.py": "from .base import VALUE",
    "library/base.py": "VALUE = 10",
    "named.py": "VALUE = 100",
}


@pytest.fixture
def modular(project, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry, "shipped", {})
    project.write("pipeline.yaml", "stages: {sum: {uses: stages/sum.py:Sum}}")
    project.write("stages/sum.py", STAGE)
    for name, source in MODULES.items():
        project.write(name, source)
    yield project
    registry.unload_outdated_code(Path())


def get_code_hash(project):
    return project.spec().node("sum").kind.code


def test_stage_reruns_with_an_edited_module(modular):
    modular("run")
    assert modular.show("sum")["counts"] == {"total": 1111}
    modular.write("library/base.py", "VALUE = 20")
    assert modular.stale() == {"sum": "stages/sum.py or a module that it imports changed"}
    modular("run")
    assert modular.show("sum")["counts"] == {"total": 1121}
    assert modular.moved().stale() == {}


def test_each_imported_module_is_fingerprinted_and_no_other(modular):
    code_hashes = [get_code_hash(modular)]
    for name, source in MODULES.items():
        modular.write(name, f"{source}\n# edited")
        code_hashes.append(get_code_hash(modular))
    assert len(set(code_hashes)) == len(code_hashes)
    modular.write("library/unused.py", "VALUE = 0")
    assert get_code_hash(modular) == code_hashes[-1]


def test_module_on_an_extended_import_path_is_fingerprinted(modular):
    modular.write("src/on_path.py", "VALUE = 1")
    modular.write("stages/sum.py", f"import sys\nsys.path.append('{modular.folder}/src')\nimport on_path\n{STAGE}")
    before = get_code_hash(modular)
    modular.write("src/on_path.py", "VALUE = 22")
    assert get_code_hash(modular) != before
    assert sys.modules["on_path"].VALUE == 22


def test_single_file_stage_keeps_its_fingerprint_beside_files_named_like_installed_packages(unstarted):
    for name in ("pipeline.py", "rich.py", "time.py"):
        unstarted.write(name, "raise SystemExit")
    assert unstarted.spec().node("text").kind.code == hash_data((unstarted.folder / "toy.py").read_bytes().hex())


def test_different_modules_with_one_name_are_refused(modular):
    modular.write("other/stage.py", "import helper")
    modular.write("other/helper.py", "VALUE = 2")
    modular.write("pipeline.yaml", "stages: {sum: {uses: stages/sum.py:Sum}, other: {uses: other/stage.py:Other}}")
    assert "are both imported as `helper`" in modular.refusal("plan")


def test_worker_and_served_model_need_no_project_file(modular):
    node = modular.spec().node("sum")
    payloads = (parcel.pack(node.stage.compute_total), PortableStage.of(node.kind, node.stage).model_dump_json())
    shutil.rmtree(modular.folder)
    script = (
        "import pathlib, pickle, sys; from pipeline import parcel, portable, registry; "
        "function, stage = pickle.load(sys.stdin.buffer); print(parcel.unpack(function)()); "
        "registry.unload_outdated_code(pathlib.Path()); "
        "print(portable.PortableStage.model_validate_json(stage).build().compute_total())"
    )
    process = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(payloads), capture_output=True)
    assert process.stdout.split() == [b"1111", b"1111"], process.stderr


def test_submitted_job_has_the_modules_and_the_fingerprint_of_the_client(modular, tmp_path):
    overrides = (f"store={tmp_path}/store", "tracking=http://127.0.0.1:1")
    spec = modular.spec(*overrides)
    expected = (Planner(spec).plan()[0].fingerprint, spec.project_id)
    payload = pack(spec, modular.folder / "pipeline.yaml", overrides, Request()).model_dump_json()
    shutil.rmtree(modular.folder)
    job_spec = Shipment.model_validate_json(payload).spec(Folder.at(tmp_path / "store"), tmp_path / "state")
    assert (Planner(job_spec).plan()[0].fingerprint, job_spec.project_id) == expected
    assert job_spec.node("sum").stage.compute_total() == 1111
