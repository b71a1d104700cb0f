import shutil
from pathlib import Path

import pytest
import torch

from pipeline.folder import Folder
from stages.training.checkpoints import (
    MEMORY_PREFIX,
    STATE_FILE,
    Checkpoint,
    CheckpointContents,
    TrainerState,
    find_latest_intact,
)
from tests.training import pretrain

OPTIONS = {"family": "xlnet", "dropout": 0.1, "checkpoint_steps": 1, "checkpoints_kept": 3}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, toy_orders):
    """The directory of a run of four steps, and its model."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    return directory, pretrain(directory, toy_orders, **OPTIONS)


def flip_bit(path, byte_index, bit_index=0):
    data = bytearray(path.read_bytes())
    data[byte_index] ^= 1 << bit_index
    path.write_bytes(data)


@pytest.mark.parametrize("file_prefix", [STATE_FILE, MEMORY_PREFIX])
def test_a_corrupt_checkpoint_is_skipped_for_the_newest_intact_one(tmp_path, toy_orders, uninterrupted, file_prefix):
    directory, expected = uninterrupted
    shutil.copytree(directory / "work", tmp_path / "first/work")
    (path,) = Path(Checkpoint.for_step(Folder.at(tmp_path / "first/work"), 4).directory.path).glob(f"{file_prefix}*")
    flip_bit(path, path.stat().st_size // 2)
    actual = pretrain(tmp_path / "second", toy_orders, after=[tmp_path / "first"], **OPTIONS)
    skip_note, resume_note = actual.result.notes
    assert skip_note.startswith("Skipped the checkpoint of step 4: ")
    assert f"{path.name} is corrupt" in skip_note
    assert resume_note == "Resumed from the checkpoint of step 3."
    assert actual.folder.read("model.safetensors") == expected.folder.read("model.safetensors")


@pytest.mark.parametrize("file_prefix", [STATE_FILE, MEMORY_PREFIX])
def test_a_flipped_bit_is_detected_in_every_byte_including_the_header(tmp_path, file_prefix):
    model = torch.nn.Linear(2, 2, bias=False)
    checkpoint = Checkpoint.for_step(Folder.at(tmp_path), 1)
    checkpoint.save_memories({0: torch.ones(2, 3)})
    optimizer_state = {"mean": {"weight": torch.ones(2, 2)}}
    checkpoint.commit(model, CheckpointContents(TrainerState(1), model.state_dict(), optimizer_state))
    assert find_latest_intact([checkpoint], model, "loss")[0]
    (path,) = Path(checkpoint.directory.path).glob(f"{file_prefix}*")
    for byte_index in range(path.stat().st_size):
        flip_bit(path, byte_index, byte_index % 8)
        latest, notes = find_latest_intact([checkpoint], model, "loss")
        assert latest is None, f"byte {byte_index}"
        assert len(notes) == 1
        flip_bit(path, byte_index, byte_index % 8)
