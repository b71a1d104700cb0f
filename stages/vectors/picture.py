"""A map of common words on their first two principal components."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from stages.vectors.arrays import unit_rows
from stages.vectors.stored import FIRST_WORD

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CANDIDATES, SKIPPED = 2000, 100
COLUMNS, LINES = 12, 20
"""Each cell of this grid gets one label, its commonest word's, so that few overlap."""


@dataclass(frozen=True)
class WordMap:
    words: list[str]
    points: np.ndarray

    @classmethod
    def of(cls, words: Sequence[str], matrix: np.ndarray) -> Self:
        """The very commonest words say little, and are left out where there are enough others."""
        first = FIRST_WORD + SKIPPED * (len(words) > 4 * SKIPPED)
        units = unit_rows(matrix[first : first + CANDIDATES]).astype(np.float64)
        units -= units.mean(0)
        return cls(list(words[first : first + CANDIDATES]), units @ np.linalg.eigh(units.T @ units)[1][:, :-3:-1])

    def listing(self) -> str:
        rows = zip(range(1, len(self.words) + 1), self.words, self.points, strict=True)
        return "number\tword\tx\ty\n" + "".join(f"{n}\t{word}\t{x:.4f}\t{y:.4f}\n" for n, word, (x, y) in rows)

    def draw(self, figure: Figure) -> None:
        """A word that no installed font can write is shown by its number in `listing`."""
        scaled = (self.points - self.points.min(0)) / (np.ptp(self.points, axis=0) + 1e-9)
        _, labelled = np.unique((scaled * (COLUMNS, LINES)).astype(int), axis=0, return_index=True)
        families, lacking = fonts_for({character for row in labelled for character in self.words[row]})
        figure.set_layout_engine("none")  # which would lay out every label once more
        axes = figure.add_axes((0.02, 0.02, 0.94, 0.92))
        x, y = self.points.T
        axes.scatter(x, y, s=5, color="#9ecae1", linewidths=0)
        numbered = False
        for row in labelled.tolist():
            writable = lacking.isdisjoint(self.words[row])
            numbered |= not writable
            label = self.words[row][:24] if writable else f"#{row + 1}"
            axes.text(x[row], y[row], label, fontsize=8, family=families, ha="center", va="center", parse_math=False)
        axes.set_title("Common words" + " (no font here has the numbered ones: see map.tsv)" * numbered)
        axes.set_axis_off()


def fonts_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Installed font families that together write these characters, and the characters that none has."""
    from matplotlib import font_manager

    usable = (font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
    # Matplotlib's font of last resort has a box for everything.
    others = sorted({font.name for font in usable if not font.name.startswith("Last Resort")})
    families, lacking = ["DejaVu Sans"], set(characters)
    for family in [*families, *others]:
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        if written := {character for character in lacking if font.get_char_index(ord(character))}:
            families.append(family)
            lacking -= written
        if not lacking:
            break
    return list(dict.fromkeys(families)), lacking
