"""The pipeline's answer: scores and their intervals, placed on shared axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.manifest import Manifest
from pipeline.report.survey import Entry

BASELINE, DIFFERENCE, P_VALUE = "baseline_", "difference", "p_value"
MAJORITY = "majority_"
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> Axis:
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        margin = (max(finite) - min(finite)) * 0.08 or 1.0
        return cls(min(finite) - margin, max(finite) + margin)

    def at(self, value: float) -> float:
        """In percent."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Score:
    entry: Entry
    manifest: Manifest
    key: str

    @property
    def value(self) -> float:
        return self.manifest.metrics[self.key]

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.manifest.intervals.get(self.key)

    @property
    def split(self) -> str | None:
        """The scored split, which a stage names with a count such as `test_rows` that equals `rows`."""
        counts = self.manifest.counts
        return next((split for split in SPLITS if counts.get(f"{split}_rows", -1) == counts.get("rows")), None)

    @property
    def data_stage(self) -> str | None:
        """The input that holds the scored rows."""
        return self.manifest.config.get("dataset") or self.manifest.config.get("shards") if self.split else None

    @property
    def extent(self) -> list[float]:
        return [self.value, *(self.interval or ())]

    @property
    def can_be_drawn(self) -> bool:
        return (self.interval is not None or self.key.startswith(MAJORITY)) and all(map(math.isfinite, self.extent))


@dataclass(frozen=True)
class Chart:
    scores: list[Score]
    difference: Score | None = None
    """Where the two scores are a model's and its baseline's."""

    @property
    def majority(self) -> Score | None:
        """The majority baseline, which is the same for all scores because they share their rows."""
        key = MAJORITY + self.scores[0].key
        return next((replace(score, key=key) for score in self.scores if key in score.manifest.metrics), None)

    @property
    def axis(self) -> Axis:
        return Axis.around([value for score in (*self.scores, self.majority) if score for value in score.extent])

    @property
    def difference_axis(self) -> Axis:
        return Axis.around([0, *(self.difference.extent if self.difference else ())])


def charts(entries: Sequence[Entry]) -> list[Chart]:
    """Comparisons first. Then stages share a chart where they report one metric on the same rows."""
    comparisons: list[Chart] = []
    others: list[Chart] = []
    for entry in entries:
        if not (entry.scores and (manifest := entry.manifest)):
            continue
        compared = [key for key in manifest.metrics if BASELINE + key in manifest.metrics]
        if compared and DIFFERENCE in manifest.metrics:
            own, baseline, difference = (
                Score(entry, manifest, key) for key in (compared[0], BASELINE + compared[0], DIFFERENCE)
            )
            comparisons.append(Chart([own, baseline], difference))
        score = Score(entry, manifest, entry.scores[0])
        if chart := next((chart for chart in others if _are_alike(chart.scores[0], score)), None):
            chart.scores.append(score)
        else:
            others.append(Chart([score]))
    shown = {chart.scores[0].entry.name for chart in comparisons}
    others = [chart for chart in others if len(chart.scores) > 1 or chart.scores[0].entry.name not in shown]
    return comparisons + sorted(others, key=lambda chart: not chart.scores[0].interval)


def _are_alike(one: Score, other: Score) -> bool:
    return one.key == other.key and one.split == other.split and bool(_get_data_digests(one) & _get_data_digests(other))


def _get_data_digests(score: Score) -> set[str]:
    """Return the digest of the scored data or, if the stage does not name it, those of all its inputs."""
    inputs = score.manifest.inputs
    return {inputs[name].digest for name in ([score.data_stage] if score.data_stage in inputs else inputs)}
