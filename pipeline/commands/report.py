"""`report`."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.display import make_console, say, size
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.plan import Planner
from pipeline.report.page import MARK, render
from pipeline.report.survey import survey
from pipeline.spec import Spec


def report(spec: Spec, targets: Sequence[str], file: Path) -> None:
    if file.exists() and not _is_report(file):
        raise UserError(f"{file} exists and is not an earlier report; name another file with -o")
    page = render(spec.name, survey(Planner(spec), spec.needed_by(targets), {}))
    Folder.at(file.parent).write(file.name, page)
    say(make_console(), f"Wrote {file} ({size(len(page))})")


def _is_report(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return MARK.encode() in stream.read(200)
