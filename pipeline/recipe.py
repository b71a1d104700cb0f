"""What decides a stage's result, its fingerprint, and how two recipes differ."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from pipeline.hashing import hash_data
from pipeline.options import Files
from pipeline.redact import redact
from pipeline.settings import Reference
from pipeline.sources import Sources
from pipeline.spec import Node


class Recipe(BaseModel):
    kind: str
    version: int
    code: str | None
    seed: int | None
    options: dict[str, Any]
    """Those that differ from their default, by dotted key."""
    inputs: dict[str, str | None]
    """The digest behind each option that names a stage; None while that stage has yet to run."""
    files: dict[str, str]
    """The digest behind each option that names files."""
    defaults: dict[str, Any]
    """The other options. They only explain changes, so that a new option makes nothing stale."""

    @property
    def fingerprint(self) -> str:
        return hash_data(self.model_dump(exclude={"defaults"}))


def recipe_of(node: Node, seed: int, sources: Sources, digests: Mapping[str, str]) -> Recipe:
    plain = [one for one in node.settings if not isinstance(one.value, Reference | Files)]
    return Recipe(
        kind=node.kind.name,
        version=node.stage.version,
        code=node.kind.code,
        seed=seed if node.stage.seeded else None,
        options={one.key: one.value for one in plain if not one.is_default},
        inputs={key: digests.get(reference.name) for key, reference in node.references.items()},
        files={key: sources.digest(option) for key, option in node.files.items()},
        defaults={one.key: one.value for one in plain if one.is_default},
    )


def changes(old: Recipe, new: Recipe, code_label: str, input_names: Mapping[str, str]) -> Iterator[str]:
    """In words, all but the changes to files. `input_names` has the stage that each option names, where known."""
    if old.kind != new.kind:
        yield f"uses {old.kind} -> {new.kind}"
        return
    if old.version != new.version:
        yield f"version {old.version} -> {new.version}"
    if old.code != new.code:
        yield f"{code_label} changed"
    if old.seed != new.seed:
        yield f"seed {old.seed} -> {new.seed}"
    before, after = old.defaults | old.options, redact(new.defaults | new.options)
    for key in old.options | new.options:
        if before.get(key) != after.get(key):
            yield f"{key.rstrip('.')} {_shown(before.get(key))} -> {_shown(after.get(key))}"
    for key, digest in new.inputs.items():
        if digest and digest != old.inputs.get(key):
            yield f"input {input_names.get(key, key)} {'changed' if key in old.inputs else 'added'}"
    for key in sorted((old.inputs.keys() - new.inputs.keys()) | (old.files.keys() - new.files.keys())):
        yield f"{key} removed"


def file_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """How two lists of files, as hashes by name, differ."""
    return [
        *(f"{name} changed" for name in new if old.get(name, new[name]) != new[name]),
        *(f"{name} added" for name in new if name not in old),
        *(f"{name} removed" for name in old if name not in new),
    ]


def _shown(value: Any) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
