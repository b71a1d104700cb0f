"""`pipeline.yaml`, read and checked."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import Field

from pipeline.errors import UserError, nearest
from pipeline.folder import Folder
from pipeline.options import Files, Options
from pipeline.project import compute_project_id
from pipeline.registry import Kind, find_kind, unload_outdated_code
from pipeline.settings import Reference, Setting, settings
from pipeline.stage import Stage
from pipeline.uploads import Uploads
from pipeline.validation import read_assignment, read_yaml, validate


class _Document(Options):
    name: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    store: str = Field("runs", min_length=1)
    tracking: str | None = None
    seed: int = Field(0, ge=0, lt=2**32)
    stages: dict[Any, Any] = Field(min_length=1)


@dataclass(frozen=True)
class Node:
    """One named stage of a spec."""

    name: str
    uses: str
    kind: Kind
    written: dict[str, Any]
    """The options as the spec gives them."""
    stage: Stage

    @cached_property
    def settings(self) -> list[Setting]:
        return list(settings(self.stage))

    @property
    def references(self) -> dict[str, Reference]:
        return {one.key: one.value for one in self.settings if isinstance(one.value, Reference)}

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(reference.name for reference in self.references.values()))

    @property
    def files(self) -> dict[str, Files]:
        return {one.key: one.value for one in self.settings if isinstance(one.value, Files)}


@dataclass(frozen=True)
class Spec:
    name: str
    folder: Path
    state: Path
    """For what belongs to this copy of the project: MLflow's files, cached hashes and the log."""
    store: Folder
    store_as_written: str
    tracking: str | None
    seed: int
    nodes: dict[str, Node]
    """In the order written, except that each comes after its inputs."""
    uploads: Uploads = field(default_factory=dict)
    """In a submitted job, the copies that stand for the client's files."""
    file_name: str = ""
    client_project_id: str | None = None
    """In a submitted job, which cannot compute it."""

    @cached_property
    def project_id(self) -> str:
        return self.client_project_id or compute_project_id(
            self.name, self.folder / self.file_name, self.state, self.store
        )

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            raise UserError(f"there is no stage '{name}'; {nearest(name, self.nodes)}")
        return self.nodes[name]

    def needed_by(self, targets: Sequence[str]) -> list[Node]:
        """The targets and all that they depend on, inputs first. No target means every stage."""
        needed = {self.node(name).name for name in targets or self.nodes}
        for node in reversed(self.nodes.values()):
            if node.name in needed:
                needed.update(node.inputs)
        return [node for node in self.nodes.values() if node.name in needed]


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Says whose mistake a `UserError` is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}") from error


def load_spec(file: Path, overrides: Sequence[str] = ()) -> Spec:
    if not file.is_file():
        raise UserError(f"there is no file {file}; `clozeline init` writes one, and -f names another")
    return parse_spec(file.read_bytes(), file, overrides)


def parse_spec(text: bytes, file: Path, overrides: Sequence[str]) -> Spec:
    data = read_yaml(text, str(file))
    if not isinstance(data, dict):
        raise UserError(f"{file} must be a mapping with `stages`; `clozeline init` writes an example")
    for override in overrides:
        _override(data, *read_assignment(override, "--set"))
    with about(str(file)):
        document = validate(_Document, data)
    folder = Path(os.path.abspath(file)).parent
    unload_outdated_code(folder)
    nodes = {name: _node(name, options, folder) for name, options in document.stages.items()}
    for node in nodes.values():
        _check_references(node, nodes)
    nodes = _inputs_first(nodes)
    stages = {name: node.stage for name, node in nodes.items()}
    for name, node in nodes.items():
        with about(name):
            node.stage.check(stages)
            nodes[name] = replace(node, stage=node.stage.completed(stages))
    tracking = document.tracking or os.environ.get("MLFLOW_TRACKING_URI") or None
    name, store = document.name or file.stem, _store(document.store, folder)
    return Spec(
        name, folder, folder / ".clozeline", store, document.store, tracking, document.seed, nodes, file_name=file.name
    )


def _store(location: str, folder: Path) -> Folder:
    try:
        return Folder.at(location if "://" in location else os.path.normpath(folder / os.path.expanduser(location)))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"cannot open the store {location}: {error}") from error


def _override(data: dict[str, Any], key: str, value: Any) -> None:
    steps = key.split(".")
    stages = data["stages"] if isinstance(data.get("stages"), dict) else {}
    if len(steps) > 1 and steps[0] not in stages:
        raise UserError(f"--set {key}: there is no stage '{steps[0]}'; {nearest(steps[0], map(str, stages))}")
    set_dotted_key(stages if len(steps) > 1 else data, key, value)


def set_dotted_key(holder: Any, key: str, value: Any) -> None:
    """Set `key`, such as `corpus.sources.0.path`, in nested dicts and lists. Missing dicts are created."""
    steps = key.split(".")
    for depth, step in enumerate(steps):
        place: Any = step
        if isinstance(holder, list) and step.isdecimal() and int(step) < len(holder):
            place = int(step)
        elif not isinstance(holder, dict):
            shape = f"a list of {len(holder)}, numbered from 0" if isinstance(holder, list) else "a single value"
            raise UserError(f"--set {key}: {'.'.join(steps[:depth])} is {shape}, so it has no '{step}'")
        if depth == len(steps) - 1:
            holder[place] = value
        else:
            if isinstance(holder, dict) and holder.get(place) is None:
                holder[place] = {}
            holder = holder[place]


def _node(name: Any, options: Any, folder: Path) -> Node:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(f"{name!r} cannot name a stage; use a word of letters, digits, - and _")
    with about(name):
        if not isinstance(options, dict) or not isinstance(options.get("uses"), str):
            raise UserError("'uses' is missing; give the kind of stage, as in `uses: ingest`")
        written = {key: value for key, value in options.items() if key != "uses"}
        kind = find_kind(options["uses"], folder)
        return Node(name, options["uses"], kind, written, validate(kind.stage_class, written))


def _check_references(node: Node, nodes: dict[str, Node]) -> None:
    for key, reference in node.references.items():
        fitting = [name for name, other in nodes.items() if reference.kind in other.stage.gives and other is not node]
        if reference.name not in nodes:
            advice = nearest(reference.name, fitting or nodes)
            raise UserError(f"{node.name}: {key} names '{reference.name}', which is no stage; {advice}")
        if reference.kind not in (gives := nodes[reference.name].stage.gives):
            advice = nearest(reference.name, fitting) if fitting else "add a stage that gives it"
            raise UserError(
                f"{node.name}: {key} needs a stage that gives {reference.kind}, "
                f"but '{reference.name}' gives {' and '.join(gives) or 'nothing to other stages'}; {advice}"
            )


def _inputs_first(nodes: dict[str, Node]) -> dict[str, Node]:
    try:
        TopologicalSorter({name: node.inputs for name, node in nodes.items()}).prepare()
    except CycleError as error:
        raise UserError(f"stages form a cycle, {' -> '.join(error.args[1])}; remove one of these inputs") from error
    ordered: dict[str, Node] = {}

    def add(node: Node) -> None:
        if node.name not in ordered:
            for name in node.inputs:
                add(nodes[name])
            ordered[node.name] = node

    for node in nodes.values():
        add(node)
    return ordered
