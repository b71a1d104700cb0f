"""The nodes of the Ray cluster: what they hold, which are going away, and the wait for enough of them."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import ray
from ray._private.state import state
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pipeline import news
from pipeline.errors import Saved, UserError
from pipeline.news import StageReporter
from pipeline.options import Allocation, Capacity

SETTLE_SECONDS, AUTOSCALER_SECONDS = 3, 120
"""How long a range of workers holds out for its most, on a fixed cluster and on one that can grow."""
GROUP_LABEL = "ray.io/node-group"
"""KubeRay and Ray's VM launcher set it. Their autoscalers do not publish their limits."""
NODE_ID_LABEL = "ray.io/node-id"
GPU_RESERVATION_TIMEOUT_SECONDS = 5


def ray_quantity(amount: float) -> float:
    """Ray takes a whole number or a fraction of one, to four places. Rounding down keeps the sum within bounds."""
    return int(amount) or int(amount * 10_000) / 10_000


def bundle(allocation: Allocation) -> dict[str, float]:
    return {"CPU": ray_quantity(allocation.cpus), "GPU": ray_quantity(allocation.gpus)}


def leaving() -> list[str]:
    """The nodes that have had SIGTERM, or a notice of preemption."""
    return list(state.get_draining_nodes())


def staying() -> list[dict]:
    gone = leaving()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in gone]


def capacity() -> Capacity:
    nodes = staying()
    return Capacity(_shapes(node["Resources"] for node in nodes), any(GROUP_LABEL in node["Labels"] for node in nodes))


def free_room(allocation: Allocation) -> int:
    gone = leaving()
    free = (resources for node, resources in state.available_resources_per_node().items() if node not in gone)
    return Capacity(_shapes(free)).room(allocation.cpus, allocation.gpus)


def _shapes(nodes: Iterable[dict[str, float]]) -> tuple[tuple[float, float], ...]:
    return tuple((node.get("CPU", 0), node.get("GPU", 0)) for node in nodes)


@contextmanager
def reservation(allocation: Allocation, workers: int) -> Iterator[PlacementGroup]:
    """While it is unmet, it is also what tells an autoscaler to add nodes."""
    group = placement_group([bundle(allocation)] * workers)
    try:
        yield group
    finally:
        remove_placement_group(group)


def list_gpu_nodes() -> list[dict]:
    return [node for node in staying() if node["Resources"].get("GPU")]


@contextmanager
def start_on_free_gpus(function: Callable[[], object]) -> Iterator[dict[str, ray.ObjectRef]]:
    """Start `function` on each GPU node, in a task that holds the node's free GPUs. Yields the tasks by node id.

    A node whose GPUs are all in use gets no task. The placement group detects that, where a task would stay pending.
    """
    available = state.available_resources_per_node()
    # A process cannot release its CUDA context, so it exits after one call.
    remote_function = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(function)
    tasks = {}
    with ExitStack() as stack:
        for node in list_gpu_nodes():
            node_id = node["NodeID"]
            free_resources = available.get(node_id, node["Resources"])  # a new node may not have reported yet
            if not (gpu_count := ray_quantity(free_resources.get("GPU", 0))):
                continue
            group = placement_group([{"GPU": gpu_count}], bundle_label_selector=[{NODE_ID_LABEL: node_id}])
            stack.callback(remove_placement_group, group)
            if group.wait(GPU_RESERVATION_TIMEOUT_SECONDS):
                strategy = PlacementGroupSchedulingStrategy(group)
                tasks[node_id] = remote_function.options(num_gpus=gpu_count, scheduling_strategy=strategy).remote()
        yield tasks


class Patience:
    """Runs out once the cluster has been too small for `wait_minutes`. One that is merely busy is waited for."""

    def __init__(self, allocation: Allocation, fewest: int, reporter: StageReporter) -> None:
        self._allocation, self._fewest, self._reporter = allocation, fewest, reporter
        self._since: float | None = None

    def check(self) -> None:
        share = self._allocation
        if (room := capacity().room(share.cpus, share.gpus)) >= self._fewest:
            self._since = None
            return
        lack = f"the cluster has room for {room} of {share.describe(self._fewest)}"
        if self._since is None:
            self._since = time.monotonic()
            self._reporter.notice(f"{lack}; waiting up to {share.wait_minutes:g} minutes for nodes")
        elif time.monotonic() - self._since > 60 * share.wait_minutes:
            raise UserError(
                f"after {share.wait_minutes:g} minutes {lack}. Add nodes, give `workers` a range such as "
                f"[1, {max(2, share.workers)}], or raise `resources.wait_minutes`. The next run resumes the saved work"
            )


def muster(allocation: Allocation, reporter: StageReporter) -> int:
    """How many workers can start. Ray lists a dead node for a while, so only a reservation shows that."""
    fewest = allocation.fewest or allocation.workers
    patience = Patience(allocation, fewest, reporter)
    settled = time.monotonic() + (AUTOSCALER_SECONDS if capacity().grows else SETTLE_SECONDS)
    with reservation(allocation, allocation.workers) as whole:
        while not whole.wait(1):
            if news.alarm.is_set():
                raise Saved
            patience.check()
            if time.monotonic() > settled and fewest <= (workers := free_room(allocation)) < allocation.workers:
                with reservation(allocation, workers) as part:
                    if part.wait(5):
                        return workers
    return allocation.workers
