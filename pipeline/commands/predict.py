"""`predict`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.bulk import ORDER, Bulk, Order, answer_piece, cut
from pipeline.display import Display, make_console, say
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.found import Found
from pipeline.hashing import hash_data
from pipeline.lease import Lease, live_leases
from pipeline.options import DeviceResources
from pipeline.portable import PortableStage
from pipeline.queries import Query, compression, json_line, locate, read_queries, split_at_tabs
from pipeline.spec import Spec, about
from pipeline.store import Store
from pipeline.terminal import output_to, stop_on_signals
from pipeline.validation import read_assignment

LOG = "predict.log"


@dataclass(frozen=True)
class Asking:
    spec: Spec
    found: Found
    queries: Iterable[Query]
    options: dict[str, Any]


def read(
    spec: Spec, found: Found, texts: Sequence[str], source: str | None, form: str | None, options: Sequence[str]
) -> Asking:
    if bool(texts) == bool(source):
        raise UserError("give either texts or --input FILE")
    chosen = dict(read_assignment(option, "--with") for option in options)
    optional_columns = found.stage.get_optional_columns(found.attempt.artifact, chosen)
    if not source:
        return Asking(spec, found, [split_at_tabs(text, optional_columns) for text in texts], chosen)
    columns = list(found.stage.input_example(found.attempt.artifact)) or ["text"]
    rejected_columns = found.stage.get_rejected_columns(found.attempt.artifact, chosen)
    return Asking(spec, found, read_queries(source, form, columns, optional_columns, rejected_columns), chosen)


def print_answers(asking: Asking, as_json: bool) -> None:
    found = asking.found
    with about(found.name):
        for prediction in found.stage.predict(found.attempt.artifact, asking.queries, asking.options):
            print(json_line(prediction) if as_json else prediction.line)


def write_answers(asking: Asking, output: str, address: str | None) -> None:
    found, (folder, name) = asking.found, locate(output)
    _check_output(folder, name, output)
    pieces = cut(asking.queries)
    first = list(islice(pieces, 2))
    if len(first) > 1:
        rows = _on_workers(asking, chain(first, pieces), folder, name, address)
    else:
        with about(found.name):
            answered = [answer_piece(found.stage, found.attempt.artifact, asking.options, piece) for piece in first]
        _write(folder, name, answered)
        rows = sum(map(len, first))
    say(make_console(), f"Wrote {rows:,} answer{'s' * (rows != 1)} to {output}")


def _check_output(folder: Folder, name: str, output: str) -> None:
    if folder.has(name):
        raise UserError(f"{output} exists; remove it, or name another file")
    if folder.is_local:
        parent = next(path for path in Path(folder.path, name).parents if path.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise UserError(f"cannot write {output}, as {parent} is no folder that you may write to; name another file")


def _on_workers(asking: Asking, pieces: Iterator[list[Query]], folder: Folder, name: str, address: str | None) -> int:
    spec, found, store = asking.spec, asking.found, Store(asking.spec.store)
    node = spec.node(found.name)
    stage = PortableStage.of(node.kind, found.stage)
    # Answers that an interrupted command left are good for this one if the same model gave them in the same way.
    code = [stage.version, node.kind.code]
    bulk = Bulk(store, hash_data([found.attempt.location, code, asking.options, f"{folder}/{name}"]))
    submit = None
    if address and "://" in address:
        from pipeline.commands.jobs import submitter

        submit = submitter(spec, address)
    if any(bulk.key in holds for holds in live_leases(store.leases).values()):
        raise UserError(f"another command or job is still answering for {name}; run this again once it has ended")
    with Lease(store.leases) as lease:
        lease.hold(bulk.key, found.attempt.fingerprint)
        bulk.delete_corrupt_files()
        names, rows = bulk.put(pieces)
        resources = DeviceResources(
            **node.stage.resources.model_dump(include=set(DeviceResources.model_fields), exclude_unset=True)
        )
        order = Order(
            name=found.name,
            stage=stage,
            location=found.attempt.location,
            options=asking.options,
            resources=resources,
            pieces=names,
        )
        if bulk.unanswered(order) and submit:
            bulk.folder.write(ORDER, order.model_dump_json().encode())
            submit(["answer", bulk.key], f"predict {found.name}")
        elif bulk.unanswered(order):
            stop_on_signals()
            with output_to(spec.state / LOG) as terminal, Display(make_console(terminal), "starting Ray") as display:
                bulk.answer(order, found.stage, address, display)
        _write(folder, name, bulk.collect(order))
        bulk.folder.remove()
    return rows


def _write(folder: Folder, name: str, blocks: Iterable[bytes]) -> None:
    codec = compression(name)
    with folder.create(name) as file, pa.CompressedOutputStream(file, codec) if codec else nullcontext(file) as stream:
        for block in blocks:
            stream.write(block)
