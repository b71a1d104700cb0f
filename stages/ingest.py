"""Raw files to a corpus: clean, distinct documents, cut into sentences and divided into splits."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, PrivateAttr, field_validator

from pipeline.errors import UserError
from pipeline.options import Files, Incidental, Input
from pipeline.stage import Context, Inspection, Result, SourceFile, Stage
from stages.corpus import minhash, sorting
from stages.corpus.archives import unpacked
from stages.corpus.boundaries import is_file_collection
from stages.corpus.documents import INDEX, SPLITS, Corpus
from stages.corpus.examples import Examples
from stages.corpus.exclusion import exclude_texts
from stages.corpus.filters import Filters
from stages.corpus.passes import Reading, write_run
from stages.corpus.pieces import Tally, Task, glance, plan
from stages.corpus.readers import find_format
from stages.corpus.shared_files import UnexcludedDataset, find_unexcluded_datasets
from stages.corpus.sources import CorpusSource, Documents
from stages.corpus.splits import Share, Shares, Splitter
from stages.corpus.streams import Stream, extension

if TYPE_CHECKING:
    from rich.console import RenderableType

SHOWN_SENTENCES = 12


class CorpusShares(Shares):
    validation: Share = 0.02


class Ingest(Stage):
    version = 4
    gives = ("corpus",)
    seeded = False

    sources: Annotated[tuple[CorpusSource, ...], Field(min_length=1, max_length=2**16)]
    split: CorpusShares = CorpusShares()
    exclude: Annotated[tuple[str, ...], Input("dataset")] = ()
    """Datasets whose validation and test texts stay out of the corpus."""
    allow_overlap: Annotated[tuple[str, ...], Incidental()] = ()
    """Datasets whose held-out files may be sources, though they are not in `exclude`."""
    strip_markup: bool = False
    filters: Filters = Filters()
    near_duplicates: Annotated[float, Field(ge=0.5, le=1)] | None = None
    """The Jaccard similarity from which only one of two documents is kept. `true` is 0.8."""

    _unexcluded: Sequence[UnexcludedDataset] = PrivateAttr(())

    @field_validator("near_duplicates", mode="before")
    @classmethod
    def _switch(cls, threshold: Any) -> Any:
        return (0.8 if threshold else None) if isinstance(threshold, bool) else threshold

    @field_validator("sources", mode="before")
    @classmethod
    def _paths_alone(cls, sources: Any) -> Any:
        sources = sources if isinstance(sources, list | tuple) else [sources]
        return [{"path": source} if isinstance(source, str) else source for source in sources]

    @field_validator("exclude", "allow_overlap", mode="before")
    @classmethod
    def _name_alone(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    def held_out(self, stages: Mapping[str, Stage]) -> set[str]:
        return {split for split, share in self.split if share}

    def has_policy_for(self, dataset: str) -> bool:
        """Return whether the spec excludes or allows the held-out texts of `dataset`. `exclude: []` allows all."""
        allows_all = "exclude" in self.model_fields_set and not self.exclude
        return allows_all or dataset in (*self.exclude, *self.allow_overlap)

    def check(self, stages: Mapping[str, Stage]) -> None:
        for name in self.allow_overlap:
            if not hasattr(stages.get(name), "held_out_files"):
                raise UserError(f"`allow_overlap` names `{name}`, which is not a `dataset` stage of this spec")
        for unexcluded in find_unexcluded_datasets(stages, self):
            unexcluded.check_paths()

    def completed(self, stages: Mapping[str, Stage]) -> Self:
        stage = self.model_copy()
        stage._unexcluded = find_unexcluded_datasets(stages, self)
        return stage

    def preflight(self, files: Callable[[Files], Sequence[SourceFile]]) -> None:
        for unexcluded in self._unexcluded:
            unexcluded.check_files(files)
        for source in self.sources:
            found = unpacked(source, files(source))
            glance(source, found, _documents(source, found))

    def least_space(self, files: Callable[[Files], Sequence[SourceFile]]) -> int:
        """The text is held twice, as it is sorted and as the result, unless `where` leaves most of it out."""
        return sum(file.size for source in self.sources if not source.where for file in files(source))

    def run(self, context: Context) -> Result:
        tasks = []
        found = [unpacked(source, context.files(source)) for source in self.sources]
        boundaries = list(map(_documents, self.sources, found, strict=True))
        for number, (source, files) in enumerate(zip(self.sources, found, strict=True)):
            tasks += [(number, task) for task in plan(source, files, boundaries[number])]

        spills, splitter, tallies = self._read(tasks, found, context)
        notes = []
        for number, (source, tally) in enumerate(zip(self.sources, tallies, strict=True)):
            if not source.documents and (boundaries[number] or tally.guesses):
                notes.append(_describe_guesses(number, tally.guesses))
            notes += tally.notes(source)
        counts = sum((tally.counts for tally in tallies), Counter[str]())

        runs = sorting.runs(spills, context.work, context.workers) if spills else []
        datasets = [Examples(context.inputs[name].folder) for name in self.exclude]
        held_out_texts = [column for dataset in datasets for column in dataset.read_held_out_texts()]
        if runs and held_out_texts:
            splitter = Splitter(self.split)
            excluded = exclude_texts(pa.concat_arrays(held_out_texts), runs, splitter, context.work, context.workers)
            runs = excluded.runs
            splitter = splitter.topped_up(excluded.lowest_keys)
            counts.update(excluded.counts)
        if not runs:
            raise UserError("`exclude` leaves the corpus empty: the datasets hold out every text. Add other sources.")
        reasons = ["dropped_by_where", "dropped_empty", "dropped_excluded", *self.filters.reasons]
        drops = {reason: counts[reason] for reason in reasons}
        if header_count := sum(tally.repairs.header_count for tally in tallies):
            drops["dropped_header"] = header_count
            counts["rows_in"] += header_count

        masks: Sequence[np.ndarray | None] = [None] * len(runs)
        if self.near_duplicates:
            left = minhash.survivors(runs, self.near_duplicates, context.work, context.workers)
            masks, drops["dropped_near_duplicate"] = left.masks, left.dropped
            splitter = Splitter(self.split)
            splitter = splitter.topped_up(np.concatenate(list(map(splitter.lowest, left.keys()))))

        index: dict[str, list[dict]] = {split: [] for split in SPLITS}
        write = partial(write_run, splitter, context.work, context.output)
        for parts in context.workers.map(write, list(enumerate(zip(runs, masks, strict=True))), "writing"):
            for split, part in parts.items():
                index[split].append(part)
        context.output.write_json(INDEX, index)

        sizes = {split: sum(part["documents"] for part in index[split]) for split in SPLITS}
        kept = sum(sizes.values())
        drops["dropped_duplicate"] = counts["rows_in"] - sum(drops.values()) - kept
        totals = {key: sum(part[key] for split in SPLITS for part in index[split]) for key in ("sentences", "bytes")}
        if self.exclude:
            totals |= {name: counts[name] for name in ("excluded_sentences", "trimmed_documents")}
        return Result(
            counts={"rows_in": counts["rows_in"], "rows_out": kept, **drops, **sizes, **totals},
            headline=[split for split in SPLITS if sizes[split]],
            notes=[*notes, *splitter.notes(sizes, "documents")],
        )

    def _read(
        self, tasks: list[tuple[int, Task]], found: list[list[SourceFile]], context: Context
    ) -> tuple[list[sorting.Spill], Splitter, list[Tally]]:
        excluded = [Examples(context.inputs[name].folder).held_out_keys() for name in self.exclude]
        splitter = Splitter(self.split)
        lowest = np.zeros(0, np.uint64)
        held_out = np.sort(np.concatenate([lowest, *excluded]))
        reading = Reading(self.strip_markup, held_out, self.filters, splitter, context.work)

        spills, tallies = [], [Tally() for _ in self.sources]
        outcomes = context.workers.map(reading, list(enumerate(tasks)), "reading")
        for (number, _), (written, tally, keys) in zip(tasks, outcomes, strict=True):
            spills += written
            tallies[number].add(tally)
            lowest = splitter.lowest(np.concatenate([lowest, keys]))

        for source, files, tally in zip(self.sources, found, tallies, strict=True):
            tally.require_rows(source, files)
            if tally.counts["rows_in"] == tally.counts["dropped_by_where"] + tally.counts["dropped_empty"]:
                raise UserError(f"every document of {source.path} is empty. Check `path` and `text`.")
            failed = {reason: count for reason in self.filters.reasons if (count := tally.counts[reason])}
            dropped = sum(count for reason, count in tally.counts.items() if reason.startswith("dropped_"))
            if failed and dropped == tally.counts["rows_in"]:
                why = ", ".join(f"{reason} {count:,}" for reason, count in failed.items())
                raise UserError(f"no document of {source.path} passes `filters` ({why}). Loosen them.")
        return spills, splitter.topped_up(lowest), tallies

    def inspect(self, request: Inspection) -> Iterable[RenderableType]:
        from rich.table import Table
        from rich.text import Text

        split = request.split or "train"
        chunks = Corpus(request.artifact.folder).chunks(split) if split in SPLITS else []
        if not chunks:
            present = ", ".join(name for name in SPLITS if request.artifact.result.counts[name])
            raise UserError(f"the corpus has no {split} documents; choose from: {present}")
        for number, document in enumerate(chunks[0].read().slice(0, request.rows).to_pylist(), 1):
            sentences = document["sentences"]
            yield Text(f"{split} document {number}: source {document['source'] + 1}", "bold")
            table = Table.grid(padding=(0, 1))
            table.add_column(style="dim", justify="right")
            table.add_column(overflow="fold")
            for position, sentence in enumerate(sentences[:SHOWN_SENTENCES], 1):
                table.add_row(str(position), Text(" ".join(sentence.split())))
            if len(sentences) > SHOWN_SENTENCES:
                table.add_row("", Text(f"... and {len(sentences) - SHOWN_SENTENCES:,} more", "dim"))
            yield table
            yield Text()


def _describe_guesses(source_index: int, guesses: Counter[str]) -> str:
    """`guesses` is empty for a collection of short files, for which no file needs its own guess."""
    choices = [
        f"`documents: {documents}`" + (f" ({file_count:,} of its files)" if len(guesses) > 1 else "")
        for documents, file_count in sorted(guesses.items())
    ]
    note = f"Source {source_index + 1} was read with {' and '.join(choices) or '`documents: file`'}"
    if guesses.keys() - {"file"}:
        return f"{note}. That is a guess, so repeated texts were kept; set `documents` to drop them."
    return f"{note}; set it if that is wrong."


def _documents(source: CorpusSource, files: Sequence[SourceFile]) -> Documents | None:
    """What makes a document in all of the source's plain text, or None to guess for each file."""
    by_size = sorted(files, key=lambda file: -file.size)
    # The largest of each extension speaks for the others, since opening them all would be slow.
    largest = {extension(file): Stream(source, file) for file in reversed(by_size)}
    plain = {suffix for suffix, stream in largest.items() if find_format(stream) == "text"}
    if texts := [file for file in by_size if extension(file) in plain]:
        return source.documents or ("file" if is_file_collection(Stream(source, texts[0]), len(texts)) else None)
    if source.documents:
        raise UserError(
            f"`documents` is for plain text, but {by_size[0].name} is {find_format(Stream(source, by_size[0]))}, "
            "which marks its own documents. Remove it, or set `format: text`."
        )
    return None
