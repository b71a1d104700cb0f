"""GPU scheduling and the CUDA checks on real Ray. Its GPUs are logical, so CUDA really fails on them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SPEC = """
stages:
  corpus: {uses: ingest, sources: [{path: corpus.txt}]}
  vocab: {uses: vocab, corpus: corpus}
  masks: {uses: shard, corpus: corpus, vocab: vocab}
  bert: {uses: pretrain, shards: masks}
"""

pytestmark = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine where CUDA fails")


@pytest.fixture(scope="module")
def gpu_project(new_project):
    project = new_project()
    project.write("pipeline.yaml", SPEC)
    project.write("corpus.txt", "The garden brings music.")
    project.environment.pop("CUDA_VISIBLE_DEVICES", None)
    project.environment["RAY_OVERRIDE_RESOURCES"] = json.dumps({"GPU": 2})
    return project


@pytest.fixture(scope="module")
def results(gpu_project):
    driver = Path(__file__).with_name("gpu_driver.py")
    subprocess.run([sys.executable, driver], cwd=gpu_project.folder, env=gpu_project.environment, check=True)
    return json.loads((gpu_project.folder / "results.json").read_text())


def test_map_uses_every_free_gpu(results):
    assert sorted(results["two_free_gpus"]) == ["0", "1"]


def test_map_finishes_on_fewer_gpus_than_workers_and_retries_each_item(results):
    assert results["one_free_gpu"] == [0, 1, 2, 3]


def test_map_raises_the_error_of_the_first_item(results):
    assert results["user_error"] == "UserError: item 0 is invalid"


def test_item_that_always_crashes_its_actor_gives_a_user_error(results):
    assert results["repeated_crash"].startswith("UserError: scoring: a task exhausted its retries with Actor")


def test_map_leaves_no_pending_actor(results):
    assert results["leaked_actor"] is None


def test_run_names_the_node_with_broken_cuda_before_any_stage(results, gpu_project):
    assert results["run"]["status"] == 2
    assert results["run"]["stderr"].startswith("error: CUDA does not work on the node 127.0.0.1 (")
    assert not (gpu_project.folder / "runs/ingest").exists()


def test_run_without_gpus_does_not_check_cuda(results):
    assert results["cpu_only_preflight"] is None


def test_cuda_check_does_not_wait_for_a_busy_node(results):
    assert results["busy_node"] == "CUDA was not checked on 127.0.0.1, whose GPUs are all in use"


def test_doctor_names_the_node_and_the_cause(results):
    assert results["doctor"]["status"] == 2
    *_, compiler_line, error_line = results["doctor"]["stderr"].splitlines()
    assert compiler_line == "ok  every GPU node has a C compiler: 127.0.0.1"
    assert re.match(r"error: CUDA does not work on the node 127.0.0.1 \(\w+Error: .*(driver|CUDA).*\)", error_line)
