"""Text that a causal model adds to a prompt."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from pipeline.stage import Prediction
from stages.corpus.buffers import encoded
from stages.corpus.cleaning import clean
from stages.model_io.artifact import ModelArtifact
from stages.models.backend_config import prepare_for_inference
from stages.models.base import CausalLanguageModel
from stages.models.devices import Device
from stages.models.packing import pack_sequences
from stages.tasks.requests import GenerateRequest
from stages.tasks.running import TEXTS_AT_ONCE, by_length, mark_truncation
from stages.tokenization.arrays import sizes_of
from stages.tokenization.encoding import encode
from stages.tokenization.kinds import HAN
from stages.tokenization.vocabulary import Vocabulary


def generate(model: ModelArtifact, prompts: Iterable[str], request: GenerateRequest) -> Iterator[Prediction]:
    """A backward model writes what comes before the prompt."""
    vocabulary = model.vocabulary
    network = model.load_language_model()
    device = prepare_for_inference(network, request.build_inference_config()).device
    assert isinstance(network, CausalLanguageModel)
    writer = _Writer(network, vocabulary, device, request, model.length + model.config.memory_length)
    way = -1 if model.is_backward else 1
    for some in batched(prompts, TEXTS_AT_ONCE, strict=False):
        texts = clean(encoded(some), strip_markup=False).to_pylist()
        if model.is_backward:  # or byte-level pieces would read the first word as the end of a longer one
            texts = [f" {text}" if text[:1].isalnum() and not re.match(f"[{HAN}]", text) else text for text in texts]
        tokens = encode(vocabulary, encoded(texts))
        known = [ids.tolist()[::way] for ids in np.split(tokens.ids, tokens.offsets[1:-1])]
        for prompt, start, rest in zip(some, known, writer.continuations(known), strict=True):
            whole, added = vocabulary.decode([*start, *rest][::way]), vocabulary.decode(rest[::way])
            prediction = Prediction(whole, {"prompt": prompt, "generated": added, "text": whole})
            yield mark_truncation(prediction, writer.count_truncated_tokens(start))


@dataclass(frozen=True)
class _Writer:
    network: CausalLanguageModel
    vocabulary: Vocabulary
    device: Device
    request: GenerateRequest
    context: int
    """The most tokens that the model was trained to see."""

    def count_truncated_tokens(self, prompt: list[int]) -> int:
        """Return how many leading tokens of `prompt` are dropped. The opening EOD token takes one position."""
        return 0 if len(prompt) < self.context else len(prompt) - self._kept

    def continuations(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        rows = [
            prompt[start:] if (start := self.count_truncated_tokens(prompt)) else [self.vocabulary.eod, *prompt]
            for prompt in prompts
        ]
        lengths, most = sizes_of(rows), self.request.max_tokens
        for band in np.unique(lengths // most):
            alike = np.flatnonzero(lengths // most == band)
            for chosen in by_length(np.minimum(lengths[alike] + most, self.context)):
                self._extend([rows[number] for number in alike[chosen]])
        return [row[length:] for row, length in zip(rows, lengths, strict=True)]

    @property
    def _kept(self) -> int:
        """Of a text beyond the context, the latest tokens to start again from, with room for more."""
        return self.context * 3 // 4

    def _extend(self, rows: list[list[int]]) -> None:
        """All are at the same position, so some still read their prompt while others write, and none needs padding."""
        vocabulary, request = self.vocabulary, self.request
        banned = torch.from_numpy(np.setdiff1d(vocabulary.special_ids, [vocabulary.eod]))
        generators = [torch.Generator().manual_seed(request.seed) for _ in rows]
        ends = [len(row) + request.max_tokens for row in rows]
        position = min(map(len, rows))
        past, seen, fresh = None, 0, position
        while position < max(ends):
            if seen + fresh > self.context:
                past, seen, fresh = None, 0, self._kept
            ids = np.full((len(rows), fresh), vocabulary.eod)
            for number, row in enumerate(rows):
                if len(row) >= position:  # else it has ended
                    ids[number] = row[position - fresh : position]
            logits, past = self._next_logits(ids, past)
            # A checkpoint may have spare embeddings, which stand for no token.
            logits = logits[:, : vocabulary.size].index_fill_(1, banned, -torch.inf)
            for number, row in enumerate(rows):
                if len(row) == position < ends[number]:
                    token = choose(logits[number], request.temperature, request.top_p, generators[number])
                    if token == vocabulary.eod:
                        ends[number] = position
                    else:
                        row.append(token)
            position, seen, fresh = position + 1, seen + fresh, 1

    @torch.no_grad()
    def _next_logits(self, ids: np.ndarray, past: object) -> tuple[Tensor, object]:
        is_last = np.broadcast_to(np.arange(ids.shape[1]) == ids.shape[1] - 1, ids.shape)
        rows = pack_sequences(ids, np.full(len(ids), ids.shape[1]), is_last)
        with self.device.autocast():
            logits, past = self.network.predict_next_tokens(self.device.transfer(rows), past)
        return logits.cpu(), past


def choose(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    """The likeliest token at temperature 0; else a draw from the fewest tokens that hold `top_p` of the chance."""
    if not temperature:
        return int(logits.argmax())
    chances, tokens = ((logits - logits.max()).double() / temperature).softmax(0).sort(descending=True)
    chances[chances.cumsum(0) - chances >= top_p] = 0
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])
