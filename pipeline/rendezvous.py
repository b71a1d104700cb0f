"""How Ray Train's workers form a process group. The driver imports this module, so it must not import torch."""

import os
import signal
from dataclasses import dataclass
from typing import Any

import psutil
import ray.train
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

from pipeline import news


@dataclass
class GroupConfig(BackendConfig):
    """Leaves the process group to `join_group`."""

    backend: str
    meeting_file: str | None
    """For one machine: torch's TCP rendezvous listens on every interface, and asks DNS."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        leader = None if backend_config.meeting_file else worker_group.execute_single(0, get_address_and_port)
        worker_group.execute(_prepare, leader)


def _prepare(leader: tuple[str, int] | None) -> None:
    """In a worker's main thread, the only one that may handle signals."""
    signal.signal(signal.SIGTERM, lambda *_: news.alarm.set())
    if leader:
        os.environ.update(MASTER_ADDR=leader[0], MASTER_PORT=str(leader[1]))
        # gloo would use the address of the host's name, which is often loopback.
        own = ray.util.get_node_ip_address()
        for interface, addresses in psutil.net_if_addrs().items():
            if any(one.address == own for one in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class NoAutoscaler(FixedScalingPolicy):
    """Ray Train would start a process to ask for nodes, and wait for it. `nodes.muster` has asked already."""

    def _send_resource_request(self) -> None:
        pass

    _maybe_send_resource_request = _cancel_resource_request = _send_resource_request


def join_group(config: GroupConfig) -> None:
    """In a worker."""
    import torch

    context = ray.train.get_context()
    rank, size, local_rank = context.get_world_rank(), context.get_world_size(), context.get_local_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank))
    os.environ.update(LOCAL_WORLD_SIZE=str(context.get_local_world_size()))
    if config.backend == "nccl":
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())  # DeepSpeed takes it for the GPU's number
    store = torch.distributed.FileStore(config.meeting_file, size) if config.meeting_file else None
    torch.distributed.init_process_group(config.backend, store=store, rank=rank, world_size=size)
