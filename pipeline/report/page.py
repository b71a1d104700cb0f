"""Fills the template."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2
from markupsafe import Markup

from pipeline.display import duration, figure, number, size
from pipeline.manifest import library_versions
from pipeline.redact import redact
from pipeline.report.graph import lay_out
from pipeline.report.scores import P_VALUE, charts
from pipeline.report.survey import Entry

MARK = '<meta name="generator" content="Clozeline">'


def render(name: str, entries: Sequence[Entry]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else redact(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": duration,
        "number": number,
        "size": size,
        "count": "{:,}".format,
        "words": lambda key: key.replace("_", " "),
        "json": lambda value: json.dumps(value, ensure_ascii=False, default=str),
    }
    captions = {entry.name: entry.node.kind.name if entry.state == "fresh" else entry.state for entry in entries}
    page = environment.get_template("page.html").render(
        mark=Markup(MARK),
        name=name,
        entries={entry.name: entry for entry in entries},
        charts=charts(entries),
        graph=lay_out({entry.name: entry.node.inputs for entry in entries}, captions),
        fates={entry.name: fates for entry in entries if (fates := _fates(entry))},
        figure=figure,
        p_value=P_VALUE,
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        version=library_versions()["clozeline"],
    )
    return page.encode(errors="replace")


def _fates(entry: Entry) -> list[tuple[str, int]]:
    """What became of the rows that it read: those kept, then those dropped, the commonest reason first."""
    counts = entry.manifest.counts if entry.manifest else {}
    if not counts.get("rows_in"):
        return []
    dropped = [(key, count) for key, count in counts.items() if key.startswith("dropped_") and count]
    dropped = [(key.replace("dropped_", "dropped: ", 1), count) for key, count in dropped]
    return [("kept", counts.get("rows_out", 0)), *sorted(dropped, key=lambda fate: -fate[1])]
