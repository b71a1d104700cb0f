"""What a pretrained model predicts in place of [MASK]."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, islice, pairwise

import numpy as np
import torch

from pipeline.errors import UserError
from pipeline.stage import Prediction
from stages.corpus.buffers import encoded, offsets_of
from stages.corpus.cleaning import clean
from stages.model_io.artifact import ModelArtifact
from stages.models.backend_config import prepare_for_inference
from stages.models.base import MaskedLanguageModel
from stages.models.config import InferenceConfig
from stages.models.packing import build_padding_index, pack_sequences
from stages.tasks.running import TEXTS_AT_ONCE, by_length, mark_truncation
from stages.tokenization.arrays import sizes_of
from stages.tokenization.encoding import encode
from stages.tokenization.vocabulary import Vocabulary

BLANK = "[MASK]"


def fill_masks(
    model: ModelArtifact, texts: Iterable[str], top: int, inference: InferenceConfig
) -> Iterator[Prediction]:
    vocabulary = model.vocabulary
    network = model.load_language_model()
    device = prepare_for_inference(network, inference).device
    assert isinstance(network, MaskedLanguageModel)
    for some in batched(texts, TEXTS_AT_ONCE, strict=False):
        rows, found = _rows(model, some), dict[int, list[list[dict]]]()
        lengths = sizes_of(rows)
        for chosen in by_length(lengths):
            grid = build_padding_index(lengths[chosen])
            ids = np.concatenate([rows[at] for at in chosen])[grid.gather_index]
            is_blank = (ids == vocabulary.mask) & grid.valid_mask
            with torch.no_grad(), device.autocast():
                logits = network.predict_masked_tokens(device.transfer(pack_sequences(ids, lengths[chosen], is_blank)))
            # A checkpoint may have spare embeddings, which stand for no token.
            chances, best = logits.softmax(1)[:, : vocabulary.size].topk(min(top, vocabulary.size))
            blanks = map(partial(_guesses, vocabulary), chances.tolist(), best.tolist(), strict=True)
            found.update((at, list(islice(blanks, count))) for at, count in zip(chosen, is_blank.sum(1), strict=True))
        for number, text in enumerate(some):
            masks = found[number]
            lines = [", ".join(f"{guess['token']} {guess['probability']:.3f}" for guess in each) for each in masks]
            prediction = Prediction("\n  ".join([text, *lines]), {"text": text, "masks": masks})
            yield mark_truncation(prediction, 0)  # `_rows` refuses a text that is too long


def _rows(model: ModelArtifact, texts: Sequence[str]) -> list[np.ndarray]:
    vocabulary, rows = model.vocabulary, []
    parts = [text.split(BLANK) for text in clean(encoded(texts), strip_markup=False).to_pylist()]
    # The space before a blank belongs to the missing word.
    tokens = encode(vocabulary, encoded([stretch.rstrip() for stretches in parts for stretch in stretches]))
    for text, (first, last) in zip(texts, pairwise(offsets_of(sizes_of(parts))), strict=True):
        start, *blanks, end = tokens.offsets[first : last + 1]
        if not blanks:
            raise UserError(f"there is no {BLANK} to fill in {text[:60]!r}; write one where a word should go")
        body = np.insert(tokens.ids[start:end].astype(np.int64), np.array(blanks) - start, vocabulary.mask)
        # In XLNet's pretraining no ordinary token of a row's first part sees a SEP or CLS, so it gets none.
        rows.append(np.r_[vocabulary.cls, body, vocabulary.sep] if model.family.template == "bert" else body)
        if len(rows[-1]) > model.length:
            raise UserError(
                f"{text[:60]!r} is {len(rows[-1])} tokens long, and the model was trained on {model.length}"
            )
    return rows


def _guesses(vocabulary: Vocabulary, chances: list[float], tokens: list[int]) -> list[dict]:
    pairs = zip(chances, tokens, strict=True)
    return [{"token": vocabulary.decode([token]).strip(), "probability": chance} for chance, token in pairs]
