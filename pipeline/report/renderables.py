"""What `Stage.inspect` yields, as HTML that wraps. Only `Markup.format` puts text into it, and that escapes."""

from collections.abc import Iterable

from markupsafe import Markup
from rich.console import Console, Group
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from pipeline.redact import redact

COLOURS = ("red", "green", "yellow", "blue", "magenta", "cyan")
EFFECTS = ("bold", "dim", "italic", "underline", "strike", "reverse")
SHORT_CELLS = 24
"""A column no wider than this is not squeezed to make room for one of long texts."""

_console = Console(width=100, markup=False, emoji=False, highlight=False)


def to_html(part: object) -> Markup:
    if isinstance(part, str):
        part = Text(part)
    if isinstance(part, Table):
        return _table(part)
    if isinstance(part, Group):
        return Markup().join(map(to_html, part.renderables))
    if isinstance(part, Text) and not part.no_wrap:
        return Markup('<div class="text">{}</div>').format(_spans(_segments(part)))
    # A drawing in characters, or something that only rich can lay out.
    segments = _segments(part) if isinstance(part, Text) else _console.render(part)  # type: ignore[arg-type]
    return Markup('<pre class="scrolls">{}</pre>').format(_spans(segments))


def _segments(text: Text) -> Iterable[Segment]:
    """`render` leaves out the style of the whole where there are no spans."""
    return Segment.apply_style(text.render(_console), _console.get_style(text.style, default=""))


def _spans(segments: Iterable[Segment]) -> Markup:
    parts = list(Segment.simplify(segment for segment in segments if not segment.control))
    plain = "".join(part.text for part in parts)
    if redact(plain) != plain:  # a credential may run across styles
        parts = [Segment(redact(plain))]
    return Markup().join(
        Markup('<span class="{}">{}</span>').format(names, part.text) if (names := _classes(part.style)) else part.text
        for part in parts
    )


def _classes(style: Style | None) -> str:
    if not style:
        return ""
    colours = [colour.name.removeprefix("bright_") for colour in (style.color, style.bgcolor) if colour]
    return " ".join([*(name for name in EFFECTS if getattr(style, name)), *(one for one in colours if one in COLOURS)])


def _table(table: Table) -> Markup:
    columns = []
    for column in table.columns:
        cells = list(column.cells)
        is_short = all(isinstance(cell, str | Text) and Text(str(cell)).cell_len <= SHORT_CELLS for cell in cells)
        names = ["short" if is_short else "long", column.justify, _classes(_console.get_style(column.style))]
        headed = [("th", column.header)] * table.show_header + [("td", cell) for cell in cells]
        cell_of = Markup('<{0} class="{1}">{2}</{0}>').format
        columns.append([cell_of(tag, " ".join(names).strip(), to_html(cell)) for tag, cell in headed])
    rows = Markup().join(Markup("<tr>{}</tr>").format(Markup().join(row)) for row in zip(*columns, strict=True))
    title, caption = (to_html(text) if text else "" for text in (table.title, table.caption))
    return Markup('<div class="bold">{}</div><div class="scrolls"><table>{}</table></div>{}').format(
        title, rows, caption
    )
