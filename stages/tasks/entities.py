"""The entities that a run of tags spells, in any of the usual schemes, read as CoNLL's scorer reads them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.buffers import offsets_of
from stages.tokenization.spans import as_lists

_TAG = re.compile(r"([BIMELSU])(?:[-_](.+))?", re.IGNORECASE)
_SUFFIX_TAG = re.compile(r"(.+)[-_]([BIMELSU])", re.IGNORECASE)
_OPENING, _CLOSING = tuple("BSU"), tuple("ELSU")


def _has_suffix_scheme(tags: list[str]) -> bool:
    """Return whether every tag but O has its position marker last, as in PER-B."""
    entity_tags = [tag for tag in tags if tag != "O"]
    return all(map(_SUFFIX_TAG.fullmatch, entity_tags)) and not all(map(_TAG.fullmatch, entity_tags))


def _convert_to_prefix_scheme(tags: list[str]) -> list[str]:
    """Rewrite PER-B as B-PER. Tags of any other scheme are returned unchanged."""
    return [_SUFFIX_TAG.sub(r"\2-\1", tag) for tag in tags] if _has_suffix_scheme(tags) else tags


def spell_entities(tags: Iterable[str]) -> bool:
    """False for plain tags, such as parts of speech."""
    tags = _convert_to_prefix_scheme(list(tags))
    is_typed = any(re.match("[BI][-_].", tag, re.IGNORECASE) for tag in tags)
    return is_typed or ("B" in tags and all(tag == "O" or _TAG.fullmatch(tag) for tag in tags))


class Entities(NamedTuple):
    """In order. Positions count the words of all the rows."""

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    types: np.ndarray

    @classmethod
    def of(cls, tags: pa.ListArray) -> Entities:
        encoded = tags.flatten().dictionary_encode()
        parsed = [_TAG.fullmatch(tag) for tag in _convert_to_prefix_scheme(encoded.dictionary.to_pylist())]
        prefixes = np.array([found[1].upper() if found else "O" for found in parsed], "U1")
        names, kinds = np.unique([found[2] or "" if found else "" for found in parsed], return_inverse=True)
        ids, offsets = encoded.indices.to_numpy(), offsets_of(pc.list_value_length(tags).to_numpy())
        inside, opens, closes = (
            (prefixes != "O")[ids],
            np.isin(prefixes, _OPENING)[ids],
            np.isin(prefixes, _CLOSING)[ids],
        )

        continues = np.zeros(len(ids) + 1, bool)
        continues[1:-1] = inside[1:] & inside[:-1] & ~opens[1:] & ~closes[:-1] & (np.diff(kinds[ids]) == 0)
        continues[offsets] = False
        starts, stops = np.flatnonzero(inside & ~continues[:-1]), np.flatnonzero(inside & ~continues[1:]) + 1
        return cls(np.searchsorted(offsets, starts, "right") - 1, starts, stops, names[kinds[ids[starts]]])

    def among(self, others: Entities) -> np.ndarray:
        """Whether each has a twin in `others`."""
        _, own, theirs = np.intersect1d(self.starts, others.starts, assume_unique=True, return_indices=True)
        found = np.zeros(len(self.starts), bool)
        found[own] = (self.stops[own] == others.stops[theirs]) & (self.types[own] == others.types[theirs])
        return found


def with_beginnings(tags: pa.ListArray) -> pa.ListArray:
    """IOB1 as BIO. There B marks only an entity that touches another, which is too rare to learn."""
    words = tags.flatten()
    is_start = np.zeros(len(words), bool)
    is_start[Entities.of(tags).starts] = True
    upper, lower = ("I$", "i$") if _has_suffix_scheme(words.unique().to_pylist()) else ("^I", "^i")
    begun = pc.replace_substring_regex(pc.replace_substring_regex(words, upper, "B"), lower, "b")
    return as_lists(pc.if_else(is_start, begun, words), pc.list_value_length(tags).to_numpy())
