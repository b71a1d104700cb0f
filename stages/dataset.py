"""Labelled examples in splits, for fine-tuning and evaluation."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, PrivateAttr, model_validator

from pipeline.errors import UserError
from pipeline.options import Files
from pipeline.stage import Context, Inspection, Result, SourceFile, Stage
from stages.corpus.archives import unpacked
from stages.corpus.buffers import lengths_of, to_arrow, to_numpy
from stages.corpus.documents import SPLITS
from stages.corpus.examples import DESCRIPTION, Examples
from stages.corpus.kinds import KINDS
from stages.corpus.kinds.kind import Kind
from stages.corpus.pieces import Tally, Task
from stages.corpus.row_splits import DistinctTexts
from stages.corpus.shared_files import UnexcludedDataset, find_unexcluded_datasets
from stages.corpus.sources import Columns, LabelledSource, Word, as_text, listed
from stages.corpus.splits import Shares

if TYPE_CHECKING:
    from rich.console import RenderableType

DEFAULT_SHARES = Shares(validation=0.05, test=0.1)


class Dataset(Stage, Columns):
    """Options for reading apply to each split that does not set its own."""

    version = 4
    seeded = False

    task: Literal[*KINDS] = "classification"  # type: ignore[valid-type]
    train: LabelledSource | None = None
    validation: LabelledSource | None = None
    test: LabelledSource | None = None
    split: Shares | None = None
    """What to hold out of `train`. By default nothing, unless `train` is all there is."""
    rename_labels: dict[Word, Word] = Field(default_factory=dict)
    strip_markup: bool = False

    _unexcluded: Sequence[UnexcludedDataset] = PrivateAttr(())

    @property
    def gives(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("dataset", "corpus") if self.task == "translation" else ("dataset",)

    @model_validator(mode="before")
    @classmethod
    def _share_options(cls, options: Any) -> Any:
        if not isinstance(options, Mapping):
            return options
        options = dict(options)
        shared = {name: options.pop(name) for name in Columns.model_fields if name in options}
        Columns.model_validate(shared)  # so that a mistake is reported once, and where it was made
        kind = KINDS.get(str(options.get("task")))
        if kind and not kind.trains and [key for key in (*SPLITS, "split") if options.get(key)] == ["train"]:
            options["test"] = options.pop("train")
        for split in SPLITS:
            own = {"path": options[split]} if isinstance(options.get(split), str) else options.get(split)
            if isinstance(own, Mapping):
                options[split] = {**shared, **{"path" if key == "source" else key: each for key, each in own.items()}}
                if isinstance(own.get("target"), str):
                    options[split]["target"] = {"path": own["target"], "package": own.get("package")}
        return options

    @model_validator(mode="after")
    def _splits_agree(self) -> Self:
        if not self.sources:
            raise ValueError("give the files of at least one of `train`, `validation` and `test`")
        if len({len(source.text) for source in self.sources.values()}) > 1:
            raise ValueError("`text` must name one column in every split, or two in every split")
        for split, share in self.shares:
            if share and split in self.sources:
                raise ValueError(f"`{split}` has its own files and is also in `split`; remove one of the two")
            if share and not self.train:
                raise ValueError("`split` divides `train`, which is not given; name the file as `train`")
        return self

    @model_validator(mode="after")
    def _options_suit_the_task(self) -> Self:
        kind = KINDS[self.task]
        owners: list[tuple[Columns, str]] = [(self, "rename_labels")]
        for source in self.sources.values():
            owners += [(source, name) for name in ("text", "label", "target", "decimal")]
            if source.format and source.format not in kind.formats:
                raise ValueError(f"`format` must be one of {', '.join(kind.formats)} for {self.task}")
            if len(source.text) not in kind.text_columns and source.text != Columns().text:
                raise ValueError(f"`text` must name {'one column' if len(source.text) > 1 else 'two'} for {self.task}")
        for owner, name in owners:
            usual = type(owner).model_fields[name].get_default(call_default_factory=True)
            if name not in kind.options and getattr(owner, name) != usual:
                raise ValueError(f"`{name}` means nothing for {self.task}; remove it, or check `task`")
        return self

    @property
    def kind(self) -> Kind:
        kind = KINDS[self.task]
        return kind(self.strip_markup and "strip_markup" in kind.options, self.rename_labels)

    @property
    def sources(self) -> dict[str, LabelledSource]:
        return {split: source for split in SPLITS if (source := getattr(self, split))}

    @property
    def shares(self) -> Shares:
        return self.split or (DEFAULT_SHARES if list(self.sources) == ["train"] else Shares())

    @property
    def held_out_files(self) -> list[Files]:
        sources = [source for split, source in self.sources.items() if split != "train" or self.shares != Shares()]
        return [*sources, *(source.target for source in sources if source.target)]

    def held_out(self, stages: Mapping[str, Stage]) -> set[str]:
        return {split for split, share in self.shares if share or split in self.sources}

    def completed(self, stages: Mapping[str, Stage]) -> Self:
        stage = self.model_copy()
        stage._unexcluded = find_unexcluded_datasets(stages, self)
        return stage

    def preflight(self, files: Callable[[Files], Sequence[SourceFile]]) -> None:
        # A fresh corpus gets no preflight, so a dataset that is added later checks for itself.
        for unexcluded in self._unexcluded:
            unexcluded.check_files(files)
        for source in self.sources.values():
            self.kind.glance(source, _files_of(source, files))

    def run(self, context: Context) -> Result:
        tables, counts, notes = self._read(context)
        if counts["dropped_unlabelled"]:
            notes.append(f"Rows with no label were left out: {counts['dropped_unlabelled']:,}.")
        texts = DistinctTexts(tables)
        if self.shares != Shares():
            divided, split_notes = texts.split_rows(tables.pop("train"), self.shares)
            tables |= divided
            notes += split_notes
        tables = {split: tables[split] for split in SPLITS if split in tables}

        labels, label_notes = self.kind.labels(tables)
        notes += label_notes
        overlap_counts, overlap_notes = _report_overlaps(texts, tables)
        notes += overlap_notes

        for split, rows in tables.items():
            with context.output.create(f"{split}.parquet") as file:
                pq.write_table(pa.Table.from_batches([rows]), file, compression="zstd", use_dictionary=["label"])
        self.kind.store(tables, context.output)
        pair = any("text_pair" in rows.schema.names for rows in tables.values())
        description = {"task": self.task, "labels": labels, "pair": pair, "strip_markup": self.kind.strip_markup}
        context.output.write_json(DESCRIPTION, description)
        return Result(
            counts={
                "rows_in": counts["rows_in"],
                "rows_out": sum(map(len, tables.values())),
                **{reason: counts[reason] for reason in ("dropped_by_where", "dropped_unlabelled", "dropped_empty")},
                **{reason: counts[reason] for reason in ("dropped_header", "dropped_summary") if counts[reason]},
                **{split: len(tables.get(split, ())) for split in SPLITS},
                **{f"{split}_{name}": n for split in tables for name, n in self.kind.counts(tables[split]).items()},
                "labels": len(labels),
                **overlap_counts,
            },
            headline=[*tables, *["labels"] * bool(labels)],
            notes=notes,
        )

    def _read(self, context: Context) -> tuple[dict[str, pa.RecordBatch], Counter[str], list[str]]:
        kind = self.kind
        files = {split: _files_of(source, context.files) for split, source in self.sources.items()}
        tasks = [(split, task) for split, each in self.sources.items() for task in kind.plan(each, files[split])]
        batches: dict[str, list[pa.RecordBatch]] = {split: [] for split in self.sources}
        tallies = {split: Tally() for split in self.sources}
        outcomes = context.workers.map(partial(_read_task, kind), [task for _, task in tasks], "reading")
        for (split, _), (read, tally) in zip(tasks, outcomes, strict=True):
            batches[split] += read
            tallies[split].add(tally)

        tables = {}
        for split, source in self.sources.items():
            tallies[split].require_rows(source, files[split])
            if sum(batch.nbytes for batch in batches[split]) >= 2**31:
                raise UserError(f"{source.path} is over the 2 GB that a split can hold. Narrow `path` or `where`.")
            tables[split] = pa.concat_batches(batches.pop(split))

        notes = []
        placeholder_masks = kind.find_placeholder_rows(tables)
        for split, source in self.sources.items():
            rows = tables[split]
            is_summary = kind.find_summary_rows(rows)
            notes += _describe_rows(rows, is_summary, f"Rows of {source.path} that total the others were left out")
            notes += _describe_rows(rows, placeholder_masks[split], f"Rows of {source.path} were taken as unlabelled")
            labelled = kind.labelled(rows) & ~placeholder_masks[split] & ~is_summary
            halves = [lengths_of(rows[half]) for half in rows.schema.names if half.startswith("text")]
            written = sum(halves) > 0 if halves else labelled
            for option, present in (("label", labelled), ("text", labelled & written)):
                if not present.any():
                    raise UserError(f"no row of {source.path} has a {option}. Check `{option}`.")
            # Empty texts share a key, so a hash would heap them on one split. A supplied split stays whole.
            kept = labelled & written if split == "train" and self.shares != Shares() else labelled
            tallies[split].counts.update(
                dropped_summary=int(is_summary.sum()),
                dropped_unlabelled=int((~labelled & ~is_summary).sum()),
                dropped_empty=int((labelled & ~kept).sum()),
                dropped_header=tallies[split].repairs.header_count,
                rows_in=tallies[split].repairs.header_count,
            )
            tables[split] = rows.filter(to_arrow(kept))
        notes += [note for split, source in self.sources.items() for note in tallies[split].notes(source)]
        return tables, sum((tally.counts for tally in tallies.values()), Counter()), notes

    def inspect(self, request: Inspection) -> Iterable[RenderableType]:
        from rich.table import Table
        from rich.text import Text

        examples = Examples(request.artifact.folder)
        split = request.split or examples.splits[0]
        if split not in examples.splits:
            raise UserError(f"the dataset has no {split} rows; choose from: {', '.join(examples.splits)}")
        rows = examples.read(split)
        yield Text(f"{split}: {self.kind.summary(rows, examples.labels)}", "bold")
        # By key, since files are often sorted by label; one row a key first, since a passage has many questions.
        keys = to_numpy(rows["key"].combine_chunks())
        repeated = np.ones(len(keys), bool)
        repeated[np.unique(keys, return_index=True)[1]] = False
        shown = [self.kind.shown(row) for row in rows.take(np.lexsort([keys, repeated])[: request.rows]).to_pylist()]
        table = Table(*(shown[0] if shown else ()), show_lines=True)
        for cells in shown:
            table.add_row(*map(Text.assemble, cells.values()))
        yield table


def _files_of(source: LabelledSource, files: Callable[[Files], Sequence[SourceFile]]) -> list[SourceFile]:
    own = [*unpacked(source, files(source))]
    targets = unpacked(source, files(source.target)) if source.target else []
    if source.target and len(own) != len(targets):
        raise UserError(
            f"{source.path} is {len(own)} files, and {source.target.path} is {len(targets)}. They must pair up."
        )
    return [*own, *targets]


def _describe_rows(rows: pa.RecordBatch, mask: np.ndarray, subject: str) -> list[str]:
    """Return a note with the count and the labels of the rows in `mask`, if there are any."""
    if not mask.any():
        return []
    labels = list(map(as_text, rows["label"].filter(to_arrow(mask)).unique().to_pylist()))
    return [f"{subject}: {mask.sum():,}, with the label {listed(labels, 5)}."]


def _read_task(kind: Kind, task: Task) -> tuple[list[pa.RecordBatch], Tally]:
    tally = Tally()
    return list(kind.read(task, tally)), tally


def _report_overlaps(texts: DistinctTexts, tables: Mapping[str, pa.RecordBatch]) -> tuple[dict[str, int], list[str]]:
    """Return counts of, and notes on, the rows of each split that have a counterpart in an earlier one."""
    counts = {}
    notes = []
    for overlap in texts.count_overlaps(tables):
        counts[f"{overlap.later}_also_in_{overlap.earlier}"] = overlap.equal_count
        counts[f"{overlap.later}_near_copy_in_{overlap.earlier}"] = overlap.near_copy_count
        rows = f"of {len(tables[overlap.later]):,} {overlap.later} rows"
        if overlap.equal_count:
            notes.append(f"{overlap.equal_count:,} {rows} have a text that is also in {overlap.earlier}.")
        if overlap.near_copy_count:
            notes.append(f"{overlap.near_copy_count:,} {rows} are inside, or near-copies of, a {overlap.earlier} row.")
    return counts, notes
