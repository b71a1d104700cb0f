"""The project's own modules that a custom stage imports: found by reading its source, and imported from memory.

So the code that is fingerprinted is the code that runs, on the driver and on nodes that have none of the files.
"""

import ast
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from pipeline.errors import UserError

STAGE_PACKAGE = "__stage__"
"""The package of a stage file's relative imports, until the file is loaded under its private name."""
SOURCE_ENCODING = "latin-1"
"""One character for each byte, so that a source in any encoding survives JSON."""


@dataclass(frozen=True)
class ProjectModule:
    path: str
    """Its file, or the directory of a namespace package."""
    source: str
    search_locations: tuple[str, ...] | None
    """A package's `__path__`; None for a plain module."""


registered_modules: dict[str, ProjectModule] = {}


@cache
def list_clozeline_packages() -> frozenset[str]:
    return frozenset(point.module.partition(".")[0] for point in metadata.distribution("clozeline").entry_points)


def find_project_modules(source: bytes, stage_file: Path, project_directory: Path) -> dict[str, ProjectModule]:
    """Return the project's modules that `source` imports, directly or not, by name. Nothing is executed."""
    directories = [stage_file.parent, project_directory]
    modules: dict[str, ProjectModule] = {}
    package_directories: dict[str, Sequence[str]] = {STAGE_PACKAGE: [str(stage_file.parent)]}
    visited = {STAGE_PACKAGE}
    pending = list(_list_imports(source, STAGE_PACKAGE))
    while pending:
        name = pending.pop(0)  # in order, since a package is listed before its submodules
        if name in visited:
            continue
        visited.add(name)
        parent = name.rpartition(".")[0]
        if parent:
            spec = _find_in_directories(name, package_directories.get(parent, ()))
            is_on_path = parent in modules and bool(modules[parent].search_locations)
        else:
            spec, is_on_path = _find_top_level(name, directories)
        if spec is None:
            continue
        content = Path(spec.origin).read_bytes() if spec.origin else b""
        search_locations = None
        if spec.submodule_search_locations is not None:
            package_directories[name] = list(spec.submodule_search_locations)
            # Off the import path, a submodule that was not found here must fail to import, not run unfingerprinted.
            search_locations = tuple(package_directories[name]) if is_on_path else ()
        path = spec.origin or package_directories[name][0]
        modules[name] = ProjectModule(path, content.decode(SOURCE_ENCODING), search_locations)
        pending += _list_imports(content, parent if search_locations is None else name)
    return modules


@lru_cache(maxsize=256)  # a spec may use one file for many stages
def _list_imports(source: bytes, package: str) -> tuple[str, ...]:
    return tuple(_iterate_imports(source, package))


def _iterate_imports(source: bytes, package: str) -> Iterator[str]:
    """Yield each name that `source` may import, after its parent packages."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # importing the module reports it
        return
    for node in ast.walk(tree):
        names = []
        match node:
            case ast.Import():
                names = [alias.name for alias in node.names]
            case ast.ImportFrom():
                base = "." * node.level + (f"{node.module}." if node.module else "")
                names = [base + alias.name for alias in node.names]
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names = [name]
        for name in names:
            try:
                parts = resolve_name(name, package).split(".")
            except ImportError:  # beyond the top-level package; importing the module reports it
                continue
            yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _find_top_level(name: str, directories: Sequence[Path]) -> tuple[ModuleSpec | None, bool]:
    """Return the module if it is the project's, and whether it is on the import path. An installed one hides it."""
    if not name or name in sys.stdlib_module_names or name in list_clozeline_packages():
        return None, False
    finders = (finder for finder in sys.meta_path if not isinstance(finder, _Importer))
    spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    if spec is None:
        return _find_in_directories(name, [str(directory) for directory in directories]), False
    locations = list(spec.submodule_search_locations or filter(None, [spec.origin]))
    is_source = spec.origin is None or spec.origin.endswith(".py")
    if is_source and locations and all(_is_project_root(Path(path).parent, directories) for path in locations):
        return spec, True
    return None, False


def _is_project_root(root: Path, directories: Sequence[Path]) -> bool:
    """Return whether `root` is in the project or on PYTHONPATH, and holds no installed distribution."""
    root = root.resolve()
    python_path = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    is_in_project = any(root.is_relative_to(directory.resolve()) for directory in directories)
    return (is_in_project or root in python_path) and not any(root.glob("*.dist-info"))


def _find_in_directories(name: str, directories: Sequence[str]) -> ModuleSpec | None:
    specs = [FileFinder(directory, (SourceFileLoader, [".py"])).find_spec(name) for directory in directories]
    # As in Python's own search, a file or a regular package comes before a namespace package.
    return min(filter(None, specs), key=lambda spec: spec.origin is None, default=None)


def register_modules(modules: Mapping[str, ProjectModule]) -> None:
    """Make `modules` importable by name in this process."""
    for name, module in modules.items():
        registered = registered_modules.setdefault(name, module)
        if registered.source != module.source:
            raise UserError(
                f"{registered.path} and {module.path} differ, but are both imported as `{name}` in one process; "
                "rename one, or use a relative import in each stage file"
            )
    if modules and not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())


def has_edited_module() -> bool:
    """Return whether the file of a registered module has changed or gone since it was read."""
    for module in registered_modules.values():
        path = Path(module.path)
        if not path.is_dir() and (not path.is_file() or path.read_bytes() != module.source.encode(SOURCE_ENCODING)):
            return True
    return False


def unregister_modules() -> None:
    for name in registered_modules:
        sys.modules.pop(name, None)
    registered_modules.clear()


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (module := registered_modules.get(fullname)) is None:
            return None
        spec = ModuleSpec(fullname, self, origin=module.path)
        spec.has_location = True
        if module.search_locations is not None:
            spec.submodule_search_locations = list(module.search_locations)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        registered = registered_modules[module.__name__]
        exec(compile(registered.source.encode(SOURCE_ENCODING), registered.path, "exec"), vars(module))
