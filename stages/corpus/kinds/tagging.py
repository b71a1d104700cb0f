"""A tag for each word of a sentence."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pipeline.errors import UserError
from stages.corpus import conll
from stages.corpus.buffers import encoded, lists
from stages.corpus.cleaning import normalize_text
from stages.corpus.kinds.kind import Kind, keyed, tallied
from stages.corpus.labels import check_labels, rename
from stages.corpus.pieces import Tally
from stages.corpus.readers import find_format
from stages.corpus.records import Record, table_records
from stages.corpus.sources import Columns, LabelledSource, as_text
from stages.corpus.streams import Stream, extension

if TYPE_CHECKING:
    from rich.text import Text

SHOWN_WORDS = 100
USUAL = Columns()


class Tagging(Kind):
    formats = ("conll", "conllu", "jsonl", "parquet")
    options = ("text", "label", "rename_labels")

    def records(self, stream: Stream, tally: Tally) -> Iterator[Record]:
        """With the columns `words` and `tags`, and any that `where` names."""
        source, found = stream.source, find_format(stream)
        assert isinstance(source, LabelledSource)
        by_line = found not in ("jsonl", "parquet")
        if found == "csv" and not source.delimiter:
            raise UserError(
                f"{stream.file.name} is CSV, which does not mark sentences. If it has a word on each line and a blank "
                "line between sentences, set `delimiter`; or else save it as CoNLL or JSON Lines."
            )
        if not source.format and (extension(stream.file) == ".conllu" or conll.is_universal(stream.head(1 << 16))):
            found = "conllu"
        names = None
        for record in conll.sentences(stream, found == "conllu", tally) if by_line else table_records(stream, tally):
            names = names or _columns(record, source, by_line)
            fields: dict[str, Any] = {name: record.optional("where", name) for name in source.where if record.has(name)}
            fields |= {"words": _items(record, "text", names[0]), "tags": _items(record, "label", names[1])}
            yield Record(stream, record.at, fields)

    def rows(self, records: list[Record], source: LabelledSource) -> pa.RecordBatch:
        sentences = []
        for record in records:
            words, tags = record.fields["words"], record.fields["tags"]
            if len(words) != len(tags) or not all(map(str.strip, tags)):
                raise UserError(
                    f"{record.place}: the sentence has {len(words)} words but {sum(map(bool, map(str.strip, tags)))} "
                    "tags. Give each word one, or check `text` and `label`."
                )
            sentences.append([unicodedata.normalize("NFC", word) for word in words])
        lengths = list(map(len, sentences))
        tags = normalize_text(encoded([tag for record in records for tag in record.fields["tags"]]))
        texts = encoded([" ".join(words) for words in sentences])
        words = encoded([word for words in sentences for word in words])
        return keyed(
            texts, text=texts, words=lists(words, lengths), label=lists(rename(tags, self.rename_labels), lengths)
        )

    def labels(self, splits: Mapping[str, pa.RecordBatch]) -> tuple[list[str], list[str]]:
        labels, notes = check_labels({split: rows["label"].flatten() for split, rows in splits.items()})
        if all(map(str.isdigit, labels)):
            notes.append("The tags are numbers. If they stand for entity tags, name them with `rename_labels`.")
        for split, rows in splits.items():
            if len(rows["words"].flatten()) == len(rows) > 1:
                notes.append(f"Every sentence of {split} has one word. A blank line belongs only between sentences.")
        return labels, notes

    def counts(self, rows: pa.RecordBatch) -> dict[str, int]:
        return {"words": len(rows["words"].flatten())}

    def summary(self, rows: pa.Table, labels: Sequence[str]) -> str:
        tags = rows["label"].combine_chunks().flatten()
        return f"{len(rows):,} sentences, {len(tags):,} words: {tallied(tags, labels)}"

    def shown(self, row: dict[str, Any]) -> Mapping[str, str | Text]:
        from rich.text import Text

        words = [
            Text(word) if tag == "O" else Text.assemble((word, "bold"), (f"/{tag}", "cyan"))
            for word, tag in zip(row["words"][:SHOWN_WORDS], row["label"], strict=False)
        ]
        return {"words and their tags, but for O": Text(" ").join(words) + " ..." * (len(row["words"]) > SHOWN_WORDS)}


def _columns(record: Record, source: LabelledSource, by_line: bool) -> tuple[str, str]:
    """Those that the options name, or else the usual names, or else a CoNLL file's first and last."""
    known = list(record.fields)

    def choose(given: str, usual: str, names: Sequence[str], position: int) -> str:
        if given != usual:
            return known[int(given) - 1] if by_line and given in map(str, range(1, len(known) + 1)) else given
        listing = (name for name in names if record.has(name) and isinstance(record.get("", name), list))
        return next(listing, known[position] if by_line else given)

    tag_columns = ("upos",) if tuple(known) == conll.UNIVERSAL_COLUMNS else conll.TAG_COLUMNS
    return choose(source.text[0], USUAL.text[0], conll.WORD_COLUMNS, 0), choose(
        source.label, USUAL.label, tag_columns, -1
    )


def _items(record: Record, option: str, name: str) -> list[str]:
    items = record.get(option, name)
    if isinstance(items, list):
        items = [item if type(item) is str else as_text(item) for item in items]
        if all(isinstance(item, str) for item in items):
            return items
    raise UserError(
        f"{record.place}: {name!r} is not a list with a string for each word. Correct it, or set `{option}`."
    )
