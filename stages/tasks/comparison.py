"""How sure a score is, and whether one model beats another.

Two things are left to chance: which examples happened to be in the test set, and the seed of each training run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, stats

DRAWS = 4000
GROUPS = 2048
"""A larger test set is resampled in this many random groups, which gives the same spread at a flat cost."""
RANGES = {
    "bleu": (0, 100),
    "matthews": (-1, 1),
    "pearson": (-1, 1),
    "spearman": (-1, 1),
    "loss": (0, np.inf),
    "rmse": (0, np.inf),
}

Interval = tuple[float, float]


@dataclass(frozen=True)
class Scores:
    terms: Sequence[Any]
    """For each seed, [examples, terms]."""
    keys: np.ndarray
    """Examples with one key, such as the questions on one passage, stand or fall together."""
    metrics: Callable[[np.ndarray], dict[str, np.ndarray]]
    shares: Sequence[str] = ()
    """The metrics that are the share of examples that are right."""

    @cached_property
    def _texts(self) -> int:
        """How many things chance drew."""
        return len(np.unique(self.keys))

    @cached_property
    def _grouped(self) -> np.ndarray:
        """[seeds, terms, groups]"""
        groups = np.unique(self.keys, return_inverse=True)[1] % GROUPS
        membership = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
        return np.stack([(membership @ sparse.csr_array(terms)).toarray().T for terms in self.terms])

    @cached_property
    def by_seed(self) -> dict[str, np.ndarray]:
        return self.metrics(self._grouped.sum(2).T)

    @property
    def means(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.by_seed.items()}

    def intervals(self) -> dict[str, Interval]:
        """95%: a bootstrap over the examples, plus Student's t over the seeds. One text shows no spread: none."""
        chance, terms = np.random.default_rng(0), self._grouped.mean(0)
        if (groups := terms.shape[1]) == 1:
            return {}
        # A bootstrap of few things is too narrow by this much (Hesterberg 2015).
        widening = (groups / (groups - 1)) ** 0.5 * stats.t.ppf(0.975, groups - 1) / stats.norm.ppf(0.975)
        taken = np.stack([np.bincount(chance.integers(groups, size=groups), minlength=groups) for _ in range(DRAWS)])
        drawn, centre, intervals = self.metrics(terms @ taken.T), self.metrics(terms.sum(1)), {}
        for name, mean in self.means.items():
            errors = widening * (drawn[name] - centre[name]) + _luck(chance, self.by_seed[name])
            low, high = mean + np.quantile(errors, [0.025, 0.975])
            least, most = RANGES.get(name, (0, 1))
            # A bootstrap is too sure of itself when mistakes are few, and sees no spread at all when there are none.
            if name in self.shares or (name not in RANGES and mean in (0, 1)):
                trials = self._texts if mean in (0, 1) else len(self.keys)
                wilson = stats.binomtest(round(mean * trials), trials).proportion_ci(method="wilson")
                low, high = min(low, wilson.low), max(high, wilson.high)
            intervals[name] = float(max(least, low)), float(min(most, high))
        return intervals

    def against(self, baseline: Scores, metric: str) -> Difference:
        """A paired randomisation test: if the models are alike, swapping some of their answers changes nothing."""
        chance, own, other = np.random.default_rng(0), self._grouped.mean(0), baseline._grouped.mean(0)
        swapped = (other - own) @ chance.integers(2, size=(own.shape[1], DRAWS))
        null = (
            self.metrics(own.sum(1)[:, None] + swapped)[metric] - self.metrics(other.sum(1)[:, None] - swapped)[metric]
        )
        null = np.abs(null + _luck(chance, self.by_seed[metric], baseline.by_seed[metric]))
        gain, margin = self.means[metric] - baseline.means[metric], float(np.quantile(null, 0.95))
        p_value = (1 + (null >= abs(gain) - 1e-9).sum()) / (1 + DRAWS)
        if p_value >= 0.05:  # models that agree on all of n texts may still differ on 3 in n others
            margin = max(margin, min(1, 3 / self._texts))
        return Difference(gain, (gain - margin, gain + margin), p_value)


def _luck(chance: np.random.Generator, *samples: np.ndarray) -> np.ndarray | float:
    """Draws of the error in a mean over seeds, or in a difference of two (Welch 1947)."""
    known = [(sample.var(ddof=1) / len(sample), len(sample) - 1) for sample in samples if np.ptp(sample)]
    if not known:
        return 0.0
    variance = sum(part for part, _ in known)
    return variance**0.5 * chance.standard_t(variance**2 / sum(part**2 / free for part, free in known), DRAWS)


class Difference(NamedTuple):
    gain: float
    interval: Interval
    p_value: float

    def in_words(self, model: str, baseline: str, metric: str, own: Scores, other: Scores) -> str:
        verdict = f"`{model}` is {'better' if self.gain > 0 else 'worse'} than `{baseline}`"
        if self.p_value >= 0.05:
            verdict = f"`{model}` and `{baseline}` differ by no more than chance could explain"
        points = 1 if metric == "bleu" else 100
        low, high = (points * end for end in self.interval)
        p = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        seeds = len(own.terms), len(other.terms)
        scope = f"That is over {seeds[0]} and {seeds[1]} seeds."
        if min(seeds) == 1:
            scope = "With one seed that leaves out the luck of training; `seeds: 3` on `finetune` takes it in."
        return (
            f"{verdict}: {metric} {own.means[metric]:.3f} against {other.means[metric]:.3f}, "
            f"{points * self.gain:+.1f} points (95% interval {low:+.1f} to {high:+.1f}, {p}). {scope}"
        )
