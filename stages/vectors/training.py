"""The epochs of any method, on the threads of one process, with a checkpoint after each."""

import math
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import joblib
import numpy as np

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.hashing import BLOCK_BYTES, CRC_BYTES
from pipeline.stage import Reporter
from stages.vectors.ngrams import NGrams

CHECKPOINTS = "checkpoints"
RETAINED_CHECKPOINT_COUNT = 2
History = list[tuple[float, float]]
"""The mean loss and the seconds of each epoch."""
Step = Callable[[], tuple[float, int]]


class Model(Protocol):
    size: int
    """Of an epoch, in tokens or cells."""
    state: list[np.ndarray]
    worst_loss: float
    """An epoch with more has diverged."""

    def steps(self, epoch: int) -> Iterator[tuple[int, Step]]:
        """Each with its size. They may run side by side, and each gives its summed loss and the number of terms."""

    def finished(self) -> tuple[np.ndarray, NGrams | None]: ...


@dataclass(frozen=True)
class Training:
    epochs: int
    cores: int
    """The most to use, if the node has them."""
    work: Folder
    earlier_work: Sequence[Folder]
    reporter: Reporter

    def run(self, model: Model) -> tuple[History, list[str]]:
        """Return the history, and a note on each corrupt checkpoint."""
        history, notes = self._resume(model)
        threads = min(self.cores, joblib.cpu_count())  # which heeds a container's quota
        with ThreadPoolExecutor(threads) as pool:
            for epoch in range(len(history), self.epochs):
                start = time.perf_counter()
                loss = self._epoch(model, epoch, _started(model.steps(epoch), pool, ahead=4 * threads))
                history.append((loss, time.perf_counter() - start))
                if loss > model.worst_loss or not all(math.isfinite(np.vdot(matrix, matrix)) for matrix in model.state):
                    raise UserError(f"training diverged in epoch {epoch + 1}; lower `learning_rate`")
                self.reporter.metrics(epoch + 1, {"loss": loss})
                if epoch + 1 < self.epochs:
                    self._save(model, history)
        return history, notes

    def _epoch(self, model: Model, epoch: int, started: Iterator[tuple[int, Future]]) -> float:
        loss, terms, done = 0.0, 0, epoch * model.size
        for size, outcome in started:
            part, count = outcome.result()
            loss, terms, done = loss + part, terms + count, done + size
            self.reporter.progress("training", done, self.epochs * model.size)
        if not terms:
            raise UserError(
                "no word had a neighbour to learn from. The corpus needs documents of several words and, if it is "
                "tiny, `subsample: 0`"
            )
        return loss / terms

    def _save(self, model: Model, history: History) -> None:
        folder = self.work / CHECKPOINTS
        crc = 0
        with folder.create(str(len(history))) as file:
            for array in (np.array(history), *model.state):
                file.write(array.ravel())
                crc = zlib.crc32(array.ravel().data, crc)
            file.write(crc.to_bytes(CRC_BYTES))
        folder.delete(str(len(history) - RETAINED_CHECKPOINT_COUNT))

    def _resume(self, model: Model) -> tuple[History, list[str]]:
        """Load the newest intact checkpoint into `model`. Return its history, and a note on each newer one."""
        notes = []
        directories = [work / CHECKPOINTS for work in (self.work, *self.earlier_work)]
        checkpoints = [(int(name), directory) for directory in directories for name in directory.names()]
        for epoch_count, directory in sorted(checkpoints, key=lambda checkpoint: -checkpoint[0]):
            history = np.empty((epoch_count, 2))
            arrays = (history, *model.state)
            # It is verified first, because a partial load would overwrite the model's initial state.
            if not _verify_checkpoint(directory, str(epoch_count), sum(array.nbytes for array in arrays)):
                notes.append(f"Skipped the checkpoint of epoch {epoch_count}: its checksum does not match.")
                continue
            with directory.open(str(epoch_count)) as file:
                for array in arrays:
                    file.readinto(array.data.cast("B"))
            return [(loss, seconds) for loss, seconds in history.tolist()], notes
        return [], notes


def _verify_checkpoint(directory: Folder, name: str, payload_bytes: int) -> bool:
    """Return whether the file holds `payload_bytes` bytes and then their CRC-32."""
    with directory.open(name) as file:
        if file.size() == payload_bytes:  # release 0.1.0 wrote no CRC
            return True
        crc = 0
        for offset in range(0, payload_bytes, BLOCK_BYTES):
            crc = zlib.crc32(file.read(min(BLOCK_BYTES, payload_bytes - offset)), crc)
        return file.read() == crc.to_bytes(CRC_BYTES)


def _started(steps: Iterator[tuple[int, Step]], pool: ThreadPoolExecutor, ahead: int) -> Iterator[tuple[int, Future]]:
    """`pool.map` would take every step at once, and with them the whole corpus."""
    waiting: deque[tuple[int, Future]] = deque()
    for size, step in steps:
        waiting.append((size, pool.submit(step)))
        if len(waiting) > ahead:
            yield waiting.popleft()
    yield from waiting
