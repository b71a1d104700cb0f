"""The options that say how files are read."""

import codecs
import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator

from pipeline.errors import UserError
from pipeline.options import Files, Incidental, Options

Format = Literal["text", "wikiextractor", "jsonl", "csv", "tsv", "parquet", "folders", "conll", "conllu", "squad"]
Documents = Literal["file", "blank-line", "line"]


def as_text(value: Any) -> Any:
    """Numbers and booleans as every format spells them; anything else as it is."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, int | float) else value


Word = Annotated[str, BeforeValidator(as_text)]
Words = Annotated[
    tuple[Word, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(min_length=1),
]


class Reading(Options):
    format: Format | None = None
    """By default, from the file's extension or else its first bytes."""
    members: Words | None = None
    """The files or folders to read inside zip archives, with wildcards."""
    encoding: str = "utf-8"
    where: dict[Word, Words] = Field(default_factory=dict)
    """Keep the rows whose columns have this value, or one of these values."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    header: bool | None = None
    """By default there is one, unless `columns` is given. With neither, columns are named 1, 2, 3..."""
    columns: Words | None = None
    quotes: bool | None = None
    """Whether double quotes enclose fields, or are text."""
    skip_lines: NonNegativeInt = 0
    max_document_mb: Annotated[float, Field(gt=0, le=512), Incidental()] = 32

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "text".encode(name)
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding; try utf-8, utf-16, cp1252, latin-1 or gb18030") from None
        return codecs.lookup(name).name.removesuffix("-sig")

    @field_validator("delimiter", mode="before")
    @classmethod
    def _spelt_tab(cls, delimiter: Any) -> Any:
        return "\t" if delimiter in ("tab", "\\t") else delimiter

    @field_validator("delimiter")
    @classmethod
    def _usable_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter in ('"', "\n", "\r"):
            raise ValueError("a quote or a line end cannot be the delimiter")
        return delimiter

    @property
    def limit(self) -> int:
        return int(self.max_document_mb * 2**20)


class Source(Files, Reading):
    """Files, and how to read them."""

    def fields(self) -> list[tuple[str, str]]:
        """The columns to read, each as (the option that names it, its name)."""
        raise NotImplementedError

    def wanted(self) -> list[tuple[str, str]]:
        return [*self.fields(), *(("where", name) for name in self.where)]

    @property
    def expects_columns(self) -> bool:
        """Whether a file of no telling extension is a table."""
        return True


class CorpusSource(Source):
    text: Word | None = None
    """The column that holds the text: `text` by default."""
    documents: Documents | None = None
    """What makes one document in plain text."""

    @field_validator("format")
    @classmethod
    def _holds_documents(cls, name: str | None) -> str | None:
        if name in ("folders", "conll", "conllu", "squad"):
            raise ValueError(f"{name} is a format of `dataset`; a corpus is text, wikiextractor or a table")
        return name

    def fields(self) -> list[tuple[str, str]]:
        return [("text", self.text or "text")]

    @property
    def expects_columns(self) -> bool:
        return any((self.text, self.where, self.delimiter, self.columns, self.header is not None))


class Columns(Reading):
    text: Annotated[Words, Field(max_length=2)] = ("text",)
    """One column, or two for a pair."""
    label: Word = "label"
    decimal: Literal[".", ","] | None = None
    """The decimal mark of labels that are numbers."""


class LabelledSource(Source, Columns):
    target: Files | None = None
    """The translations of `path`, line by line."""

    def fields(self) -> list[tuple[str, str]]:
        return [*(("text", name) for name in self.text), ("label", self.label)]


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def matches(name: str, names: Sequence[str]) -> list[int]:
    """Where `name` is among `names`: spelt exactly, or else apart from case and spaces."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if folded(other) == folded(name)]


def find_column(option: str, name: str, names: Sequence[str], place: str, advice: str = "") -> int:
    found = matches(name, names)
    if len(found) > 1:
        raise UserError(f"{place} has {len(found)} columns named {name!r}, so `{option}` is ambiguous. Rename one.")
    if not found:
        raise UserError(
            f"{place} has no column {name!r}{nearest(name, names)}. Set `{option}` to one of: {listed(names)}.{advice}"
        )
    return found[0]


def nearest(name: str, names: Iterable[str]) -> str:
    spellings = {folded(other): other for other in names}
    close = difflib.get_close_matches(folded(name), spellings, n=1)
    return f" (did you mean {spellings[close[0]]!r}?)" if close else ""


def listed(names: Sequence[str], most: int = 20) -> str:
    shown = [repr(name if len(name) <= 40 else name[:37] + "...") for name in names[:most]]
    return ", ".join(shown + ["..."] * (len(names) > most))
