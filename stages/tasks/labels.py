"""What the tasks that choose among labels share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from stages.corpus.sources import listed
from stages.tasks.task import UNSEEN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from stages.model_io.artifact import ModelArtifact


def in_models_order(model: ModelArtifact, labels: list[str]) -> list[str]:
    """If the model has a head for these very labels, its order of them, so that the head can be kept."""
    own = [name for _, name in sorted(model.hf_config.get("id2label", {}).items(), key=lambda item: int(item[0]))]
    return own if sorted(own) == sorted(labels) else labels


def ids_of(names: pa.Array | pa.ChunkedArray, labels: Sequence[str]) -> np.ndarray:
    return pc.index_in(names, pa.array(labels)).fill_null(UNSEEN).to_numpy().astype(np.int64)


def unseen_in(names: pa.Array | pa.ChunkedArray, labels: Sequence[str]) -> list[str]:
    """Refuses names of which the model knows none, "O" aside: they are another task's, or spelt another way."""
    theirs = sorted(names.unique().to_pylist())
    unseen = [name for name in theirs if name not in labels]
    if unseen and unseen == [name for name in theirs if name != "O" or name in unseen]:
        raise UserError(f"the model knows the labels {listed(labels)}, not {listed(unseen)}; see `rename_labels`")
    return unseen


def compute_majority_fraction(names: pa.Array | pa.ChunkedArray) -> float:
    return pc.max(pc.value_counts(names).field("counts")).as_py() / len(names)


def find_only_label(names: pa.Array | pa.ChunkedArray) -> str | None:
    """Return the label that all of `names` have, if there are at least two of them."""
    distinct_names = names.unique()
    return distinct_names[0].as_py() if len(distinct_names) == 1 < len(names) else None


def chances(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def draw_confusion(figure: Figure, gold: np.ndarray, predicted: np.ndarray, labels: Sequence[str]) -> None:
    """Of the 30 commonest labels, beyond which nobody could read it. Shades are shares of each true label."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    shown = np.sort(np.argsort(-np.bincount(gold[gold != UNSEEN], minlength=len(labels)), kind="stable")[:30])
    counts = np.stack([np.bincount(predicted[gold == label], minlength=len(labels))[shown] for label in shown])
    shades = counts / counts.sum(1, keepdims=True).clip(1)
    figure.set_size_inches(side := 4 + 0.3 * len(shown), side)
    axes = figure.subplots()
    axes.imshow(shades, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shades[row, column] > 0.5 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour, size=10 if len(shown) < 8 else 8)
    # The font may lack a label's characters, as it usually does Chinese; its number in `id2label` stands in.
    glyphs = get_font(findfont(FontProperties())).get_charmap().keys()
    names = [labels[index][:30] if glyphs >= set(map(ord, labels[index])) else f"label {index}" for index in shown]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true", title="Confusion matrix")
