import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path

from pipeline import lease
from pipeline.folder import Folder
from pipeline.lease import live_leases
from pipeline.store import Store


def test_the_manifest_describes_the_artifact(project):
    project("run")
    shown = project.show("size")
    assert Path(shown["path"]).relative_to(project.folder).parts[:3] == ("runs", "Measure", shown["fingerprint"])
    assert shown["format"] == 1
    assert shown["files"] == {"deep/size.json": {"size": 3, "sha256": hashlib.sha256(b"14\n").hexdigest()}}
    assert shown["inputs"]["loud"]["digest"] == project.show("loud")["digest"]
    assert shown["metrics"] == {"accuracy": 0.8614, "undefined": "NaN"}
    assert shown["libraries"].keys() >= {"python", "clozeline", "pyarrow"}


def test_a_newer_format_is_refused(project):
    project("run", "text")
    path = Path(project.show("text")["path"]).with_name("manifest.json")
    path.write_text(json.dumps({"format": 2}))
    assert "written by a newer Clozeline" in project.refusal("plan")


def test_the_tenth_attempt_is_newer_than_the_ninth(tmp_path):
    store = Store(Folder.at(tmp_path))
    begun = [store.begin("kind", "f" * 32, "dead", forced=False)[0] for _ in range(11)]
    assert store.resumable("kind", "f" * 32) == begun[::-1]


def test_a_lease_ends_with_its_process(tmp_path):
    script = (
        "import sys; from pipeline.lease import *; "
        "Lease(Folder.at(sys.argv[1])).__enter__().hold('f'); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert list(live_leases(Folder.at(tmp_path)).values()) == [["f"]]
        process.kill()
    assert live_leases(Folder.at(tmp_path)) == {}


def test_a_lease_from_another_machine_lasts_while_it_is_renewed(tmp_path):
    folder = Folder.at(tmp_path)
    for name, age in (("new", 1), ("old", lease.EXPIRE_SECONDS + 1)):
        folder.write_json(f"{name}.json", {"host": "elsewhere", "renewed": time.time() - age, "holds": []})
    assert list(live_leases(folder)) == ["new"]
