"""Finds a stage's class: among the installed entry points, or in a user's own file."""

import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from pipeline.errors import UserError, nearest
from pipeline.hashing import hash_data
from pipeline.project_modules import (
    STAGE_PACKAGE,
    ProjectModule,
    find_project_modules,
    has_edited_module,
    register_modules,
    registered_modules,
    unregister_modules,
)
from pipeline.stage import Stage

GROUP = "clozeline.stages"

user_modules: dict[str, tuple[str, bytes]] = {}
"""The path and source of each user's file, by its private module name. Workers get these in place of an import path."""
shipped: dict[Path, StageSource] = {}
"""The users' files that came with a submitted job, by their path on the client."""
_loaded_project: Path | None = None


@dataclass(frozen=True)
class StageSource:
    """A custom stage's file, and the project's modules that it imports."""

    content: bytes
    modules: dict[str, ProjectModule]

    def compute_hash(self) -> str:
        if not self.modules:  # as in stored fingerprints
            return hash_data(self.content.hex())
        return hash_data([self.content.hex(), {name: module.source for name, module in self.modules.items()}])


@dataclass(frozen=True)
class Kind:
    name: str
    stage_class: type[Stage]
    code: str | None = None
    """The hash of `source`."""
    source: StageSource | None = None
    path: Path | None = None


def find_kind(uses: str, folder: Path) -> Kind:
    if ":" in uses or uses.endswith(".py"):
        return _from_file(uses, folder)
    return installed_kind(uses)


def installed_kind(uses: str) -> Kind:
    if uses not in _installed().names:
        raise UserError(f"unknown stage kind '{uses}'; {nearest(uses, _installed().names)}")
    return Kind(uses, _installed()[uses].load())


@cache
def _installed() -> metadata.EntryPoints:
    return metadata.entry_points(group=GROUP)


def _from_file(uses: str, folder: Path) -> Kind:
    file, _, name = uses.rpartition(":")
    if not file:
        raise UserError(f"name the class too, as in `uses: {uses}:MyStage`")
    path = folder / file
    if path in shipped:
        return kind_in(shipped[path], file, name, folder)
    if not path.is_file():
        raise UserError(f"there is no file {path}; `uses` takes FILE.py:CLASS, with FILE relative to the spec")
    stage_source = _read_stage_source(path, folder)
    kind = kind_in(stage_source, file, name, folder)
    # A file that extends `sys.path` as it loads makes more of its imports resolvable.
    extended_source = _read_stage_source(path, folder)
    return kind if extended_source == stage_source else kind_in(extended_source, file, name, folder)


def _read_stage_source(path: Path, project_directory: Path) -> StageSource:
    content = path.read_bytes()
    return StageSource(content, find_project_modules(content, path, project_directory))


def unload_outdated_code(project_directory: Path) -> None:
    """Call before a spec is read: this process may have imported another project's modules, or ones since edited."""
    global _loaded_project
    if registered_modules and (project_directory != _loaded_project or has_edited_module()):
        unregister_modules()
        user_modules.clear()
    _loaded_project = project_directory


def kind_in(source: StageSource, file: str, name: str, folder: Path = Path()) -> Kind:
    path = str(folder / file)
    code = source.compute_hash()
    private = f"_clozeline_user_{hash_data([path, code])}"
    register_modules({key.replace(STAGE_PACKAGE, private, 1): module for key, module in source.modules.items()})
    try:
        load_modules({private: (path, source.content)})
    except Exception as error:
        lines = [f", line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__) if frame[0] == path]
        raise UserError(f"{file}{''.join(lines[-1:])} fails to load: {type(error).__name__}: {error}") from error
    classes = {
        key: value
        for key, value in vars(sys.modules[private]).items()
        if isinstance(value, type) and issubclass(value, Stage) and value is not Stage
    }
    if name not in classes:
        raise UserError(f"{file} has no subclass of pipeline.stage.Stage named '{name}'; {nearest(name, classes)}")
    return Kind(name, classes[name], code, source, folder / file)


def load_modules(modules: Mapping[str, tuple[str, bytes]]) -> None:
    for name, (path, source) in modules.items():
        if name not in user_modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = path
            module.__path__ = []  # a package, for its relative imports
            module.__package__ = name
            exec(compile(source, path, "exec"), vars(module))
            user_modules[name] = (path, source)
