"""What is checked before any work, and by `doctor`. Each check raises `UserError`, or says what it found."""

import shutil
import socket
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from pipeline.cluster import NODE_ANSWER_SECONDS, Cluster
from pipeline.display import size
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.gpu_probe import probe_c_compiler, probe_cuda
from pipeline.manifest import library_versions
from pipeline.options import SLACK, Allocation, Capacity, Resources
from pipeline.plan import Planner, Step
from pipeline.spec import about
from pipeline.stage import SourceFile
from pipeline.store import Store

FILES_PROBED = 20
"""Of each source, spread evenly. A share that is not mounted lacks them all."""


def allocate(name: str, resources: Resources, capacity: Capacity) -> Allocation:
    """A stage's share of the cluster. Ray would wait for ever for one that cannot exist."""
    if not capacity.cpus and not capacity.grows:
        raise UserError("the cluster has no cores; add a node that has some")
    if not capacity.cpus and getattr(resources, "gpus", 0) is None:
        raise UserError(
            f"{name}: no worker node is up, so it would train on one core; wait for a node, or set "
            "resources.gpus (0 for none) and resources.workers"
        )
    share = resources.allocate(capacity)
    fewest = share.fewest or share.workers
    if capacity.grows or capacity.room(share.cpus, share.gpus) >= fewest:
        return share
    asked = f"{name}: resources ask for {fewest} x"
    if fewest * share.gpus > capacity.gpus + SLACK:
        raise UserError(f"{asked} {share.gpus:g} GPUs, but there are {capacity.gpus:g}; lower workers or gpus")
    have = f"there are {capacity.cpus:g}, and its nodes hold {capacity.room(share.cpus, share.gpus)} such workers"
    raise UserError(f"{asked} {share.cpus:g} cores, but {have}; lower workers or cpus, which may be a fraction")


def check_stages(planner: Planner, steps: Sequence[Step]) -> str:
    """What needs no cluster."""
    needed = 0
    for step in steps:
        with about(step.node.name):
            step.node.stage.preflight(planner.sources.files)
        if not step.fresh and not (step.fingerprint and planner.store.resumable(step.recipe.kind, step.fingerprint)):
            needed += step.node.stage.least_space(planner.sources.files)
    if not (store := planner.spec.store).is_local:
        return "the sources can be read"
    free = shutil.disk_usage(next(path for path in Path(store.path, "_").parents if path.exists())).free
    if free < needed:
        raise UserError(
            f"the store {store} has {size(free)} free, and this run needs more than {size(needed)}; "
            "free some space, as with `clozeline gc`, or choose another `store`"
        )
    return f"the sources can be read, and the store has {size(free)} free"


def check_tracking(planner: Planner) -> str:
    from pipeline.mlflow_writer import Writer

    spec = planner.spec
    try:
        Writer(spec, planner.store).ping()
    except Exception as error:
        raise UserError(
            f"MLflow at {spec.tracking or spec.state} does not answer ({str(error).strip()[:300]}); start it, or "
            "correct `tracking` or MLFLOW_TRACKING_URI"
        ) from None
    return f"MLflow answers at {spec.tracking or spec.state}"


def check_nodes(planner: Planner, steps: Sequence[Step], cluster: Cluster) -> str:
    files: list[SourceFile] = []
    for step in steps:
        for option in step.node.files.values():
            found = planner.sources.files(option)
            files += found[:: 1 + len(found) // FILES_PROBED]
    return probe_nodes(planner.store, files, cluster)


def probe_nodes(store: Store, files: Sequence[SourceFile], cluster: Cluster) -> str:
    place = store.probes / uuid.uuid4().hex
    place.write("driver", b"")
    try:
        reports = cluster.on_every_node(partial(_probe, place, files))
    finally:
        place.remove()
    own = _Report.here()
    for address, report in reports.items():
        for name, version in own.versions.items():
            if report.versions[name] != version:
                raise UserError(
                    f"the node {address} has {name} {report.versions[name]}, but {own.host}, which drives the run, "
                    f"has {version}; install the same versions on every node"
                )
    for requirement in map(Requirement, metadata.requires("clozeline") or ()):
        if (has := own.versions.get(requirement.name)) and not requirement.specifier.contains(has, prereleases=True):
            raise UserError(f"the cluster has {requirement.name} {has}; install {requirement} on every node")
    return f"every node sees the store and the sources, and has the same versions: {', '.join(sorted(reports))}"


def check_cuda_if_used(allocations: Iterable[Allocation], cluster: Cluster) -> None:
    """A missing compiler does not stop a run: it only makes training slower."""
    if cluster.capacity.gpus and any(allocation.gpus for allocation in allocations):
        check_cuda()


def check_cuda() -> str:
    """Ray counts a node's GPUs through NVIDIA's management library, even where torch cannot use them."""
    import ray

    from pipeline import nodes

    causes: dict[str, str | None] = {}
    with nodes.start_on_free_gpus(probe_cuda) as tasks:
        for node_id, task in tasks.items():
            try:
                causes[node_id] = ray.get(task, timeout=NODE_ANSWER_SECONDS)
            except ray.exceptions.RayError as error:
                causes[node_id] = f"the check crashed or timed out, with {type(error).__name__}"
    # Listed afterwards, so that a node that has just left is no failure.
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in nodes.list_gpu_nodes()}
    if failures := _format_failures((address, causes.get(node_id)) for node_id, address in addresses.items()):
        raise UserError(
            f"CUDA does not work on {failures}. Install a CUDA build of torch and an NVIDIA driver that supports it, "
            "with the driver's libraries on LD_LIBRARY_PATH; or set `resources.gpus: 0`"
        )
    statuses = (
        f"works on {address}" if node_id in causes else f"was not checked on {address}, whose GPUs are all in use"
        for node_id, address in addresses.items()
    )
    return f"CUDA {'; '.join(sorted(statuses))}"


def check_c_compiler(cluster: Cluster) -> str:
    from pipeline import nodes

    causes = cluster.on_every_node(probe_c_compiler)
    addresses = sorted({node["NodeManagerAddress"] for node in nodes.list_gpu_nodes()} & causes.keys())
    if failures := _format_failures((address, causes[address]) for address in addresses):
        raise UserError(
            f"there is no working C compiler on {failures}. Triton and torch.compile need one; install gcc, g++ and "
            "Python's headers, or set CC"
        )
    return f"every GPU node has a C compiler: {', '.join(addresses)}"


def _format_failures(causes_by_address: Iterable[tuple[str, str | None]]) -> str:
    """List the nodes that have a cause, with each distinct cause once. Empty if there is none."""
    addresses_by_cause: dict[str, list[str]] = {}
    for address, cause in causes_by_address:
        if cause:
            addresses_by_cause.setdefault(cause, []).append(address)
    return " and ".join(
        f"the node{'s' * (len(addresses) > 1)} {', '.join(sorted(addresses))} ({cause})"
        for cause, addresses in addresses_by_cause.items()
    )


@dataclass(frozen=True)
class _Report:
    host: str
    versions: dict[str, str]

    @classmethod
    def here(cls) -> _Report:
        """Builds may differ: a head needs no CUDA."""
        return cls(socket.gethostname(), {name: one.partition("+")[0] for name, one in library_versions().items()})


def _probe(place: Folder, files: Sequence[SourceFile]) -> _Report:
    """On a node."""
    if not place.has("driver"):
        raise UserError("it does not see the store; use `store: s3://BUCKET/PREFIX`, or a folder that all nodes mount")
    place.write(uuid.uuid4().hex, b"")
    for file in files:
        if file.filesystem.get_file_info(file.path).size != file.size:
            raise UserError(f"it does not see {file.name}; put the sources on S3, or use `clozeline submit`")
    return _Report.here()
