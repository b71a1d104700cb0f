"""Attention masks for people to look at."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def braille(mask: np.ndarray) -> str:
    """A dot for each true cell, four down and two across to a character."""
    mask = np.pad(mask, [(0, -mask.shape[0] % 4), (0, -mask.shape[1] % 2)])
    codes = np.einsum("rdca,da->rc", mask.reshape(len(mask) // 4, 4, -1, 2), _DOTS)
    return "\n".join("".join(chr(0x2800 + code) for code in line) for line in codes)


def draw_masks(
    figure: Figure, masks: Mapping[str, np.ndarray], order: Sequence[int], is_target: np.ndarray, reuse: int
) -> None:
    figure.set_size_inches(13, 4.8)
    turns, *grids = figure.subplots(1, 1 + len(masks), sharey=True)
    positions, places = np.array(order), np.arange(1, len(order) + 1)
    for label, shown, marker in (("target", is_target[positions], "o"), ("SEP or CLS", ~is_target[positions], "x")):
        turns.plot(places[shown], positions[shown], marker, label=label)
    turns.set(title="factorisation order", xlabel="turn", ylabel="position of the query")
    turns.legend()
    for axes, (stream, mask) in zip(grids, masks.items(), strict=True):
        axes.imshow(mask, cmap="Blues", vmin=0, vmax=1.3, interpolation="nearest", aspect="auto")
        axes.set(title=f"{stream}: blue is seen", xlabel="position of the key")
    for axes in figure.axes:
        axes.axhline(reuse - 0.5, color="grey", linewidth=0.6)
