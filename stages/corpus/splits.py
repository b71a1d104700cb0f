"""The key of a text, and the split that a key belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Annotated, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from pipeline.options import Options
from stages.corpus.buffers import lengths_of, to_arrow
from stages.corpus.cleaning import clean, flatten, normalize_text

TRAIN, VALIDATION, TEST = range(3)  # positions in `SPLITS`
FEWEST = 2
"""A random next sentence has to come from another document of the same split."""

Share = Annotated[float, Field(ge=0, lt=1)]


def hash_texts(texts: pa.Array) -> np.ndarray:
    """Return the first 64 bits of each text's SHA-256."""
    digests = [sha256(text).digest() for text in texts.cast(pa.binary()).to_pylist()]
    return np.frombuffer(b"".join(digests), ">u8")[::4].astype(np.uint64)


def keys_of(cleaned: pa.Array, stripped: bool) -> np.ndarray:
    """Keys ignore markup and whitespace even where they are kept, so that a text's split depends on no option."""
    if not stripped:
        bare = clean(cleaned, strip_markup=True)
        only_markup = lengths_of(bare) == 0
        cleaned = pc.if_else(to_arrow(only_markup), normalize_text(cleaned), bare) if only_markup.any() else bare
    return hash_texts(flatten(cleaned))


class Shares(Options):
    """The fractions to hold out."""

    validation: Share = 0
    test: Share = 0

    @model_validator(mode="after")
    def _leave_some_for_training(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test leave nothing to train on; they must add up to less than 1")
        return self


@dataclass(frozen=True)
class Splitter:
    """Test takes the lowest keys and validation the next, so a change to `validation` leaves the test split alone."""

    shares: Shares
    moved: Mapping[int, int] = field(default_factory=dict)
    """The split of each key that `topped_up` moved."""

    def assign(self, keys: np.ndarray) -> np.ndarray:
        position = keys / 2.0**64
        splits = np.full(len(keys), TRAIN, np.int8)
        splits[position < self.shares.test + self.shares.validation] = VALIDATION
        splits[position < self.shares.test] = TEST
        for key, split in self.moved.items():
            splits[keys == key] = split
        return splits

    def lowest(self, keys: np.ndarray) -> np.ndarray:
        """The few keys of each split that decide `topped_up`."""
        keys = np.sort(keys)
        keys = np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))
        splits = self.assign(keys)
        return np.concatenate([keys[splits == split][: 3 * FEWEST] for split in (TRAIN, VALIDATION, TEST)])

    def topped_up(self, keys: np.ndarray) -> Splitter:
        """Move keys until each split that was asked for has `FEWEST`, or as near as there are keys for."""
        keys = self.lowest(keys)
        splits = self.assign(keys)
        members = {split: keys[splits == split].tolist() for split in (TRAIN, VALIDATION, TEST)}
        held_out = [split for split, share in ((VALIDATION, self.shares.validation), (TEST, self.shares.test)) if share]
        # Training is served first, unless that would leave nothing at all to hold out.
        turns = [TRAIN] * (FEWEST if len(keys) > FEWEST else 1) + held_out * FEWEST
        due = turns[: len(keys)]
        spare = [key for split, own in members.items() for key in own[: max(0, len(own) - due.count(split))]]
        needs = [split for split, own in members.items() for _ in range(due.count(split) - len(own))]
        return replace(self, moved=dict(zip(spare, needs, strict=False)))

    def notes(self, sizes: Mapping[str, int], unit: str) -> list[str]:
        notes = []
        if self.moved:
            notes.append(f"So that no split is too small, {len(self.moved)} of the {unit} went against their hash.")
        for split, share in self.shares:
            if share and not sizes[split]:
                notes.append(f"There are too few distinct {unit} for a {split} split.")
        return notes
