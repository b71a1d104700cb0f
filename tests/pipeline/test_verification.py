import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import CorruptArtifactError, UserError
from pipeline.folder import Folder
from pipeline.hashing import CRC_BLOCK_BYTES
from pipeline.manifest import MANIFEST
from pipeline.store import Attempt
from pipeline.verified_folder import BLOCK_CHECKSUMS, VerifiedFolder
from stages.objectives.shards import Shards
from stages.vectors.arrays import read_array, write_array
from tests.toy import corpus_of, reviews, shards_of

CORRUPT_TEXT = "its stored file text.txt does not match its checksum"


def flip_bit(path, bit_index):
    content = bytearray(path.read_bytes())
    content[bit_index // 8] ^= 1 << bit_index % 8
    path.write_bytes(content)


def commit_output(directory, has_block_checksums=True):
    """Store the checksums of `directory`/output. Release 0.1.0 wrote no block checksums."""
    attempt = Attempt(Folder.at(directory.parent), directory.name)
    files = {name: file.model_dump() for name, file in attempt.hash_output().items()}
    attempt.folder.write_json(MANIFEST, {"files": files})
    if not has_block_checksums:
        attempt.folder.delete(BLOCK_CHECKSUMS)


def open_output(directory):
    return pickle.loads(pickle.dumps(VerifiedFolder.for_attempt(Folder.at(directory))))


@pytest.mark.parametrize("has_block_checksums", [True, False])
def test_corruption_is_detected_by_every_kind_of_read(tmp_path, has_block_checksums):
    matrix = np.random.default_rng(0).random((300, 301))
    write_array(Folder.at(tmp_path / "output/seed-0"), "vectors.npy", matrix)
    commit_output(tmp_path, has_block_checksums)
    path = tmp_path / "output/seed-0/vectors.npy"
    expected = path.read_bytes()
    assert np.array_equal(read_array(open_output(tmp_path) / "seed-0", "vectors.npy"), matrix)
    with open_output(tmp_path).open("seed-0/vectors.npy") as file:
        for offset in (len(expected) - 5, 0, CRC_BLOCK_BYTES - 3, 7):
            assert file.read_at(10, offset) == expected[offset : offset + 10]

    flip_bit(path, 8 * 400_000)
    for read_file in (
        lambda folder: read_array(folder, "vectors.npy"),
        lambda folder: folder.read("vectors.npy"),
        lambda folder: folder.open("vectors.npy").read_at(1, 400_000),
        lambda folder: folder.copy("vectors.npy", Folder.at(tmp_path / "copy")),
    ):
        with pytest.raises(CorruptArtifactError, match=r"seed-0/vectors\.npy is corrupt"):
            read_file(open_output(tmp_path) / "seed-0")
    assert not list(tmp_path.glob("copy/*"))


def test_corrupt_block_checksums_do_not_make_an_intact_file_unreadable(tmp_path):
    Folder.at(tmp_path / "output").write("weights", b"0123456789")
    commit_output(tmp_path)
    flip_bit(tmp_path / BLOCK_CHECKSUMS, 8 * 40)
    assert open_output(tmp_path).read("weights") == b"0123456789"


@pytest.fixture(scope="module")
def shard_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    corpus = corpus_of(directory / "corpus", [text for text, _ in reviews(200)])
    return Path(shards_of(directory / "rows", corpus, nsp=False).folder.path).parent


def read_first_block(folder):
    split = Shards(folder).split("train")
    return split.read(split.streams[0][0], epoch=0)


@pytest.mark.parametrize("has_block_checksums", [True, False])
def test_no_flipped_bit_in_a_shard_changes_rows_silently(shard_directory, has_block_checksums):
    commit_output(shard_directory, has_block_checksums)
    path = min(shard_directory.glob("output/train/*.parquet"))
    expected = read_first_block(Folder.at(shard_directory / "output"))
    for bit_index in random.Random(0).sample(range(8 * path.stat().st_size), 200):
        flip_bit(path, bit_index)
        with pytest.raises(CorruptArtifactError):
            read_first_block(open_output(shard_directory))
        flip_bit(path, bit_index)
    assert read_first_block(open_output(shard_directory)) == expected


def test_exported_shards_are_protected_by_page_checksums(shard_directory):
    path = min(shard_directory.glob("output/train/*.parquet"))
    flip_bit(path, 8 * 100)
    with pytest.raises(UserError, match="checksum verification failed"):
        read_first_block(Folder.at(shard_directory / "output"))
    flip_bit(path, 8 * 100)


def test_export_and_predict_refuse_corruption_and_make_the_artifact_stale(project, tmp_path):
    project.write("pipeline.yaml", "stages: {model: {uses: toy.py:Join}}")
    for command in (["export", "model", str(tmp_path / "exported")], ["predict", "model", "ab"]):
        assert project.ran() == ["model"]
        flip_bit(Path(project.show("model")["path"], "deep/glue"), 0)
        assert "deep/glue is corrupt" in project.refusal(*command)
        assert project.stale() == {"model": "its stored file deep/glue does not match its checksum"}
    assert not list(tmp_path.glob("exported/*"))


def test_corrupt_input_fails_the_stage_and_the_next_run_makes_it_again(project):
    project("run", "loud")
    flip_bit(Path(project.show("text")["path"], "text.txt"), 0)
    assert "text.txt is corrupt" in project.refusal("run", "loud", "--force")
    assert project.stale()["text"] == CORRUPT_TEXT
    assert project.ran("text") == ["text"]
    assert Path(project.show("loud")["path"], "text.txt").read_text() == "ONE\nTWO\nTHREE!"


def test_verify_marks_corrupt_artifacts_until_they_are_restored(project):
    project("run")
    assert "Intact: 3 of 3 artifacts" in project("verify").err
    path = Path(project.show("loud")["path"], "text.txt")
    flip_bit(path, 0)
    assert "corrupt  loud  Shout/" in project("verify", status=2).err
    assert project.stale() == {"loud": CORRUPT_TEXT, "size": "input loud is stale"}

    flip_bit(path, 0)
    checksums_path = path.parents[1] / BLOCK_CHECKSUMS
    expected_checksums = checksums_path.read_bytes()
    checksums_path.unlink()
    project("verify")
    assert project.stale() == {}
    assert checksums_path.read_bytes() == expected_checksums


def test_corrupt_manifest_makes_the_artifact_stale(project):
    project("run")
    flip_bit(Path(project.show("loud")["path"]).with_name(MANIFEST), 0)
    assert "its manifest is corrupt" in project("verify", status=2).err
    assert project.ran() == ["loud"]
