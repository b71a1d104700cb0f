"""A number for a text or a pair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from pipeline.stage import Prediction
from stages.tasks.task import Setup, Task, both_texts, extended, share

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from stages.model_io.artifact import ModelArtifact

POINTS_DRAWN = 5000


@dataclass(frozen=True)
class Regression(Task):
    """It trains on standardised labels, so that prices do as well as ratings, and the saved head undoes that."""

    centre: float = 0.0
    scale: float = 1.0

    head = "SequenceClassificationModel"
    watched = "loss"
    headline = ("spearman", "pearson", "rmse")

    @classmethod
    def learning(cls, model: ModelArtifact, examples: pa.Table, labels: list[str], length: int, setup: Setup) -> Self:
        values = examples["label"].to_numpy()
        centre = float(values.mean()) * model.family.language_model_class.backbone_class.has_classifier_bias
        return cls(model, ["score"], length, setup, centre, float(np.sqrt(((values - centre) ** 2).mean())) or 1.0)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"problem_type": "regression"}

    def finished(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        shifts = {"classifier.weight": 0, "classifier.bias": self.centre}
        return {name: each * self.scale + shifts[name] if name in shifts else each for name, each in weights.items()}

    def labelled(self, examples: pa.Table, rows: pa.Table) -> pa.Table:
        return extended(rows, label=((examples["label"].to_numpy() - self.centre) / self.scale).astype(np.float32))

    def decode(self, examples: pa.Table, rows: pa.Table, logits: np.ndarray) -> dict[str, Any]:
        return {"predicted": logits[:, 0].astype(np.float64)}

    def answer(self, texts: Sequence[str], row: dict[str, Any]) -> Prediction:
        data = {**dict(zip(self.texts, texts, strict=True)), "score": row["predicted"]}
        return Prediction("\t".join([f"{row['predicted']:.6g}", *texts]), data)

    def judge(self, decoded: pa.Table) -> pa.Table:
        return extended(decoded, error=np.abs(decoded["predicted"].to_numpy() - decoded["label"].to_numpy()))

    def terms(self, judged: pa.Table) -> np.ndarray:
        from scipy.stats import rankdata

        gold, predicted = judged["label"].to_numpy(), judged["predicted"].to_numpy()
        moments = [*_moments(gold, predicted), *_moments(rankdata(gold), rankdata(predicted))]
        return np.column_stack([np.ones(len(gold)), (gold - predicted) ** 2, *moments])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        means = sums / sums[0]
        return {"pearson": _correlation(means[2:7]), "spearman": _correlation(means[7:]), "rmse": np.sqrt(means[1])}

    def draw(self, figure: Figure, judged: pa.Table) -> None:
        points = judged.take(np.arange(0, len(judged), -(-len(judged) // POINTS_DRAWN)))
        axes = figure.subplots()
        axes.scatter(points["label"], points["predicted"], s=8, alpha=0.4, linewidths=0)
        axes.axline((points["label"][0].as_py(),) * 2, slope=1, color="grey", linewidth=1)
        axes.set(xlabel="true", ylabel="predicted", title="Predictions")

    @staticmethod
    def shown(row: dict[str, Any]) -> tuple[str, str, str]:
        return f"{row['label']:.6g}", f"{row['predicted']:.4g}", both_texts(row)


def _moments(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Standardised, so that two models' predictions can be swapped row by row."""
    first, second = (share(values - values.mean(), values.std()) for values in (first, second))
    return [first, second, first**2, second**2, first * second]


def _correlation(moments: np.ndarray) -> np.ndarray:
    first, second, first_squared, second_squared, product = moments
    variances = (first_squared - first**2) * (second_squared - second**2)
    return share(product - first * second, np.sqrt(variances * (variances > 1e-12))).clip(-1, 1)
