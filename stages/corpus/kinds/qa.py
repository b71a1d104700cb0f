"""Questions, each answered by a span of its passage or not at all."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from stages.corpus import squad
from stages.corpus.buffers import encoded, lists, to_arrow, to_numpy
from stages.corpus.cleaning import clean, normalize_text
from stages.corpus.kinds.kind import SHOWN_CHARACTERS, Kind, keyed, shortened
from stages.corpus.pieces import Tally
from stages.corpus.readers import find_format
from stages.corpus.records import Record, table_records
from stages.corpus.sources import Columns, LabelledSource, listed
from stages.corpus.streams import Stream

if TYPE_CHECKING:
    from rich.text import Text

USUAL = Columns()


class Questions(Kind):
    formats = ("squad", "jsonl", "parquet")

    def records(self, stream: Stream, tally: Tally) -> Iterator[Record]:
        found = find_format(stream)
        if found == "squad" or (not stream.source.format and found != "parquet" and squad.is_squad(stream.head(4096))):
            return squad.questions(stream)
        if found not in self.formats and stream.head(4096).strip():
            raise UserError(f"{stream.file.name} is not SQuAD's JSON, JSON Lines or Parquet. Save it as one of those.")
        return table_records(stream, tally)

    def rows(self, records: list[Record], source: LabelledSource) -> pa.RecordBatch:
        column = source.text[0]
        if source.text == USUAL.text and (records[0].has("context") or not records[0].has(column)):
            column = "context"
        raw = [record.text("text", column) for record in records]
        passages = clean(encoded(raw), False)
        texts = passages.to_pylist()
        name = "answers" if source.label == USUAL.label else source.label
        answers = [_spans(record, name, *passage) for record, *passage in zip(records, raw, texts, strict=True)]
        starts = to_arrow(np.array([start for spans in answers for start, _ in spans], np.int32))
        found = encoded([text[start:end] for text, spans in zip(texts, answers, strict=True) for start, end in spans])
        return keyed(
            passages,
            id=encoded([record.optional("id", "id") or str(record.at) for record in records]),
            title=normalize_text(encoded([record.optional("title", "title") for record in records])),
            text=passages,
            question=clean(encoded(list(map(_question, records))), False),
            answers=lists(pa.StructArray.from_arrays([starts, found], ["start", "text"]), list(map(len, answers))),
        )

    def counts(self, rows: pa.RecordBatch | pa.Table) -> dict[str, int]:
        answers = pc.list_value_length(rows["answers"])
        answers = answers.combine_chunks() if isinstance(answers, pa.ChunkedArray) else answers
        return {"paragraphs": len(rows["key"].unique()), "unanswerable": int((to_numpy(answers) == 0).sum())}

    def summary(self, rows: pa.Table, labels: Sequence[str]) -> str:
        counts = self.counts(rows)
        return (
            f"{len(rows):,} questions on {counts['paragraphs']:,} paragraphs; {counts['unanswerable']:,} unanswerable"
        )

    def shown(self, row: dict[str, Any]) -> Mapping[str, str | Text]:
        from rich.text import Text

        answers = row["answers"]
        skipped = max(0, answers[0]["start"] - SHOWN_CHARACTERS // 2) if answers else 0
        passage = Text(shortened(row["text"][skipped:]))
        for answer in answers[:1]:
            passage.stylize("bold cyan", answer["start"] - skipped, answer["start"] - skipped + len(answer["text"]))
        return {
            "question": shortened(row["question"]),
            "answers": shortened("\n".join(dict.fromkeys(answer["text"] for answer in answers))) or "(none)",
            "passage": Text("..." * bool(skipped)) + passage,
        }


def _question(record: Record) -> str:
    if not (question := record.optional("question", "question")).strip():
        raise UserError(f"{record.place} has no 'question'. Add one, or remove the row.")
    return question


def _given(record: Record, name: str) -> list[tuple[int, str]]:
    """The answers as the file has them: a list of objects, or an object of lists."""
    if record.fields.get("is_impossible") is True:
        return []
    answers = record.get("label", name) or []
    try:
        if isinstance(answers, dict):
            pairs = list(zip(answers["answer_start"], answers["text"], strict=True))
        else:
            pairs = [(answer["answer_start"], answer["text"]) for answer in answers]
        return [(int(start), text) for start, text in pairs if text.strip()]
    except KeyError, TypeError, ValueError, AttributeError, OverflowError:
        raise UserError(
            f"{record.place}: {name!r} does not give a 'text' and an 'answer_start' for each answer. "
            "Correct it, or set `label`."
        ) from None


def _spans(record: Record, name: str, raw: str, cleaned: str) -> list[tuple[int, int]]:
    """Where each answer is in the cleaned passage."""
    spans = []
    for start, answer in _given(record, name):
        passage = raw
        if start < 0 or not passage.startswith(answer, start):
            # An editor may have decomposed the accents, or added a byte-order mark, after the offsets were counted.
            passage, answer = (unicodedata.normalize("NFC", text.lstrip("\ufeff")) for text in (raw, answer))
        if start < 0 or not passage.startswith(answer, start):
            actual = passage.find(answer)
            raise UserError(
                f"{record.place}: the answer {listed([answer])} is not at {start} in its passage, which has "
                f"{listed([passage[start : start + len(answer)]])} there. "
                + (f"It occurs at {actual}: correct 'answer_start'" if actual >= 0 else "Correct its 'text'")
                + ", counting characters from 0."
            )
        end, length = start + len(answer), len(answer)
        if passage != cleaned or answer != answer.strip():
            # Apart from leading whitespace, cleaning a prefix gives a prefix of the same length as in the whole.
            prefix, answer = clean(encoded([passage[:end], answer]), False).to_pylist()
            indentation = len(cleaned) - len(cleaned.lstrip())
            end = indentation + len(prefix.lstrip())
            length = len(answer.lstrip())
        if length:
            spans.append((max(0, end - length), end))
    return spans
