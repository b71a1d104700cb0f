"""What `submit` sends: Clozeline's code through Ray, and the user's spec, stages and sources through the store."""

import importlib.util
import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from pipeline import mlflow_home, registry
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.lease import Lease
from pipeline.options import Files
from pipeline.project_modules import list_clozeline_packages
from pipeline.redact import redact
from pipeline.sources import Sources, is_local
from pipeline.spec import Node, Spec, about, parse_spec
from pipeline.store import Store
from pipeline.uploads import Upload, bundled, send


class Request(BaseModel):
    """The arguments of `run`."""

    targets: Sequence[str] = ()
    force: bool = False
    only: bool = False
    doctor: bool = False


class Shipment(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    request: Request
    project_id: str
    file: Path
    text: bytes
    overrides: Sequence[str]
    stage_files: dict[Path, registry.StageSource]
    uploads: list[tuple[Files, list[Upload]]]
    tracking: str
    """The client's, for nodes that name none."""

    def spec(self, store: Folder, state: Path) -> Spec:
        """On the head, which has none of the project's files."""
        registry.shipped.update(self.stage_files)
        spec = parse_spec(self.text, self.file, self.overrides)
        uploads = {(option.path, option.package): files for option, files in self.uploads}
        return replace(
            spec,
            store=store,
            state=state,
            tracking=spec.tracking or self.tracking,
            uploads=uploads,
            client_project_id=self.project_id,
        )


def check_store_is_shared(spec: Spec) -> None:
    if "://" not in spec.store_as_written and not Path(spec.store_as_written).is_absolute():
        raise UserError(
            f"the store '{spec.store_as_written}' is a folder of this machine, which the nodes do not share; "
            "use `store: s3://BUCKET/PREFIX`, or the absolute path of a folder that they and this machine all mount"
        )


def check_can_ship(spec: Spec, text: bytes, overrides: Sequence[str]) -> None:
    check_store_is_shared(spec)
    if not mlflow_home.is_server(spec):
        raise UserError(
            "a submitted run needs an MLflow server; set `tracking: http://HOST:PORT` or MLFLOW_TRACKING_URI"
        )
    check_no_credential([*text.decode(errors="replace").splitlines(), *overrides])


def check_no_credential(lines: Sequence[str]) -> None:
    for line in lines:
        if redact(line) != line:
            raise UserError(
                f"`{line.strip()}` holds a credential, and a submitted spec is stored; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, on the nodes instead"
            )


def pack(spec: Spec, file: Path, overrides: Sequence[str], request: Request) -> Shipment:
    """Checks all that can be checked here, then copies the local sources that the store lacks."""
    text = file.read_bytes()
    check_can_ship(spec, text, overrides)
    nodes = spec.needed_by(request.targets)
    sources = Sources(spec.folder, spec.state, spec.store)
    uploads = local_sources(nodes, sources)
    for node in nodes:
        if all(map(is_local, node.files.values())):  # this machine may have no right to read the others
            with about(node.name):
                node.stage.preflight(sources.files)
    store = Store(spec.store)
    with Lease(store.leases):  # or `gc` would take the copies, which no job reads yet
        for option, files in uploads:
            send(zip(files, (file.path for file in sources.files(option)), strict=True), store.uploads)
    kinds = [node.kind for node in spec.nodes.values()]
    return Shipment(
        request=request,
        project_id=spec.project_id,
        file=spec.folder / file.name,
        text=text,
        overrides=overrides,
        stage_files={kind.path: kind.source for kind in kinds if kind.path and kind.source},
        uploads=uploads,
        tracking=mlflow_home.public_address(spec),
    )


def local_sources(nodes: Sequence[Node], sources: Sources) -> list[tuple[Files, list[Upload]]]:
    found = []
    for node in nodes:
        with about(node.name):
            for option in filter(is_local, node.files.values()):
                hashes = sources.hashes(option)
                files = [Upload(file.name, file.size, hashes[file.name]) for file in sources.files(option)]
                found.append((Files(path=option.path, package=option.package), bundled(files)))
    return found


def stage_code(folder: Path) -> None:
    """Lays out this Clozeline's packages and metadata, which take the place of any that the nodes have."""
    distribution = metadata.distribution("clozeline")
    for package in list_clozeline_packages():
        found = importlib.util.find_spec(package)
        assert found
        assert found.origin
        shutil.copytree(Path(found.origin).parent, folder / package, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    (info := folder / f"clozeline-{distribution.version}.dist-info").mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (info / name).write_text(distribution.read_text(name) or "", encoding="utf-8")
