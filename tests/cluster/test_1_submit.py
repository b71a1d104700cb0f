"""A submitted run on two nodes that share no disk."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from stages.ingest import Ingest
from stages.pretrain import Pretrain
from stages.vocab import Vocab
from tests.cluster.project import MODEL, SPLIT, STAGES, STEPS, write_data
from tests.cluster.rig import HEAD
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.toy import shards_of
from tests.training import weights


def test_the_job_outlives_its_client(unbroken):
    assert unbroken.first.process.returncode < 0
    assert unbroken.running["state"] == "running"
    assert unbroken.log.ran == set(STAGES)
    status = json.loads(unbroken.project("status", unbroken.job, "--json").out)
    assert (status["state"], status["exit_status"]) == ("succeeded", 0)


def test_the_link_leads_to_the_parent_run_at_the_clients_own_address(rig, unbroken):
    experiment, run = re.search(
        r"MLflow: http://127.0.0.1:5000/#/experiments/(\d+)/runs/(\w+)", unbroken.first.err
    ).groups()
    parent, *children = rig.runs("unbroken")[: 1 + len(STAGES)]
    assert (parent["info"]["experiment_id"], parent["info"]["run_id"]) == (experiment, run)
    assert sorted(child["info"]["run_name"] for child in children) == sorted(STAGES)
    assert {one["info"]["status"] for one in [parent, *children]} == {"FINISHED"}


def test_a_worker_on_each_node_reaches_the_loss_of_a_single_one(rig, unbroken, tmp_path):
    machines = [event.split()[0] for event in unbroken.events if event.endswith(f" step {STEPS}")]
    assert sorted(machines) == [HEAD] * 2 + [rig.machines[2].address] * 2  # for `bert`, and for `xlnet`

    sources = [{"path": path, "text": "text"} for path in write_data(tmp_path)]
    inputs = {"corpus": run_stage(Ingest(sources=sources, split=SPLIT), tmp_path / "corpus")}
    inputs["vocab"] = run_stage(Vocab(corpus="corpus"), tmp_path / "vocab", **inputs)
    masks = shards_of(tmp_path / "masks", inputs, length=32)
    alone = run_stage(Pretrain(shards="masks", **MODEL), tmp_path / "bert", workers=GlooWorkers(1), masks=masks)
    print("loss", alone.result.metrics["loss"], unbroken.shown["bert"]["metrics"]["loss"])
    assert unbroken.shown["bert"]["metrics"]["loss"] == pytest.approx(alone.result.metrics["loss"], abs=1e-4)
    torch.testing.assert_close(unbroken.project.weights("bert"), weights(alone), rtol=0, atol=1e-3)


def test_training_goes_on_while_mlflow_is_frozen_and_every_step_arrives_once(rig, unbroken):
    assert "bert: done" in unbroken.during_outage
    for stage in ("bert", "xlnet"):
        assert rig.steps(unbroken.shown[stage]["mlflow_run_id"], "train_loss") == list(range(1, STEPS + 1))


def test_the_client_reads_the_store(unbroken):
    assert {step["state"] for step in json.loads(unbroken.project("plan", "--json").out)} == {"fresh"}
    assert unbroken.shown["bert"]["path"].startswith("s3://bucket/unbroken/")
    assert "train document 1" in unbroken.project("inspect", "corpus").out


def test_submitting_again_reuses_everything_and_one_stage_can_be_rerun(unbroken):
    again = unbroken.again
    assert (again.ran, again.err.count(" reused ")) == (set(), len(STAGES))
    assert unbroken.project("submit", "masks", "--force", "--only").ran == {"masks"}
    rerun = unbroken.project.show("masks")
    assert rerun["digest"] == unbroken.shown["masks"]["digest"]
    assert rerun["path"] != unbroken.shown["masks"]["path"]


def test_only_the_sources_and_clozelines_own_code_are_uploaded(rig, unbroken):
    assert len(rig.python("print(json.dumps(Folder.at('s3://bucket/unbroken/_sources').names()))")) == 4
    code, *_ = (rig.root / f"logs/{HEAD}").glob("session_2*/runtime_resources/working_dir_files/*[0-9a-f]")
    assert sorted(path.name.partition("-")[0] for path in code.iterdir()) == ["clozeline", "pipeline", "stages"]


def test_a_job_answers_a_large_file_from_the_client_into_s3(rig, project):
    stages = {"model": {"uses": "toy.py:Join", "resources": {"workers": 2, "cpus": 1}}}
    (project.folder / "pipeline.yaml").write_text(json.dumps({"store": project.store, "stages": stages}))
    shutil.copy(Path(__file__).parents[1] / "pipeline/toy_stages.py", project.folder / "toy.py")
    rows = (json.dumps({"question": str(number), "context": "好"}) for number in range(5000))
    (project.folder / "in.jsonl").write_text("\n".join(rows))
    project("submit")
    assert project.show("model")["mlflow_model"]
    project("predict", "model", "--input", "in.jsonl", "--output", "s3://bucket/answers/out.jsonl")
    assert json.loads(project("status", "--json").out)[-1]["stages"] == "predict model"
    answers = rig.python("print(json.dumps(Folder.at('s3://bucket/answers').read('out.jsonl').decode()))")
    assert [json.loads(line)["joined"] for line in answers.splitlines()] == [f"{number}+好" for number in range(5000)]
