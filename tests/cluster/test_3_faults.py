"""Mistakes and faults get one clear message, and cost nothing that was finished."""

import shutil
import subprocess

from tests.cluster.rig import DASHBOARD, HEAD, S3


def test_doctor_passes_a_sound_set_up(rig, project):
    lines = project("doctor", "--address", DASHBOARD, RAY_ADDRESS="http://127.0.0.1:1").err.splitlines()
    assert all(line.startswith("ok  ") for line in lines)
    assert (
        f"ok  every node sees the store and the sources, and has the same versions: {HEAD}, {rig.node.address}" in lines
    )
    assert "ok  bert: 2 workers (cpus: 1, gpus: 0)" in lines


def test_a_wrong_token_or_address_is_refused_before_anything_is_uploaded(rig, project):
    assert "refused the token" in project.refusal("submit", RAY_AUTH_TOKEN="0" * 32)
    assert "no answer from Ray at http://127.0.0.1:1 " in project.refusal("submit", "--address=http://127.0.0.1:1")
    assert "as http://HOST:8265" in project.refusal("submit", f"--address={HEAD}:6379")
    assert rig.python(f"print(json.dumps(Folder.at('{project.store}').names()))") == []


def test_what_cannot_work_is_named_before_any_work(rig, project):
    too_many = project.refusal("submit", "--set", "bert.resources.workers=3", "--no-follow")
    assert too_many.startswith("error: bert: resources ask for 3 x 1 cores, but there are 2")
    assert "the head does not see the store" in project.refusal("submit", f"--set=store={project.folder}/runs")
    no_tracker = project.refusal("submit", "--set=tracking=http://192.0.2.1:5001")
    assert no_tracker.startswith("error: MLflow at http://192.0.2.1:5001 does not answer")
    assert not rig.python(f"print(json.dumps(Folder.at('{project.store}/TrappedIngest').names()))")

    (shared := rig.root / "shared").mkdir()
    rig.node.shell(f"mount -t tmpfs unshared {shared}")
    unshared = project.refusal("submit", f"--set=store={shared}")
    assert unshared.startswith(f"error: the node {rig.node.address}: it does not see the store")
    assert not (shared / "TrappedIngest").exists()


def test_a_node_with_another_version_is_named(rig, project):
    (other := rig.root / f"logs/{rig.node.address}/site/tokenizers-0.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: tokenizers\nVersion: 0.1\n")
    try:
        assert project.refusal("doctor").startswith(f"error: the node {rig.node.address} has tokenizers 0.1, but")
    finally:
        shutil.rmtree(other)


def test_a_lost_store_and_a_truncated_shard_lose_nothing_finished(rig, project, unbroken):
    sharding = project.trap("TrappedShard/.*output/train/")
    with project.started("submit", "masks") as command:
        sharding.catch(command)
        for node in (rig.head, rig.node):
            node.shell(f"ip route add prohibit {S3}")
        try:
            sharding.release()
            error = command.finish(2).err.splitlines()[-1]
        finally:
            for node in (rig.head, rig.node):
                node.shell(f"ip route del prohibit {S3}")
    assert error.startswith("error: masks: S3 failed (")
    assert "Traceback" not in command.err
    assert project("submit", "masks").ran == {"masks"}

    masks = project.show("masks")
    assert masks["files"] == unbroken.shown["masks"]["files"]
    shard = next(name for name in masks["files"] if name.startswith("train/"))
    rig.python(f"folder = Folder.at('{masks['path']}'); folder.write('{shard}', folder.read('{shard}')[:100])")
    refusal = project.refusal("submit", "bert", "--only")
    assert refusal.startswith(f"error: masks is stale (its stored file {shard} has another size)")


def test_a_full_disk_loses_nothing_finished(rig, project):
    (disk := rig.root / "disk").mkdir()
    rig.client.shell(f"mount -t tmpfs -o size=16k disk {disk}")
    arguments = ("run", "masks", f"--set=store={disk}/runs", "--set=corpus.sources.2.path=data/c.jsonl")
    here = {"RAY_ADDRESS": "local", "MACHINE": rig.client.address}
    assert "free, and this run needs more than" in project.refusal(*arguments, **here)

    rig.client.shell(f"mount -o remount,size=4m {disk}")
    sharding = project.trap("TrappedShard/.*output/train/")
    with project.started(*arguments, **here) as command:
        sharding.catch(command)
        rig.client.shell(f"! cat /dev/zero >{disk}/filling 2>/dev/null")
        sharding.release()
        assert command.finish(2).err.splitlines()[-1].startswith("error: masks: the disk is full")
    rig.client.shell(f"rm {disk}/filling")
    assert project(*arguments, **here).ran == {"masks"}


def test_two_runs_at_once_and_gc_beside_them_corrupt_nothing(rig, project, unbroken):
    sharding = project.trap("TrappedShard/.*output/train/")
    with project.started("submit", "masks") as one, project.started("submit", "masks") as other:
        sharding.catch(one)
        for command in (one, other):
            command.says("MLflow: ")
        # Under another seed, no stage of the spec leads to the work under way.
        assert "removed" not in project("gc", "--yes", "--set=seed=1", "--set=corpus.sources.0.path=data/c.jsonl").err
        sharding.release()
        one.finish(), other.finish()
    assert project.show("masks")["files"] == unbroken.shown["masks"]["files"]
    assert one.ran | other.ran == {"corpus", "vocab", "masks"}

    freed = project("gc", "--yes", "--set=seed=1", "--set=corpus.sources.0.path=data/c.jsonl").err
    assert "a stage's newest result" in freed


def test_no_secret_is_in_a_log_the_store_mlflow_or_a_jobs_record(rig, unbroken):
    secrets = list(rig.secrets.values())
    in_store = rig.python(
        "store = Folder.at('s3://bucket'); names = store.sizes()\n"
        f"found = [name for name in names if any(secret.encode() in store.read(name) for secret in {secrets})]\n"
        "from ray.job_submission import JobSubmissionClient\n"
        f"jobs = str(JobSubmissionClient('{DASHBOARD}').list_jobs())\n"
        "print(json.dumps([len(names), found, jobs]))"
    )
    files, found, jobs = in_store
    assert (files > 50, found) == (True, [])
    assert unbroken.job in jobs
    assert not [secret for secret in secrets if secret in jobs]
    places = [rig.root / name for name in ("logs", "mlflow.db", "artifacts", "projects")]
    search = ["grep", "--recursive", "--files-with-matches", "--devices=skip", *(f"-e{secret}" for secret in secrets)]
    searched = subprocess.run([*search, *places], capture_output=True, text=True)
    assert (searched.returncode, searched.stdout) == (1, "")
