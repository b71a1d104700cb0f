"""Skip-gram and CBOW with negative sampling (Mikolov, Sutskever, Chen, Corrado and Dean 2013), and fastText."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from stages.corpus.buffers import offsets_of
from stages.vectors import kernels
from stages.vectors.arrays import fill_uniform, segment_sums
from stages.vectors.ngrams import WORDS_AT_ONCE, Hashing, NGrams
from stages.vectors.options import VectorOptions
from stages.vectors.simd import new_table
from stages.vectors.stored import FIRST_WORD
from stages.vectors.tokens import TokenShards

BLOCK_TOKENS = 1 << 16
NOISE_POWER = 0.75
LEAST_RATE = 1e-4
"""As a share of the first."""


class Word2Vec:
    def __init__(self, options: VectorOptions, tokens: TokenShards, words: Sequence[str], seed: int) -> None:
        self.options, self.tokens, self.seed = options, tokens, seed
        self.size = sum(tokens.sizes)
        self.worst_loss = 1.5 * math.log(2) * (1 + options.setting("negatives"))  # guessing costs ln 2 a target
        self.keeping = chances_to_keep(tokens.counts, options.setting("subsample"))
        self.noise = alias_table(tokens.counts**NOISE_POWER)

        self.hashing = None
        self.buckets, self.bags, sizes = np.zeros(0, np.int64), np.zeros(0, np.uint32), np.zeros(len(words), np.int64)
        if options.method == "fasttext":
            shortest, longest = options.setting("ngrams")
            self.hashing = Hashing(shortest, longest, options.setting("buckets"))
            seen = FIRST_WORD + np.flatnonzero(tokens.counts[FIRST_WORD:])
            runs = np.split(seen, range(WORDS_AT_ONCE, len(seen), WORDS_AT_ONCE))
            buckets, offsets = zip(*(self.hashing.bags([words[i] for i in run.tolist()]) for run in runs), strict=True)
            self.buckets, rows = np.unique(np.concatenate(buckets), return_inverse=True)
            self.bags, sizes[seen] = (len(words) + rows).astype(np.uint32), np.concatenate(list(map(np.diff, offsets)))
        self.bag_offsets = offsets_of(sizes)

        self.inputs = new_table(len(words) + len(self.buckets), options.width)
        self.outputs = new_table(len(words), options.width)
        fill_uniform(self.inputs[0][:, : options.width], 1 / options.width, seed)
        self.state = [self.inputs[0], self.outputs[0]]
        self._train(np.zeros(0, np.uint32), 0, np.random.default_rng(seed))  # compiles, before any epoch is timed

    def steps(self, epoch: int) -> Iterator[tuple[int, Callable[[], tuple[float, int]]]]:
        chance, done = np.random.default_rng([self.seed, epoch]), epoch * self.size
        for shard in chance.permutation(len(self.tokens.sizes)).tolist():
            ids = self.tokens.read(shard)
            # The few pairs that lie across a cut are lost, so the cuts move from epoch to epoch.
            blocks = np.split(ids, range(BLOCK_TOKENS + chance.integers(1024), len(ids), BLOCK_TOKENS))
            for block in chance.permutation(len(blocks)):
                yield len(blocks[block]), partial(self._train, blocks[block], done, *chance.spawn(1))
                done += len(blocks[block])

    def _train(self, ids: np.ndarray, done: int, chance: np.random.Generator) -> tuple[float, int]:
        window, negatives, end = self.options.setting("window"), self.options.setting("negatives"), self.tokens.end
        left = 1 - np.array([done, done + len(ids)]) / (self.size * self.options.setting("epochs"))
        rates = self.options.setting("learning_rate") * np.maximum(left, LEAST_RATE)

        kept = ids.compress(chance.random(len(ids), np.float32) < self.keeping.take(ids))
        ids = np.pad(kept.astype(np.uint32), 2 * window + kernels.AHEAD, constant_values=end)
        reaches = chance.integers(1, window + 1, len(ids), np.int16)
        noise = np.empty((len(ids), negatives), np.uint32)
        kernels.pick(chance.integers(1 << 64, dtype=np.uint64), *self.noise, noise.ravel())

        ring = 1 << (2 * window + 1).bit_length()
        held = new_table(3 * ring, self.options.width)
        places, gains = np.empty((2, ring + negatives), np.uint32), np.empty((ring, 1 + negatives), np.float32)
        model = self.bag_offsets, self.bags, self.inputs, self.outputs
        cbow = self.options.method == "cbow"
        return kernels.word2vec(ids, end, reaches, noise, *model, held, places, gains, window, cbow, *rates)

    def finished(self) -> tuple[np.ndarray, NGrams | None]:
        inputs, words = self.inputs[0][:, : self.options.width], len(self.bag_offsets) - 1
        if not self.hashing:
            return inputs, None
        sums = inputs[:words] + segment_sums(inputs, self.bags, self.bag_offsets)
        sums /= 1 + np.diff(self.bag_offsets)[:, None]
        return sums, NGrams(self.hashing, self.buckets, inputs[words:])


def chances_to_keep(counts: np.ndarray, subsample: float) -> np.ndarray:
    """The formula of word2vec's code, which keeps more than its paper's. What has no count is always kept."""
    if not subsample:
        return np.ones(len(counts), np.float32)
    rarity = subsample * counts.sum() / np.maximum(counts, 1)
    return np.where(counts > 0, np.sqrt(rarity) + rarity, 1).astype(np.float32)


def alias_table(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `kernels.pick`, by Vose's method: each slot that is short of an even share is topped up by one other."""
    shares = (weights * (len(weights) / weights.sum())).tolist()
    aliases = list(range(len(shares)))
    short, over = [i for i in aliases if shares[i] < 1], [i for i in aliases if shares[i] >= 1]
    while short and over:
        slot, giver = short.pop(), over[-1]
        aliases[slot] = giver
        shares[giver] -= 1 - shares[slot]
        if shares[giver] < 1:
            short.append(over.pop())
    return (np.clip(shares, 0, 1) * 0xFFFFFFFF).astype(np.uint32), np.array(aliases, np.uint32)
