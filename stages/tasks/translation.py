"""Translation, scored by sacreBLEU on the text as a person would read it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.stage import Prediction
from stages.tasks.squad import is_chinese
from stages.tasks.task import Task, extended

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from stages.model_io.artifact import ModelArtifact

BLEU_TERMS = 10


def compute_output_limit(source_lengths: Any) -> Any:
    """Return the maximum number of tokens in each translation. `source_lengths` is an array or a tensor."""
    return 2 * source_lengths + 10


class Translation(Task):
    headline = ("bleu", "chrf")

    @classmethod
    def of(cls, model: ModelArtifact) -> Self:
        task = super().of(model)
        return replace(task, length=model.config.max_positions, setup=replace(task.setup, pair=False))

    def suited_to(self, examples: pa.Table) -> Self:
        chinese = is_chinese(" ".join(examples["label"][:1000].to_pylist()))
        return replace(self, setup=replace(self.setup, chinese_words=chinese))

    def decode(self, examples: pa.Table, rows: pa.Table, logits: Any) -> dict[str, Any]:
        """Here `logits` are the tokens that a search chose."""
        limits = compute_output_limit(pc.list_value_length(rows["tokens"]).to_numpy())
        return {
            "predicted": [" ".join(self.model.vocabulary.decode(ids).split()) for ids in logits],
            "reached_output_limit": np.array([len(ids) for ids in logits]) >= limits,
        }

    def answer(self, texts: Sequence[str], row: dict[str, Any]) -> Prediction:
        reached_limit = row["reached_output_limit"]
        data = {"text": texts[0], "translation": row["predicted"], "reached_output_limit": reached_limit}
        marker = "\t[incomplete: reached the output limit]" if reached_limit else ""
        return Prediction(row["predicted"] + marker, data)

    def counts(self, judged: pa.Table) -> dict[str, int]:
        return {"output_limit_rows": pc.sum(judged["reached_output_limit"]).as_py()}

    @property
    def _scorers(self) -> tuple[Any, Any]:
        """Their sums over sentences have no public name, so a test holds them to the public scores."""
        from sacrebleu import BLEU, CHRF

        return BLEU(tokenize="zh" if self.setup.chinese_words else "13a", force=True), CHRF()

    def check(self, examples: pa.Table) -> list[str]:
        bleu, _ = self._scorers
        bleu.corpus_score(["a"], [["a"]])  # its signature is known only once it has scored
        return [f"BLEU is sacreBLEU's {bleu.get_signature()}, with a beam of {self.setup.beam}."]

    def judge(self, decoded: pa.Table) -> pa.Table:
        _, chrf = self._scorers
        scores = [chrf._compute_score_from_stats(row).score for row in self.terms(decoded)[:, BLEU_TERMS:].tolist()]
        return extended(decoded, error=(1 - np.array(scores) / 100).round(6))

    def terms(self, judged: pa.Table) -> np.ndarray:
        predicted, references = judged["predicted"].to_pylist(), [judged["label"].to_pylist()]
        return np.hstack([scorer._extract_corpus_statistics(predicted, references) for scorer in self._scorers])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        def scored(scorer: Any, terms: np.ndarray) -> np.ndarray:
            return np.apply_along_axis(lambda own: scorer._compute_score_from_stats(own.tolist()).score, 0, terms)

        bleu, chrf = map(scored, self._scorers, np.split(sums, [BLEU_TERMS]), strict=True)
        return {"bleu": bleu, "chrf": chrf / 100}

    def draw(self, figure: Figure, judged: pa.Table) -> None:
        axes = figure.subplots()
        axes.hist(1 - judged["error"].to_numpy(), bins=20, range=(0, 1))
        axes.set(xlabel="chrF", ylabel="sentences", title="Scores of single sentences")

    @staticmethod
    def shown(row: dict[str, Any]) -> tuple[str, str, str]:
        return row["label"], row["predicted"], row["text"]
