"""Runs the scenarios of `test_logical_gpus.py` on one embedded Ray with two logical GPUs, and writes their results.

It is a separate process because `cluster.connect` may be called only once in each.
"""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pipeline import cluster, preflight
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.journal import Journal
from pipeline.options import Allocation
from pipeline.store import Attempt

TIMEOUT_SECONDS = 120
TWO_GPU_WORKERS = Allocation(workers=2, cpus=0.1, gpus=1, fewest=1)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


def get_gpu_id(directory, index):
    """Items 0 and 1 wait for each other, so they finish only if two workers run at once."""
    (directory / f"started-{index}").touch()
    wait_until(lambda: all((directory / f"started-{other}").exists() for other in (0, 1)))
    return os.environ["CUDA_VISIBLE_DEVICES"]


def crash_once_for_each_item(directory, index):
    if not (marker := directory / f"crashed-{index}").exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return index


def crash_always(_):
    os.kill(os.getpid(), signal.SIGKILL)


def raise_user_error(index):
    raise UserError(f"item {index} is invalid")


def capture_result(function):
    """The return value, or the type and message of the error. A call that hangs gives `TimeoutError`."""
    try:
        return ThreadPoolExecutor().submit(function).result(TIMEOUT_SECONDS)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def run_scenarios(directory, connected):
    import ray
    from ray.util import placement_group, remove_placement_group

    def run_command(name):
        command = [sys.executable, "-m", "pipeline", name, "--address", ray.get_runtime_context().gcs_address]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
        return {"status": process.returncode, "stderr": process.stderr}

    def run_map(function, item_count):
        journal = Journal(Attempt(Folder.at(directory), "attempt"), [], None)
        workers = connected.workers(TWO_GPU_WORKERS, connected.reporter("stage", print), journal, runs_network=False)
        return capture_result(lambda: list(workers.map(function, range(item_count), "scoring")))

    def wait_for_free_gpus(gpu_count):
        wait_until(lambda: ray.available_resources().get("GPU", 0) == gpu_count)

    def reserve_gpu():
        group = placement_group([{"GPU": 1}])
        assert group.wait(TIMEOUT_SECONDS)
        return group

    results = {"doctor": run_command("doctor")}
    wait_for_free_gpus(2)
    results["run"] = run_command("run")
    results["cpu_only_preflight"] = capture_result(lambda: preflight.check_cuda_if_used([Allocation(1, 1)], connected))

    results["two_free_gpus"] = run_map(partial(get_gpu_id, directory), 2)
    groups = [reserve_gpu()]
    results["one_free_gpu"] = run_map(partial(crash_once_for_each_item, directory), 4)
    results["user_error"] = run_map(raise_user_error, 2)
    results["repeated_crash"] = run_map(crash_always, 1)

    groups.append(reserve_gpu())
    wait_for_free_gpus(0)
    results["busy_node"] = capture_result(preflight.check_cuda)
    for group in groups:
        remove_placement_group(group)
    results["leaked_actor"] = capture_result(lambda: wait_for_free_gpus(2))
    return results


if __name__ == "__main__":
    project_directory = Path.cwd()
    with cluster.connect(None) as connection:
        (project_directory / "results.json").write_text(json.dumps(run_scenarios(project_directory, connection)))
    os._exit(0)
