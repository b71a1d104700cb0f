"""Four words, of which the first is to the second as the third is to the fourth."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.errors import UserError
from stages.corpus.buffers import encoded, lists
from stages.corpus.cleaning import normalize_text
from stages.corpus.kinds.kind import Kind, keyed, tallied
from stages.corpus.pieces import Tally
from stages.corpus.readers import find_format
from stages.corpus.records import Record
from stages.corpus.sources import LabelledSource
from stages.corpus.streams import Stream


class Analogy(Kind):
    formats = ("text",)
    options = ()
    trains = False

    def records(self, stream: Stream, tally: Tally) -> Iterator[Record]:
        find_format(stream)  # refuses what is not text
        section = ""
        for number, line in stream.lines():
            words = line.replace(stream.source.delimiter or " ", " ").split()
            if words and words[0].startswith(":"):
                section = " ".join(words)[1:]
            elif len(words) == 4:
                yield Record(stream, number, {"section": section, "words": words})
            elif words:
                raise UserError(
                    f"{stream.place(number)} is neither four words nor `: section`. "
                    "Correct it, or check `delimiter`, or pass over a title with `skip_lines`."
                )

    def rows(self, records: list[Record], source: LabelledSource) -> pa.RecordBatch:
        questions = [record.fields["words"] for record in records]
        words = normalize_text(encoded([word for question in questions for word in question]))
        sections = normalize_text(encoded([record.fields["section"] for record in records]))
        return keyed(encoded(list(map(" ".join, questions))), section=sections, words=lists(words, [4] * len(records)))

    def summary(self, rows: pa.Table, labels: Sequence[str]) -> str:
        return tallied(rows["section"])

    def shown(self, row: dict[str, Any]) -> Mapping[str, str]:
        return {"section": row["section"], "question": "{} is to {} as {} is to {}".format(*row["words"])}
