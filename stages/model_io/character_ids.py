"""Encodes words as the bytes that a character CNN reads, so that unknown words are handled like known ones."""

from functools import lru_cache

import numpy as np
import pyarrow as pa

from stages.corpus.buffers import unpack
from stages.models.packing import CharacterIds
from stages.tokenization.arrays import ranges, texts_of
from stages.tokenization.vocabulary import Vocabulary

MAX_WORD_BYTES = 20
"""Including the two markers. A longer word keeps its prefix and its suffix, which are the most informative."""
WORD_START = 0xFE  # UTF-8 uses neither marker
WORD_END = 0xFF


def _encode_words(words: pa.Array) -> np.ndarray:
    data, offsets = unpack(words)
    lengths = np.diff(offsets)
    retained_lengths = np.minimum(lengths, MAX_WORD_BYTES - 2)
    word_indices = np.repeat(np.arange(len(lengths)), retained_lengths)
    positions = ranges(np.zeros_like(lengths), retained_lengths)[0]
    skipped_counts = np.where(positions >= MAX_WORD_BYTES // 2, (lengths - retained_lengths)[word_indices], 0)
    encoded = np.zeros((len(lengths), MAX_WORD_BYTES), np.uint8)
    encoded[word_indices, positions + 1] = data[offsets[word_indices] + positions + skipped_counts]
    encoded[:, 0] = WORD_START
    encoded[np.arange(len(lengths)), retained_lengths + 1] = WORD_END
    return encoded


@lru_cache(maxsize=2)
def _encode_vocabulary(vocabulary: Vocabulary) -> np.ndarray:
    token_ids = vocabulary.tokenizer.get_vocab()
    return _encode_words(texts_of(sorted(token_ids, key=token_ids.__getitem__)))


def encode_characters(vocabulary: Vocabulary, token_ids: np.ndarray, unknown_words: pa.Array) -> CharacterIds:
    """Encode `token_ids`. `unknown_words` has the text of each UNK among them, in order."""
    is_unknown = token_ids == vocabulary.unk
    word_indices = np.empty(len(token_ids), np.int64)
    known_ids, word_indices[~is_unknown] = np.unique(token_ids[~is_unknown], return_inverse=True)
    distinct_unknown = unknown_words.dictionary_encode()
    word_indices[is_unknown] = len(known_ids) + distinct_unknown.indices.to_numpy()
    words = np.concatenate([_encode_vocabulary(vocabulary)[known_ids], _encode_words(distinct_unknown.dictionary)])
    return CharacterIds(words.astype(np.int64), word_indices)
