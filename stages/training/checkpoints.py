"""Checkpoints. They hold full tensors, so any world size and ZeRO stage can resume from them."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.model_io.stored_names import from_stored_tensors, to_stored_tensors

STATE_FILE = "state.safetensors"
MEMORY_PREFIX = "lanes-"
CHECKSUM_KEY = "checksum"
TRAINER_STATE_KEYS = {
    "step": "step",
    "token_count": "tokens",
    "seconds": "seconds",
    "startup_seconds": "first_seconds",
    "history": "history",
}
"""The stored key of each field of `TrainerState`."""

MetricHistory = dict[str, list[tuple[int, float]]]


class CorruptCheckpointError(UserError):
    """A checkpoint's file does not have the contents that were written."""


@dataclass
class TrainerState:
    """A run's progress."""

    step: int = 0
    token_count: int = 0
    seconds: float = 0.0
    """The time in training steps, without validation and checkpoints."""
    startup_seconds: float = 0.0
    """The part of `seconds` in the first step and in steps that compiled."""
    history: MetricHistory = field(default_factory=dict)

    def find_best_step(self, monitored_metric: str) -> int | None:
        """Return the step with the highest `monitored_metric`, or else with the lowest validation loss."""
        losses = dict(self.history.get("validation_loss", []))
        scores = {} if monitored_metric == "loss" else dict(self.history.get(f"validation_{monitored_metric}", []))
        return min(losses, key=lambda step: (-scores.get(step, 0), losses[step]), default=None)

    def get_validation_metrics(self, step: int) -> dict[str, float]:
        """Return the metrics of the validation at `step`."""
        return {
            name.removeprefix("validation_"): dict(points)[step]
            for name, points in self.history.items()
            if name.startswith("validation_")
        }


@dataclass(frozen=True)
class CheckpointContents:
    """What rank 0 writes. Tensors are by parameter name."""

    trainer_state: TrainerState
    weights: dict[str, Tensor]
    optimizer_state: dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    """A directory. Each rank writes the memory of its own rows, and then rank 0 commits it with the state file."""

    directory: Folder

    @classmethod
    def for_step(cls, work_directory: Folder, step: int) -> Checkpoint:
        """Return the checkpoint of `step`, which need not exist."""
        return cls(work_directory / "checkpoints" / f"step-{step:09}")

    @property
    def step(self) -> int:
        return int(self.directory.path.rpartition("-")[2])

    def save_memories(self, memories: Mapping[int, Tensor]) -> None:
        """Write each micro-batch's memory, given by its first row."""
        for first_row, memory in memories.items():
            self._write_tensors(f"{MEMORY_PREFIX}{first_row}-{first_row + len(memory)}", {"memory": memory.cpu()})

    def load_memory(self, start: int, stop: int) -> Tensor | None:
        """Return the memory of rows `start` to `stop`, however they were divided among the ranks that saved them."""
        memories: dict[int, Tensor] = {}
        for name in self._list_memory_files():
            rows = range(*map(int, name.removeprefix(MEMORY_PREFIX).split("-")))
            if rows.start < stop and start < rows.stop:
                memories.update(zip(rows, self._read_tensors(name)["memory"], strict=True))
        return torch.stack([memories[row] for row in range(start, stop)]) if memories and start < stop else None

    def commit(self, model: nn.Module, contents: CheckpointContents) -> None:
        """Write the state file, which makes the checkpoint visible."""
        fields = {key: getattr(contents.trainer_state, name) for name, key in TRAINER_STATE_KEYS.items()}
        tensors = {"progress": torch.frombuffer(bytearray(json.dumps(fields), "ascii"), dtype=torch.uint8)}
        tensors |= {f"weights/{name}": tensor for name, tensor in to_stored_tensors(model, contents.weights).items()}
        for key, state in contents.optimizer_state.items():
            tensors |= {f"moments/{name}:{key}": tensor for name, tensor in to_stored_tensors(model, state).items()}
        self._write_tensors(STATE_FILE, tensors)

    def load(self, model: nn.Module) -> CheckpointContents:
        """Read the state file, or raise `CorruptCheckpointError`."""
        tensors = self._read_tensors(STATE_FILE)
        fields = json.loads(tensors.pop("progress").numpy().tobytes())
        weights = {}
        states: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for stored_key, tensor in tensors.items():
            section, _, name = stored_key.partition("/")
            if section == "weights":
                weights[name] = tensor
            else:
                name, _, key = name.rpartition(":")
                states[key][name] = tensor
        return CheckpointContents(
            TrainerState(**{name: fields[key] for name, key in TRAINER_STATE_KEYS.items()}),
            from_stored_tensors(model, weights),
            {key: from_stored_tensors(model, state) for key, state in states.items()},
        )

    def verify_memories(self) -> None:
        """Raise `CorruptCheckpointError` if any rank's memory file is corrupt."""
        for name in self._list_memory_files():
            self._read_tensors(name)

    def _list_memory_files(self) -> list[str]:
        return [name for name in self.directory.names() if name.startswith(MEMORY_PREFIX)]

    def _write_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        checksum = torch.tensor([_compute_checksum(tensors)])
        self.directory.write(name, safetensors.torch.save(tensors | {CHECKSUM_KEY: checksum}))

    def _read_tensors(self, name: str) -> dict[str, Tensor]:
        try:
            tensors = safetensors.torch.load(self.directory.read(name))
        except SafetensorError as error:
            raise CorruptCheckpointError(f"{self.directory}/{name} is corrupt: {error}") from error
        checksum = tensors.pop(CHECKSUM_KEY, None)  # the first release wrote none
        if checksum is not None and checksum.tolist() != [_compute_checksum(tensors)]:
            raise CorruptCheckpointError(f"{self.directory}/{name} is corrupt: its checksum does not match")
        if not all(key.startswith(("progress", "weights/", "moments/", "memory")) for key in tensors):
            raise CorruptCheckpointError(f"{self.directory}/{name} is corrupt: it has an unknown key")
        return tensors


def _compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def find_checkpoints(work_directories: Sequence[Folder]) -> list[Checkpoint]:
    """Return the committed checkpoints, in order of step."""
    roots = [directory / "checkpoints" for directory in work_directories]
    checkpoints = [Checkpoint(root / name) for root in roots for name in root.names()]
    return sorted((item for item in checkpoints if item.directory.has(STATE_FILE)), key=attrgetter("step"))


def load_step(checkpoints: Sequence[Checkpoint], step: int, model: nn.Module) -> CheckpointContents:
    """Load any intact checkpoint of `step`. Several attempts may each have one."""
    error = CorruptCheckpointError(f"the checkpoint of step {step} is missing")
    for checkpoint in checkpoints:
        if checkpoint.step == step:
            try:
                return checkpoint.load(model)
            except CorruptCheckpointError as corruption:
                error = corruption
    raise error


def find_latest_intact(
    checkpoints: Sequence[Checkpoint], model: nn.Module, monitored_metric: str
) -> tuple[tuple[Checkpoint, CheckpointContents] | None, list[str]]:
    """Return the newest checkpoint that a run can finish from, if any, and a note on each newer one."""
    notes = []
    for checkpoint in reversed(checkpoints):
        try:
            contents = checkpoint.load(model)
            checkpoint.verify_memories()
            best_step = contents.trainer_state.find_best_step(monitored_metric)
            if best_step is not None and best_step != checkpoint.step:  # the end of the run saves that model too
                load_step(checkpoints, best_step, model)
        except CorruptCheckpointError as error:
            notes.append(f"Skipped the checkpoint of step {checkpoint.step}: {error}.")
        else:
            return (checkpoint, contents), notes
    return None, notes
