"""Runs a function on several real gloo processes, as Ray Train would, in a fraction of the time."""

import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path

import cloudpickle

from pipeline.options import Allocation
from tests.harness import GPUS, InlineWorkers

_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = ["stages.tasks.running", "stages.pretrain", "torch._dynamo"]
_WITH_DEEPSPEED = ["stages.training.trainer", "deepspeed.runtime.zero.muon.muon_optimizer"]  # it may start CUDA
_FORKS.set_forkserver_preload(_PRELOADED + _WITH_DEEPSPEED * (not GPUS))


def _as_rank(rank, workers, gpus, folder, function):
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(workers), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update({"LOCAL_RANK": "0"} if gpus else {"LOCAL_RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""})
    torch.set_num_threads(1)
    backend = "nccl" if gpus and workers == 1 else "gloo"  # NCCL refuses workers that share a GPU
    dist.init_process_group(backend, init_method=f"file://{folder}/rendezvous", rank=rank, world_size=workers)
    try:
        outcome = cloudpickle.loads(function)()
        dist.barrier()
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = error
    Path(folder, str(rank)).write_bytes(cloudpickle.dumps(outcome))
    os._exit(0)  # closing its sockets frees any worker that still waits for this one


class GlooWorkers(InlineWorkers):
    def __init__(self, workers=1, gpus=GPUS):
        self.allocation = Allocation(workers, cpus=1, gpus=gpus)

    def together(self, function):
        workers, pickled = self.allocation.workers, cloudpickle.dumps(function)
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                _FORKS.Process(
                    target=_as_rank, args=(rank, workers, self.allocation.gpus, folder, pickled), daemon=True
                )
                for rank in range(workers)
            ]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
            outcomes = [cloudpickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(workers)]
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes[0]
