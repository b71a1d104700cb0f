"""GloVe (Pennington, Socher and Manning 2014): vectors whose products fit the logarithms of co-occurrence counts."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from stages.vectors import kernels
from stages.vectors.arrays import fill_uniform
from stages.vectors.cooccurrence import CELL, Cooccurrences
from stages.vectors.options import VectorOptions
from stages.vectors.simd import new_table

BLOCK_CELLS = 1 << 16
POWER = 0.75
FIRST_SQUARES = 0.01
"""AdaGrad's sums start small, so that rare words, whose weights are tiny, take real steps from the first epoch."""


class Glove:
    def __init__(self, options: VectorOptions, cells: Cooccurrences, counts: np.ndarray, seed: int) -> None:
        self.options, self.cells, self.counts, self.seed = options, cells, counts, seed
        self.size = sum(cells.sizes)
        self.worst_loss = math.inf  # AdaGrad bounds its steps
        words, width = len(counts), options.width
        self.table, self.free = new_table(4 * words, width + 2), new_table(2, width + 2)
        self.rows = self.table[0].reshape(words, 4, -1)
        fill_uniform(self.rows[:, :2, :width], 0.5 / width, seed)
        self.rows[:, 2:] = FIRST_SQUARES
        for role in range(2):  # a word ends in (bias, 1), and a context in (1, bias)
            self.rows[:, role, width + 1 - role] = 1
            self.free[0][role, [*range(width), width + role]] = 1
        self.state = [self.table[0]]
        self._train(np.zeros(0, CELL))  # compiles, before any epoch is timed

    def steps(self, epoch: int) -> Iterator[tuple[int, Callable[[], tuple[float, int]]]]:
        chance = np.random.default_rng([self.seed, epoch])
        for part in chance.permutation(len(self.cells.sizes)).tolist():
            cells = self.cells.read(part)
            for start in chance.permutation(range(0, len(cells), BLOCK_CELLS)):
                block = cells[start : start + BLOCK_CELLS]
                yield len(block), partial(self._train, block)

    def _train(self, cells: np.ndarray) -> tuple[float, int]:
        counts = cells["count"].copy()
        weights = np.minimum(counts / self.options.setting("x_max"), 1) ** POWER
        rate = self.options.setting("learning_rate")
        return kernels.glove(cells["pair"].copy(), np.log(counts), weights, self.table, self.free, rate)

    def finished(self) -> tuple[np.ndarray, None]:
        """The biases can absorb any shift of the vectors, so the fit leaves their origin open, though cosines depend
        on it. It is put at the mean word, weighted as the fit weighs counts."""
        sums = self.rows[:, :2, : self.options.width].sum(1)
        if self.options.setting("centre"):
            sums -= np.average(sums, 0, (self.counts**POWER).astype(np.float32))
        return sums, None
