"""A number for each text, pair of texts or pair of words."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from stages.corpus import stray_rows
from stages.corpus.buffers import encoded, to_arrow, to_numpy
from stages.corpus.kinds.kind import Kind
from stages.corpus.pieces import Tally, Task
from stages.corpus.readers import find_format
from stages.corpus.records import Record, chosen, table_records
from stages.corpus.sources import Columns, LabelledSource, listed
from stages.corpus.streams import Stream

PLAIN_SIGNS = str.maketrans("−－．，", "--.,")
HEADING = re.compile(r"word|term|text|first|词|\w ?1", re.IGNORECASE)
"""Of the first word's column. Any other first row is data, so that a bad score there is not lost unnoticed."""
OTHER_MARK = {".": ",", ",": "."}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} \u00a0\u202f]\d{{3}})+([{mark}]\d*)?")
    for mark, other in OTHER_MARK.items()
}
"""Numbers with their thousands set apart, by decimal mark."""


class Regression(Kind):
    options = ("text", "label", "decimal", "strip_markup")
    text_columns: ClassVar[tuple[int, ...]] = (1, 2)

    def read(self, task: Task, tally: Tally) -> Iterator[pa.RecordBatch]:
        for stream in map(self.laid_out, task.streams):
            source = stream.source
            assert isinstance(source, LabelledSource)
            mark: str | None = source.decimal
            for records in chosen(table_records(stream, tally), tally):
                spelt = [record.text("label", source.label).strip().translate(PLAIN_SIGNS) for record in records]
                mark = mark or _decimal_mark(spelt)
                labels = [_number(*each, mark or ".", source) for each in zip(records, spelt, strict=True)]
                texts = [encoded([self.text(record, name) for record in records]) for name in source.text]
                yield self.with_texts(texts, to_arrow(np.array(labels, np.float64)))

    def laid_out(self, stream: Stream) -> Stream:
        return stream

    def text(self, record: Record, name: str) -> str:
        return record.text("text", name)

    def labelled(self, rows: pa.RecordBatch) -> np.ndarray:
        return ~np.isnan(to_numpy(rows["label"]))

    def find_summary_rows(self, rows: pa.RecordBatch) -> np.ndarray:
        return stray_rows.find_summary_rows(rows, to_numpy(rows["label"]))

    def labels(self, splits: Mapping[str, pa.RecordBatch]) -> tuple[list[str], list[str]]:
        if "train" in splits and len(values := splits["train"]["label"].unique()) < 2:
            raise UserError(f"every training row has the label {values[0].as_py():g}. Check `label`.")
        return [], []

    def summary(self, rows: pa.Table, labels: Sequence[str]) -> str:
        lowest, highest, mean = (measure(rows["label"]).as_py() for measure in (pc.min, pc.max, pc.mean))
        return f"{len(rows):,} rows, labelled from {lowest:g} to {highest:g}, with a mean of {mean:.4g}"


class Similarity(Regression):
    text_columns = (2,)
    trains = False

    def text(self, record: Record, name: str) -> str:
        if not (word := super().text(record, name)).strip():
            raise UserError(f"{record.place} lacks one of its two words. Correct it, or check `text`.")
        return word

    def laid_out(self, stream: Stream) -> Stream:
        """With no columns named: a word, a word and a score, under any comments and a header."""
        source = stream.source
        assert isinstance(source, LabelledSource)
        usual = Columns()
        changes: dict[str, object] = {"text": source.text if len(source.text) == 2 else ("text", "text_pair")}
        unnamed = (source.text, source.label, source.columns) == (usual.text, usual.label, None)
        if unnamed and find_format(stream) in ("csv", "tsv"):
            lines = stream.head(1 << 16).decode().split("\n")
            above = source.skip_lines
            while above < len(lines) - 1 and (lines[above].startswith("# ") or not lines[above].strip(" \t,;")):
                above += 1
            first = "".join(lines[above : above + 1]).strip(" ")
            delimiter = source.delimiter or next((each for each in "\t;|," if each in first), " ")
            cells = re.split(" +" if delimiter == " " else re.escape(delimiter), first)
            header = bool(HEADING.search(cells[0]) and not re.search(r"\d", "".join(cells[2:3])))
            header = header if source.header is None else source.header
            if first and (len(cells) < 3 or not "".join(cells[1:]).strip()):
                advice = f"If it is a title, set `skip_lines: {above + 1}`."
                raise UserError(f"{stream.place(above)} is not two words and a score. {advice}")
            changes = {"text": ("1", "2"), "label": "3", "header": False}
            changes |= {"skip_lines": above + header, "delimiter": delimiter}
        return replace(stream, source=source.model_copy(update=changes))


def _decimal_mark(spelt: Sequence[str]) -> str | None:
    """A comma only on evidence: 2,5 shows it, and 1,250 does not."""
    if any("," in each and not GROUPED["."].fullmatch(each) and _plain(each, ",") for each in spelt):
        return ","
    return "." if any("." in each for each in spelt) else None


def _plain(spelt: str, mark: str) -> str | None:
    """As Python spells it, if it is a number."""
    if GROUPED[mark].fullmatch(spelt):
        spelt = "".join(spelt.replace(OTHER_MARK[mark], "").split())
    return (
        spelt.replace(",", ".") if OTHER_MARK[mark] not in spelt and NUMBER.fullmatch(spelt.replace(",", ".")) else None
    )


def _number(record: Record, spelt: str, mark: str, source: LabelledSource) -> float:
    """NaN where there is no label."""
    if not spelt:
        return math.nan
    if not isinstance(record.get("label", source.label), str):
        mark = "."
    plain = _plain(spelt, mark)
    if not source.decimal and OTHER_MARK[mark] in spelt and _plain(spelt, OTHER_MARK[mark]):
        raise UserError(
            f"{record.place}: the label {spelt!r} leaves it unclear whether the file's decimal mark is a point or a "
            'comma. Set `decimal: "."` or `decimal: ","`.'
        )
    if not plain or not math.isfinite(number := float(plain)):
        raise UserError(
            f"{record.place}: the label {listed([spelt])} is not a finite number. Correct it, or check `label`"
            + (" and `decimal`." if source.decimal else " and `header`.")
        )
    return number
