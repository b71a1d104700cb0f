"""Classification of a text or a pair."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError
from pipeline.stage import Prediction
from stages.corpus.sources import listed
from stages.tasks.labels import (
    chances,
    compute_majority_fraction,
    draw_confusion,
    find_only_label,
    ids_of,
    in_models_order,
    unseen_in,
)
from stages.tasks.task import UNSEEN, Setup, Task, both_texts, extended, share

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from stages.model_io.artifact import ModelArtifact


class Classification(Task):
    head = "SequenceClassificationModel"
    shares = ("accuracy",)
    headline = ("accuracy", "f1")

    @classmethod
    def learning(cls, model: ModelArtifact, examples: pa.Table, labels: list[str], length: int, setup: Setup) -> Self:
        present = set(examples["label"].unique().to_pylist())
        if len(present) < 2:
            raise UserError(f"every training row has the label {present.pop()!r}; raise `train_rows`")
        return cls(model, in_models_order(model, [label for label in labels if label in present]), length, setup)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"problem_type": "single_label_classification"}

    def labelled(self, examples: pa.Table, rows: pa.Table) -> pa.Table:
        ids = ids_of(examples["label"], self.labels)
        return extended(rows, label=ids).filter(ids != UNSEEN)

    def decode(self, examples: pa.Table, rows: pa.Table, logits: np.ndarray) -> dict[str, Any]:
        found = chances(logits)
        return {
            "predicted": pa.array(self.labels).take(found.argmax(1)),
            "confidence": found.max(1),
            "probabilities": pa.FixedSizeListArray.from_arrays(found.ravel(), len(self.labels)),
        }

    def answer(self, texts: Sequence[str], row: dict[str, Any]) -> Prediction:
        by_label = dict(zip(self.labels, row["probabilities"], strict=True))
        data = {**dict(zip(self.texts, texts, strict=True)), "label": row["predicted"], "probabilities": by_label}
        return Prediction("\t".join([row["predicted"], f"{row['confidence']:.3f}", *texts]), data)

    def check(self, examples: pa.Table) -> list[str]:
        unseen = unseen_in(examples["label"], self.labels)
        return [f"The model was not trained on {listed(unseen)}; those rows count as mistakes."] if unseen else []

    def judge(self, decoded: pa.Table) -> pa.Table:
        gold = ids_of(decoded["label"], self.labels)
        found = decoded["probabilities"].combine_chunks().flatten().to_numpy().reshape(len(gold), -1)
        loss = pa.array(-np.log(found[np.arange(len(gold)), gold].clip(1e-37)), mask=gold == UNSEEN)
        return extended(decoded, loss=loss, error=decoded["confidence"].to_numpy() * (gold != found.argmax(1)))

    def terms(self, judged: pa.Table) -> Any:
        """A row's loss, whether it has one, and then by label: right, predicted and true. The last label is "other"."""
        from scipy import sparse

        size, rows = len(self.labels) + 1, np.arange(len(judged))
        gold, predicted = (ids_of(judged[name], self.labels) % size for name in ("label", "predicted"))
        marks = [(judged["error"].to_numpy() == 0, gold), (np.ones(len(rows)), predicted), (np.ones(len(rows)), gold)]
        by_label = [sparse.csr_array((values, (rows, ids)), (len(rows), size), float) for values, ids in marks]
        loss = np.column_stack([judged["loss"].fill_null(0), judged["loss"].is_valid()])
        return sparse.hstack([sparse.csr_array(loss), *by_label], "csr")

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        """`f1` is the second label's where there are two, else the mean over those that occur."""
        right, predicted, gold = np.split(sums[2:], 3)
        rows, each_f1 = gold.sum(0), share(2 * right, predicted + gold)[:-1]
        spread = (rows**2 - (predicted**2).sum(0)) * (rows**2 - (gold**2).sum(0))
        return {
            "accuracy": right.sum(0) / rows,
            "f1": each_f1[1] if len(each_f1) == 2 else share(each_f1.sum(0), ((predicted + gold)[:-1] > 0).sum(0)),
            "matthews": share(right.sum(0) * rows - (predicted * gold).sum(0), np.sqrt(spread.clip(0))),
            "loss": share(sums[0], sums[1]),
        }

    def compute_majority_baseline(self, judged: pa.Table) -> dict[str, float]:
        return {"majority_accuracy": compute_majority_fraction(judged["label"])}

    def find_constant_label(self, judged: pa.Table) -> str | None:
        return find_only_label(judged["predicted"])

    def draw(self, figure: Figure, judged: pa.Table) -> None:
        gold, predicted = (ids_of(judged[name], self.labels) for name in ("label", "predicted"))
        draw_confusion(figure, gold, predicted, self.labels)

    @staticmethod
    def shown(row: dict[str, Any]) -> tuple[str, str, str]:
        return row["label"], f"{row['predicted']} ({row['confidence']:.3f})", both_texts(row)
