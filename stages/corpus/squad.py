"""SQuAD's nested JSON, as the flat rows that Hugging Face keeps it in."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from pipeline.errors import UserError
from stages.corpus.records import Record
from stages.corpus.streams import Stream, too_large

MOST_BYTES = 1 << 30
"""The file is one JSON value, so `max_document_mb` holds for each passage, and this for the whole."""


def is_squad(head: bytes) -> bool:
    return bool(re.match(rb'(?s)\s*\{(?:(?!"question").)*?"data"\s*:\s*\[', head))


def questions(stream: Stream) -> Iterator[Record]:
    name = stream.file.name
    try:
        content = from_json(stream.whole(MOST_BYTES), cache_strings="keys")
    except ValueError as error:
        raise UserError(f"{name} is not whole JSON ({error}). Correct it, or set `format`.") from None

    for number, article in enumerate(_objects(content, "data", name), 1):
        place = f"article {number}"
        flat = "question" in article
        for index, paragraph in enumerate(
            [article] if flat else _objects(article, "paragraphs", f"{name}, {place}"), 1
        ):
            within = f"row {number}" if flat else f"{place}, paragraph {index}"
            shared = {"title": article.get("title"), **{key: paragraph[key] for key in paragraph if key != "qas"}}
            if any(isinstance(value, str) and len(value.encode()) > stream.source.limit for value in shared.values()):
                raise too_large(stream.source, f"{name}, {within}")
            for position, question in enumerate([{}] if flat else _objects(paragraph, "qas", f"{name}, {within}"), 1):
                yield Record(stream, within if flat else f"{within}, question {position}", shared | question)


def _objects(parent: Any, key: str, place: str) -> list[dict[str, Any]]:
    found = parent.get(key) if isinstance(parent, dict) else None
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise UserError(f"{place} has no list of objects named {key!r}, as SQuAD does. Correct it, or set `format`.")
    return found
