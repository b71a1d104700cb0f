"""A task's network: built from a stored model, and run on examples or on a user's texts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Prediction
from stages.corpus.buffers import offsets_of
from stages.models import heads
from stages.models.backend_config import CPU_BATCH_TOKENS, BackendConfig, prepare_for_inference
from stages.models.config import InferenceConfig
from stages.tasks.beams import search
from stages.tasks.inputs import unknown_counts
from stages.tasks.kinds import TASKS
from stages.tasks.on_words import open_model
from stages.tasks.requests import Request
from stages.tasks.task import Setup, Task, extended
from stages.tokenization.arrays import ranges
from stages.tokenization.spans import from_lists

TEXTS_AT_ONCE = 2048


def task_in(folder: Folder) -> Task | None:
    model = open_model(folder)
    return TASKS[model.task].of(model) if model.task else None


def network_of(task: Task, dropout: float = 0.0, new_head: bool = False) -> heads.TaskModel:
    model = task.model
    network = getattr(heads, task.head)(model.family, replace(model.config, dropout=dropout), task.outputs)
    if new_head:
        network.initialize()
        model.load_weights(network, optional=("backbone.pooler.",), skipped=("classifier.", "tagger.", "span."))
    else:
        model.load_weights(network)
    return network


@dataclass(frozen=True)
class Answerer:
    task: Task
    network: Any
    backend: BackendConfig

    @classmethod
    def of(cls, folder: Folder, inference: InferenceConfig) -> Answerer:
        """The last one is kept, since a worker or a server is asked for it again and again."""
        key = str(folder), inference
        if key not in _loaded:
            _loaded.clear()
            task = task_in(folder)
            assert task
            translates = task.model.task == "translation"
            network = task.model.load_language_model() if translates else network_of(task)
            _loaded[key] = (Searcher if translates else cls)(task, network, prepare_for_inference(network, inference))
        return _loaded[key]

    def with_setup(self, **setup: object) -> Self:
        return replace(self, task=replace(self.task, setup=replace(self.task.setup, **setup)))  # type: ignore[arg-type]

    def decoded(self, examples: pa.Table) -> pa.Table:
        """The examples with their predictions, and how many tokens of each were cut off or unknown."""
        rows = self.task.lay_out(examples)
        owners = rows["example"].to_numpy()
        counts = {
            "truncated_tokens": rows["truncated"].to_numpy(),
            "unknown_tokens": unknown_counts(rows, self.task.model.vocabulary)[0],
            "windows": None,
        }
        totals = {name: np.bincount(owners, each, len(examples)).astype(np.int32) for name, each in counts.items()}
        return extended(examples, **self.task.decode(examples, rows, self._outputs(rows)), **totals)

    @torch.no_grad()
    def _outputs(self, rows: pa.Table) -> Any:
        """The logits, as [reads, outputs]."""
        read, lengths = from_lists(rows["read"])
        bounds = offsets_of(read)[offsets_of(lengths)]
        device = self.backend.device
        batches = list(by_length(lengths, self.backend.inference_batch_tokens))
        with device.autocast():  # entered once, so that the weights are cast once
            inputs = (device.transfer(self.task.packed(rows.take(indices))) for indices in batches)
            sorted_logits = torch.cat([self.network.compute_logits(sequences) for sequences in inputs])
        order = np.concatenate(batches)
        logits = np.empty((bounds[-1], self.task.outputs), np.float32)
        logits[ranges(bounds[order], bounds[order + 1] - bounds[order])[0]] = sorted_logits.cpu().numpy()
        return logits

    def predict(self, texts: Iterable[str | Sequence[str]]) -> Iterator[Prediction]:
        remaining = iter(texts)
        while some := [self._fields(text) for text in islice(remaining, TEXTS_AT_ONCE)]:
            yield from (
                self._predict_mixed_batch(some) if self.task.accepts_single_or_pair else self._predict_batch(some)
            )

    def _predict_mixed_batch(self, inputs: Sequence[Sequence[str]]) -> list[Prediction]:
        """Predict the single texts and the pairs of `inputs` separately, and restore their order."""
        predictions = {}
        for text_count in {len(texts) for texts in inputs}:
            group = [texts for texts in inputs if len(texts) == text_count]
            predictions[text_count] = self.with_setup(pair=text_count == 2)._predict_batch(group)
        return [next(predictions[len(texts)]) for texts in inputs]

    def _predict_batch(self, inputs: Sequence[Sequence[str]]) -> Iterator[Prediction]:
        for texts, row in zip(inputs, self.decoded(self.task.examples(inputs)).to_pylist(), strict=True):
            yield mark_truncation(self.task.answer(texts, row), row["truncated_tokens"])

    def _fields(self, text: str | Sequence[str]) -> Sequence[str]:
        if self.task.accepts_single_or_pair and not isinstance(text, str) and len(text) == 2:
            return text
        names = self.task.texts
        if isinstance(text, str):
            text = text.split("\t") if len(names) > 1 else [text]
        if len(text) != len(names):
            wanted = "a question and its passage" if "question" in names else "a pair of texts"
            advice = f"{wanted}, with one tab between them" if len(names) > 1 else "one text"
            raise UserError(f"this model takes {advice}, which {' '.join(text)[:60]!r} is not")
        return text


class Searcher(Answerer):
    def _outputs(self, rows: pa.Table) -> list[list[int]]:
        """Each row's translation. An empty text has an empty one."""
        vocabulary, setup, found = self.task.model.vocabulary, self.task.setup, dict[int, torch.Tensor]()
        if setup.beam > (widest := vocabulary.size - len(vocabulary.special_ids)):
            raise UserError(f"a `beam` of {setup.beam} is wider than the vocabulary; set it to {widest} or less")
        banned = self.backend.device.transfer(np.setdiff1d(vocabulary.special_ids, [vocabulary.eod]))
        lengths = from_lists(rows["tokens"])[1]
        with self.backend.device.autocast():
            for chosen in by_length(lengths * max(1, setup.beam // Setup.beam)):  # a wider beam takes no more memory
                source = self.backend.device.transfer(self.task.packed(rows.take(chosen)))
                best = search(self.network, source, setup.beam, setup.length_penalty, vocabulary.eod, banned)
                found.update(zip(chosen.tolist(), best, strict=True))
        return [found[row].tolist() if lengths[row] > 1 else [] for row in range(len(rows))]


def by_length(lengths: np.ndarray, batch_tokens: int = CPU_BATCH_TOKENS) -> Iterator[np.ndarray]:
    """Batches of rows, longest first, so that like lengths go together."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        chosen, order = np.split(order, [max(1, batch_tokens // lengths[order[0]])])
        yield chosen


_loaded: dict[tuple[str, InferenceConfig], Answerer] = {}


def predict(folder: Folder, texts: Iterable[str | Sequence[str]], request: Request) -> Iterator[Prediction]:
    chosen = request.model_dump(exclude={*Request.model_fields}, exclude_none=True)
    return Answerer.of(folder, request.build_inference_config()).with_setup(**chosen).predict(texts)


def mark_truncation(prediction: Prediction, truncated_tokens: int) -> Prediction:
    """Add the number of input tokens that the model did not read to the data and, if there are any, to the line."""
    data = prediction.data | {"truncated": truncated_tokens > 0, "truncated_tokens": truncated_tokens}
    marker = f"\t[truncated: {truncated_tokens:,} input token{'s' * (truncated_tokens > 1)} not read]"
    return Prediction(prediction.line + marker if truncated_tokens else prediction.line, data)


def truncation(truncated: np.ndarray, windows: np.ndarray, rows: str) -> tuple[dict[str, int], list[str]]:
    """Counts and notes, from each example's lost tokens and number of windows."""
    cut, windowed = int((truncated > 0).sum()), int((windows > 1).sum())
    counts = {"truncated_rows": cut, "truncated_tokens": int(truncated.sum()), "windowed_rows": windowed}
    note = f"{cut:,} of the {len(windows):,} {rows} rows lost {truncated.sum():,.0f} tokens in all, to fit `length`."
    return counts, [note] * (cut > 0)
