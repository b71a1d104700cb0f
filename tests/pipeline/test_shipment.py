import gzip
import hashlib
import pickle
import shutil

import pytest

from pipeline import registry, uploads
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.plan import Planner
from pipeline.shipment import Request, Shipment, pack
from pipeline.sources import Sources
from pipeline.spec import parse_spec
from tests.harness import run_stage

SERVER = "tracking=http://127.0.0.1:1"


def packed(project, *overrides):
    return pack(project.spec(*overrides), project.folder / "pipeline.yaml", overrides, Request())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([SERVER], "the store 'runs' is a folder of this machine"),
        (["store=/shared"], "needs an MLflow server"),
        (["store=/shared", "tracking=http://me:hunter2@127.0.0.1:1"], "holds a credential"),
    ],
)
def test_what_would_vanish_or_leak_is_not_submitted(unstarted, overrides, message):
    with pytest.raises(UserError, match=message):
        packed(unstarted, *overrides)


def test_a_bad_source_is_refused_before_anything_is_uploaded(unstarted, tmp_path):
    unstarted.write("data/c.txt", "")
    with pytest.raises(UserError, match="text: a file is empty"):
        packed(unstarted, f"store={tmp_path}/store", SERVER)
    assert not (tmp_path / "store").exists()


def test_the_head_finds_the_clients_fingerprint_without_the_project(unstarted, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "shipped", {})
    overrides = (f"store={tmp_path}/store", SERVER)
    fingerprint = Planner(unstarted.spec(*overrides)).plan()[0].fingerprint
    text = packed(unstarted, *overrides).model_dump_json()
    shutil.rmtree(unstarted.folder)
    planner = Planner(Shipment.model_validate_json(text).spec(Folder.at(tmp_path / "store"), tmp_path / "state"))
    (step, *_) = planner.plan()
    files = planner.sources.files(step.node.stage.sources[0])
    assert step.fingerprint == fingerprint
    assert [(file.name, file.filesystem.open_input_file(file.path).read()) for file in files] == [
        ("data/a.txt", b"one\ntwo\n"),
        ("data/b.txt", b"three\n"),
    ]


def test_gc_takes_only_the_uploads_that_the_spec_no_longer_reads(unstarted, tmp_path):
    store = f"store={tmp_path}/store"
    packed(unstarted, store, SERVER)
    unstarted.write("data/b.txt", "four\n")
    packed(unstarted, store, SERVER)
    assert "1 uploaded sources" in unstarted("gc", "--set", store).err
    (job := tmp_path / "store/_jobs/about-to-start").parent.mkdir()
    job.touch()
    assert "uploaded" not in unstarted("gc", "--yes", "--set", store).err
    job.unlink()
    unstarted("gc", "--yes", "--set", store)
    assert sorted(path.read_text() for path in tmp_path.glob("store/_sources/*")) == ["four\n", "one\ntwo\n"]


def test_many_small_files_travel_in_bundles_and_are_read_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "ENDS_BUNDLE", "00")
    (data := tmp_path / "data").mkdir()
    for number in range(1500):
        (data / f"{number}.txt").write_text(f"Text {number % 1400}." * (number % 7))  # some equal, some empty
    (data / "5.txt.gz").write_bytes(gzip.compress(b"Packed."))
    (data / "large.txt").write_text("Large. " * 50_000)
    (spec := tmp_path / "pipeline.yaml").write_text("stages: {corpus: {uses: ingest, sources: [data]}}")
    overrides, store = [f"store={tmp_path}/store", SERVER], Folder.at(tmp_path / "store")

    def submitted():
        shipment = pack(parse_spec(spec.read_bytes(), spec, overrides), spec, overrides, Request())
        return Shipment.model_validate_json(shipment.model_dump_json()), set((store / "_sources").names())

    shipment, stored = submitted()
    planner = Planner(shipment.spec(store, tmp_path / "state"))
    stage = planner.spec.node("corpus").stage
    files = pickle.loads(pickle.dumps(planner.sources.files(stage.sources[0])))
    assert (len(files), 2 < len(stored) < 20) == (1502, True)
    for file in files:
        assert file.filesystem.open_input_stream(file.path, None).read() == (tmp_path / file.name).read_bytes()
        assert file.filesystem.get_file_info(file.path).size == file.size
    there = run_stage(stage, tmp_path / "there", files=lambda _: files)
    here = run_stage(stage, tmp_path / "here", files=Sources(tmp_path, tmp_path / "state", store).files)
    assert there.result == here.result

    (data / "700a.txt").write_text("One more.")
    assert 1 <= len(submitted()[1] - stored) <= 2


def test_a_file_that_grew_after_it_was_listed_does_not_shift_the_rest_of_its_bundle(tmp_path):
    paths = [tmp_path / f"{number}.txt" for number in range(120)]
    listed = [path.write_text(f"Text of {path.name}.") for path in paths]
    paths[3].write_text("Text of 3.txt. And more.")
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    files = uploads.bundled(list(map(uploads.Upload, map(str, paths), listed, hashes, strict=True)))
    with pytest.raises(UserError, match=r"/3\.txt changed while it was read"):
        uploads.send([(file, file.name) for file in files], Folder.at(tmp_path / "store"))


def test_verify_removes_a_corrupt_upload_and_submit_replaces_it(unstarted, tmp_path):
    store = f"store={tmp_path}/store"
    packed(unstarted, store, SERVER)
    copy = tmp_path / "store/_sources" / f"{hashlib.sha256(b'three\n').hexdigest()}.txt"
    copy.write_text("THREE\n")
    assert unstarted("verify", "--set", store).err.count("a corrupt copy") == 1
    packed(unstarted, store, SERVER)
    assert copy.read_text() == "three\n"


def test_corrupt_file_in_a_bundle_is_refused_when_read(tmp_path):
    (tmp_path / "a.bundle").write_bytes(b"oneTWO")
    upload = uploads.Upload("b.txt", 3, hashlib.sha256(b"two").hexdigest(), "a.bundle", 3)
    (file,) = uploads.copies([upload], Folder.at(tmp_path))
    with pytest.raises(UserError, match=r"a\.bundle is corrupt"):
        file.filesystem.open_input_file(file.path)
