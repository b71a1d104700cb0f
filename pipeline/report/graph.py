"""Lays the stages out in rows, each below its inputs, with edges that pass between the boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rich.text import Text

HEIGHT, ROW, GAP, MARGIN = 42, 76, 14, 2
CELL, LONGEST = 7.9, 26
"""The width of a character of the labels' fixed-width font, and how many are shown."""

Slot = tuple[str, int]
"""A stage and a row: its box, or further down the lane that its edges share."""


@dataclass(frozen=True)
class Box:
    name: str
    lines: tuple[str, ...]
    x: float
    y: float
    width: float
    height: float = HEIGHT


@dataclass(frozen=True)
class Graph:
    width: float
    height: float
    boxes: list[Box]
    edges: list[tuple[str, bool]]
    """An SVG path, and whether it ends at a box."""


def lay_out(inputs: Mapping[str, Sequence[str]], captions: Mapping[str, str]) -> Graph:
    """`inputs` lists each stage after its own."""
    depth = _depths(inputs)
    above: dict[Slot, list[Slot]] = {}
    for name, sources in inputs.items():
        above[name, depth[name]] = [(source, depth[name] - 1) for source in sources]
        for source in sources:
            above |= {(source, row): [(source, row - 1)] for row in range(depth[source] + 1, depth[name])}
    lines = {name: (_shortened(name), _shortened(captions[name])) for name in inputs}
    widths = dict.fromkeys(above, 0.0)
    widths |= {(name, depth[name]): 20 + CELL * max(line.cell_len for line in lines[name]) for name in inputs}
    centres = _centres(above, widths)
    left = min(centres[slot] - widths[slot] / 2 for slot in above) - MARGIN
    x = {slot: round(centre - left, 1) for slot, centre in centres.items()}

    edges = []
    for slot, sources_above in above.items():
        top = MARGIN + slot[1] * ROW
        start, middle = top - ROW + HEIGHT, top - (ROW - HEIGHT) / 2
        for source_slot in sources_above:
            a, b, is_box = x[source_slot], x[slot], bool(widths[slot])
            end = top - 1 if is_box else top + HEIGHT
            edges.append((f"M{a},{start} C{a},{middle} {b},{middle - 8} {b},{top - 7} V{end}", is_box))
    boxes = [
        Box(name, tuple(line.plain for line in lines[name]), x[name, row], MARGIN + row * ROW, widths[name, row])
        for name, row in depth.items()
    ]
    width = max(x[slot] + widths[slot] / 2 for slot in above) + MARGIN
    return Graph(round(width), max(depth.values()) * ROW + HEIGHT + 2 * MARGIN, boxes, edges)


def _shortened(label: str) -> Text:
    text = Text(label)
    text.truncate(LONGEST, overflow="ellipsis")
    return text


def _depths(inputs: Mapping[str, Sequence[str]]) -> dict[str, int]:
    depth: dict[str, int] = {}
    for name, sources in inputs.items():
        depth[name] = max((depth[source] + 1 for source in sources), default=0)
    for name in (name for name, sources in inputs.items() if not sources):  # down to where it is first needed
        depth[name] = min((depth[other] - 1 for other in inputs if name in inputs[other]), default=0)
    return depth


def _centres(above: Mapping[Slot, list[Slot]], widths: Mapping[Slot, float]) -> dict[Slot, float]:
    """Each row is centred, and ordered by where its neighbours are: going down, then up, then down again."""
    rows = [[slot for slot in above if slot[1] == row] for row in range(1 + max(row for _, row in above))]
    below = {slot: [other for other in above if slot in above[other]] for slot in above}
    centres = dict.fromkeys(above, 0.0)
    for neighbours, order in ((above, rows), (below, rows[::-1]), (above, rows)):
        for row in order:
            row.sort(key=lambda slot: fmean(centres[other] for other in neighbours[slot] or [slot]))
            edge = -sum(widths[slot] + GAP for slot in row) / 2
            for slot in row:
                centres[slot] = edge + (widths[slot] + GAP) / 2
                edge += widths[slot] + GAP
    return centres
