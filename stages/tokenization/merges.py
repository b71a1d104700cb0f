"""Learns byte-pair merges (Sennrich et al., 2016) in NumPy, many to a round, with every tie broken the same way."""

from collections.abc import Callable, Iterator

import numpy as np

from stages.tokenization.arrays import chopped, number

_ROUND_SHARE = 0.8
"""A round takes the pairs at least this frequent beside the commonest. At 1 it is the textbook's one at a time."""
_LONGEST_WORD = 192
"""Longer words are learned from in parts, because the work on a run of one symbol grows with its square."""
_PARTS = 8
"""In which the first pairs are counted. All at once, they would be the peak of the stage's memory."""
_NO_PAIR = 0
_NO_SYMBOL = -1


def learn_merges(
    symbols: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    alphabet_size: int,
    allowed: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> Iterator[tuple[int, int]]:
    """Pairs of symbols to merge, commonest first, for as long as a pair occurs twice.

    Word i is `symbols[offsets[i] : offsets[i + 1]]` and occurs `counts[i]` times. Merge k makes symbol
    `alphabet_size + k`. `allowed` says which pairs of left and right symbols may be merged at all.
    """
    words = _Words(symbols, *chopped(offsets, counts, _LONGEST_WORD), alphabet_size, allowed)
    while (commonest := words.pair_counts.max()) >= 2:
        pairs, sites = words.choose(max(2, commonest * _ROUND_SHARE))
        yield from zip(*(side.tolist() for side in words.sides(pairs)), strict=True)
        words.merge(pairs, sites)


class _Words:
    """Words as linked lists of symbols, each site knowing the pair that starts there, and each pair its count."""

    def __init__(
        self,
        symbols: np.ndarray,
        offsets: np.ndarray,
        counts: np.ndarray,
        alphabet_size: int,
        allowed: Callable[[np.ndarray, np.ndarray], np.ndarray] | None,
    ) -> None:
        self.allowed = allowed
        self.symbol_count = alphabet_size
        # An empty site stands between words and at both ends, so that no step needs a test for the edge.
        self.symbols = np.insert(symbols.astype(np.int32), offsets, _NO_SYMBOL)
        self.weights = np.append(0, np.repeat(counts.astype(np.float64), np.diff(offsets) + 1))
        self.following = np.arange(1, len(self.symbols) + 1, dtype=np.int32)
        self.preceding = self.following - 2
        self.pairs = np.full(len(self.symbols), _NO_PAIR, np.intp)
        self.pair_keys = np.zeros(1, np.int64)
        self.pair_counts = np.zeros(1)
        parts = self.symbols[:-1] % _PARTS  # by the left symbol, so that no pair is in two
        for part in range(_PARTS):
            self._count_new_pairs(np.flatnonzero(parts == part))

    def sides(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(self.pair_keys[pairs], 1 << 32)

    def choose(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """The pairs that stay as frequent as `threshold` once commoner ones are merged, in order, and their sites."""
        frequent = self.pair_counts >= threshold
        sites = np.flatnonzero(frequent.take(self.pairs))
        candidates = np.flatnonzero(frequent)
        candidates = candidates[np.lexsort((self.pair_keys[candidates], -self.pair_counts[candidates]))]
        rank_of = np.full(len(frequent), len(candidates), np.int32)
        rank_of[candidates] = np.arange(len(candidates))

        ranks = rank_of[self.pairs[sites]]
        rivals = np.minimum(rank_of[self.pairs[self.preceding[sites]]], rank_of[self.pairs[self.following[sites]]])
        safe_counts = np.bincount(ranks, self.weights[sites] * (ranks <= rivals), len(candidates))
        chosen = safe_counts >= threshold
        sites, ranks = sites[chosen[ranks]], ranks[chosen[ranks]]
        return candidates[chosen], sites[self._winners(sites, ranks)]

    def _winners(self, sites: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Of overlapping sites, those that merging in order of rank, and then from the left, would take."""
        won = np.zeros(len(sites), bool)
        undecided = np.arange(len(sites))
        while len(undecided):
            here, rank = sites[undecided], ranks[undecided]
            overlap = self.following[here[:-1]] == here[1:]
            wins = np.ones(len(here), bool)
            wins[:-1] &= ~overlap | (rank[:-1] <= rank[1:])
            wins[1:] &= ~overlap | (rank[1:] < rank[:-1])
            won[undecided[wins]] = True
            decided = wins.copy()
            decided[:-1] |= overlap & wins[1:]
            decided[1:] |= overlap & wins[:-1]
            undecided = undecided[~decided]
        return won

    def merge(self, pairs: np.ndarray, sites: np.ndarray) -> None:
        made = np.zeros(len(self.pair_counts), np.int32)
        made[pairs] = self.symbol_count + np.arange(len(pairs))
        self.symbol_count += len(pairs)
        self.symbols[sites] = made[self.pairs[sites]]

        absorbed = self.following[sites]
        self.following[sites] = self.following[absorbed]
        self.preceding[self.following[sites]] = sites
        before = self.preceding[sites]
        changed = np.concatenate([sites, before[before != np.append(-1, sites[:-1])]])
        for group in (absorbed, changed):
            np.subtract.at(self.pair_counts, self.pairs[group], self.weights[group])
            self.pairs[group] = _NO_PAIR
        self._count_new_pairs(changed)

    def _count_new_pairs(self, sites: np.ndarray) -> None:
        """Every pair at these sites holds a new symbol, so none has been counted before."""
        left, right = self.symbols[sites], self.symbols[self.following[sites]]
        inside = (left != _NO_SYMBOL) & (right != _NO_SYMBOL)
        sites = sites[inside]
        keys, numbers = number((left[inside].astype(np.int64) << 32) | right[inside])
        counts = np.bincount(numbers, self.weights[sites], len(keys))
        if self.allowed:
            counts = counts * self.allowed(*np.divmod(keys, 1 << 32))
        self.pairs[sites] = len(self.pair_keys) + numbers
        self.pair_keys = np.concatenate([self.pair_keys, keys])
        self.pair_counts = np.concatenate([self.pair_counts, counts])
