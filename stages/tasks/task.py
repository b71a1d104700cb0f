"""What a kind of task provides. Nothing here imports torch, so stored predictions are shown at once."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.stage import Prediction
from stages.corpus.cleaning import clean
from stages.models.packing import Batch, PackedSequences, pack_sequences
from stages.tasks.inputs import Keep, Layout, summarised
from stages.tokenization.spans import padded

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from stages.model_io.artifact import ModelArtifact

SLICE_ROWS = 8192
UNSEEN = -1
"""The id of a label that the model was not trained on."""


@dataclass(frozen=True)
class Setup:
    """How texts are put to a model, which travels in its config. The defaults suit other people's models."""

    layout: Layout
    pair: bool | None = None
    """None where that is not known, and either will do."""
    keep: Keep = "start"
    strip_markup: bool = False
    overlap: int = 128
    answer_length: int | None = None
    """In tokens. None where neither the user nor training answers have said."""
    abstains: bool | None = None
    """Whether it was trained on questions that have no answer. If that is not known (None), it may abstain."""
    chinese_words: bool = False
    """Whether it tags Chinese by word, and not by character; for a translation, whether that is into Chinese."""
    split_letters: bool = False
    """Whether a tagger's training data has each letter as a word."""
    split_digits: bool = False
    """Whether a tagger's training data has each digit as a word."""
    lexicon: str = ""
    """The training words of a tagger that the segmentation rules alone may miss, separated by spaces."""
    beam: int = 4
    length_penalty: float = 0.6


@dataclass(frozen=True)
class Task:
    """A model and its task. Examples become rows, rows give logits, and those are decoded and judged."""

    model: ModelArtifact
    labels: list[str]
    length: int
    setup: Setup

    head: ClassVar[str]
    """Its class in `stages.models.heads`."""
    shares: ClassVar[tuple[str, ...]] = ()
    """The metrics that are the share of examples that are right."""

    @classmethod
    def of(cls, model: ModelArtifact) -> Self:
        """Of a model that has its head."""
        names = model.hf_config.get("id2label", {})
        template = model.family.template
        own = {
            option.name: model.custom_config[option.name]
            for option in fields(Setup)
            if option.name in model.custom_config
        }
        setup = replace(Setup("bare" if template == "causal" else template), **own)
        return cls(model, [names[str(index)] for index in range(len(names))], model.length, setup)

    @classmethod
    def learning(cls, model: ModelArtifact, examples: pa.Table, labels: list[str], length: int, setup: Setup) -> Self:
        """For training on `examples`. `labels` are the dataset's, in order."""
        return cls(model, [], length, setup)

    def suited_to(self, examples: pa.Table) -> Self:
        """With what the model's config left open settled by the form of the examples."""
        return replace(self, setup=replace(self.setup, pair="text_pair" in examples.column_names))

    @property
    def headline(self) -> tuple[str, ...]:
        """The chief metrics. A paired test is of the first."""
        raise NotImplementedError

    @property
    def watched(self) -> str:
        """The network's measure that picks the best step."""
        return "accuracy"

    @property
    def extras(self) -> dict[str, np.ndarray]:
        """What its head needs in each batch."""
        return {}

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @property
    def settings(self) -> dict[str, Any]:
        """For the fine-tuned model's config."""
        names = dict(enumerate(self.labels))
        named = {"id2label": names, "label2id": {label: index for index, label in names.items()}} if names else {}
        return {**named, "clozeline": {**self.model.custom_config, **asdict(self.setup)}}

    def finished(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The trained weights as they are saved."""
        return weights

    # Examples to rows

    @property
    def texts(self) -> tuple[str, ...]:
        """The columns that a user gives `predict`, in order."""
        return ("text", "text_pair") if self.setup.pair else ("text",)

    @property
    def accepts_single_or_pair(self) -> bool:
        """Whether the number of texts in each input decides `setup.pair`."""
        return self.model.task in ("classification", "regression") and self.setup.pair is None

    def examples(self, texts: Sequence[Sequence[str]]) -> pa.Table:
        """What `dataset` would store for these texts, less the labels."""
        columns = [clean(pa.array(column, pa.string()), self.setup.strip_markup) for column in zip(*texts, strict=True)]
        return pa.table(columns, names=self.texts)

    def lay_out(self, examples: pa.Table) -> pa.Table:
        """A row for each example, or for each of its windows; `example` says whose it is."""
        parts = []
        for start in range(0, len(examples), SLICE_ROWS):
            rows = self.lay_out_some(examples.slice(start, SLICE_ROWS))
            parts.append(rows.set_column(rows.column_names.index("example"), "example", pc.add(rows["example"], start)))
        return pa.concat_tables(parts)

    def lay_out_some(self, examples: pa.Table) -> pa.Table:
        return summarised(self.model.vocabulary, self.setup.layout, examples, self.length, self.setup.keep)

    def labelled(self, examples: pa.Table, rows: pa.Table) -> pa.Table:
        """Those of the examples' rows that have a loss, with `label`."""
        raise NotImplementedError

    def targets(self, rows: pa.Table) -> np.ndarray:
        return rows["label"].to_numpy().copy()

    def packed(self, rows: pa.Table) -> PackedSequences:
        tokens, lengths = padded(rows["tokens"])
        if self.model.is_backward:  # all but the opening token
            tokens = np.take_along_axis(tokens, -np.arange(tokens.shape[1]) % lengths[:, None], axis=1)
        return self.model.add_input_features(
            pack_sequences(tokens, lengths, padded(rows["read"])[0], padded(rows["segments"])[0]), rows
        )

    # Logits to answers and scores

    def decode(self, examples: pa.Table, rows: pa.Table, logits: np.ndarray) -> dict[str, Any]:
        """`predicted`, and whatever goes with it, for each example. `logits` are those of the rows' reads."""
        raise NotImplementedError

    def answer(self, texts: Sequence[str], row: dict[str, Any]) -> Prediction:
        """`row` has the columns of `examples` and of `decode`."""
        raise NotImplementedError

    def check(self, examples: pa.Table) -> list[str]:
        """Refuse examples that the model cannot be scored on. Gives notes for the user."""
        return []

    def truth(self, examples: pa.Table) -> pa.Table:
        """The examples as `judge` leaves them."""
        return examples

    def judge(self, decoded: pa.Table) -> pa.Table:
        """With `error`: 0 for a right prediction, and more the worse it is."""
        raise NotImplementedError

    def terms(self, judged: pa.Table) -> Any:
        """[examples, terms], dense or sparse, whose sums give the metrics. So resampling is a matrix product."""
        raise NotImplementedError

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        """From [terms, ...]."""
        raise NotImplementedError

    def counts(self, judged: pa.Table) -> dict[str, int]:
        return {}

    def compute_majority_baseline(self, judged: pa.Table) -> dict[str, float]:
        """Return the metrics, named `majority_*`, of always predicting the most frequent gold answer."""
        return {}

    def find_constant_label(self, judged: pa.Table) -> str | None:
        """Return the predicted label if it is the same for every example."""
        return None

    def draw(self, figure: Figure, judged: pa.Table) -> None:
        raise NotImplementedError

    @staticmethod
    def shown(row: dict[str, Any]) -> tuple[str, str, str]:
        """The truth, the prediction and the text of a judged row."""
        raise NotImplementedError


class _Whole(NamedTuple):
    rows: int


@dataclass(frozen=True)
class LabelledRows:
    """Laid-out examples as the training loop reads them: one block, since a dataset fits in memory."""

    table: pa.Table
    task: Task

    @property
    def streams(self) -> list[list[_Whole]]:
        return [[_Whole(len(self.table))]]

    @property
    def usual_length(self) -> int:
        """For sizing a pass. Packed activations go by the mean, and attention's by the longest."""
        lengths = pc.list_value_length(self.table["tokens"]).to_numpy()
        return int(np.sqrt(lengths.mean() * lengths.max()))

    def read(self, block: _Whole, epoch: int) -> pa.Table:
        return self.table

    def batch(self, rows: pa.Table) -> Batch:
        targets = self.task.targets(rows)
        count = int((targets != UNSEEN).sum()) if targets.ndim == 1 and targets.dtype.kind == "i" else len(targets)
        return Batch(self.task.packed(rows), targets, {"loss": count, "accuracy": count}, self.task.extras)


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """0 where the whole is."""
    return part / np.where(whole > 0, whole, np.inf)


def extended(table: pa.Table, **columns: Any) -> pa.Table:
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def both_texts(row: dict[str, Any]) -> str:
    return "\n".join(row[name] for name in ("text", "text_pair") if name in row)
