"""The commands that go through a cluster's Jobs API: `submit`, `status`, `logs` and `stop`."""

import json
import os
import re
import shlex
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import typer
from ray.job_submission import JobDetails
from rich import box
from rich.table import Table

from pipeline import mlflow_home
from pipeline.commands.run import check_arguments, send_unsent
from pipeline.display import LINK, duration, make_console, say
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.jobs import PREFIX, Jobs, exit_status
from pipeline.runner import SAVE_SECONDS
from pipeline.shipment import Request, check_no_credential, check_store_is_shared, pack, stage_code
from pipeline.spec import Spec
from pipeline.store import Store

STOP_SECONDS = SAVE_SECONDS + 40
"""Between Ray's SIGTERM and its SIGKILL: for a checkpoint, and then for MLflow. Ray's own default is 3."""
RESUME = "Submitting again resumes the saved work; leave out --force."


def submit(spec: Spec, file: Path, overrides: Sequence[str], request: Request, address: str, follow: bool) -> None:
    check_arguments(request.targets, request.only)
    jobs, store = Jobs(address), Store(spec.store)
    shipment = pack(spec, file, overrides, request)
    _release_leases(jobs, store)
    job_id = _new_id()
    store.shipments.write(job_id, shipment.model_dump_json().encode())
    _start(jobs, spec, job_id, ["job"], "doctor" if request.doctor else " ".join(request.targets) or "all")
    if not request.doctor:
        print(job_id, flush=True)
    _print_log(jobs, job_id, shipment.tracking, follow=True, until=None if follow else LINK)


def submitter(spec: Spec, address: str) -> Callable[[Sequence[str], str], None]:
    """Checks now that a job can be started. The function runs a hidden command as one, and follows it to its end."""
    check_store_is_shared(spec)
    check_no_credential([spec.store_as_written])
    jobs = Jobs(address)
    _release_leases(jobs, Store(spec.store))

    def run(command: Sequence[str], title: str) -> None:
        _start(jobs, spec, job_id := _new_id(), command, title)
        print(job_id, flush=True)
        _print_log(jobs, job_id, None, follow=True, advice="The same command again resumes the saved work.")

    return run


def _new_id() -> str:
    return PREFIX + uuid.uuid4().hex[:12]


def _start(jobs: Jobs, spec: Spec, job_id: str, command: Sequence[str], title: str) -> None:
    tracking = mlflow_home.public_address(spec) if mlflow_home.is_server(spec) else ""
    with tempfile.TemporaryDirectory() as code:
        stage_code(Path(code))
        jobs.submit_job(
            entrypoint=f"exec python -m pipeline {shlex.join([*command, spec.store_as_written, job_id])}",
            submission_id=job_id,
            runtime_env={"working_dir": code, "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}},
            metadata={
                "name": spec.name,
                "project_id": spec.project_id,
                "store": spec.store_as_written,
                "tracking": tracking,
                "stages": title,
            },
        )


def _release_leases(jobs: Jobs, store: Store) -> None:
    """A job's lease has its id. That of a killed one would hold its work for minutes yet."""
    leases = store.leases.names()
    for job in jobs.ours():
        if job.status.is_terminal() and (name := f"{job.submission_id}.json") in leases:
            store.leases.delete(name)


def _print_log(
    jobs: Jobs, job_id: str, tracking: str | None, follow: bool, until: str | None = None, advice: str = RESUME
) -> None:
    console = make_console()
    try:
        for line in jobs.lines(job_id, follow):
            if re.search(r"job_manager\.py:\d+ -- |^Running entrypoint for job ", line):  # Ray's own
                continue
            if line.startswith(LINK) and tracking:  # the nodes may know the server by another name
                line = f"{LINK}{tracking}/{''.join(line.partition('#')[1:])}"
            say(console, line)
            if until and line.startswith(until):
                say(console, f"`clozeline logs --follow {job_id}` follows the job.")
                return
    except KeyboardInterrupt:
        say(console, f"\nThe job goes on. `clozeline stop {job_id}` stops it.")
        raise typer.Exit(130) from None
    if follow and (status := exit_status(job := jobs.get_job_info(job_id))):
        if status == 1:
            reason = (job.message or "").partition(", last available logs")[0].strip().rstrip(".")
            say(console, f"The job failed: {reason}. {advice}")
        raise typer.Exit(status)


def _choose(jobs: Jobs, job_id: str | None, load: Callable[[], Spec], running: bool = False) -> JobDetails:
    if job_id:
        return jobs.find(job_id)
    spec = load()
    wanted = {"name": spec.name, "store": spec.store_as_written}
    found = [
        job
        for job in jobs.ours()
        if wanted.items() <= (job.metadata or {}).items()
        and (job.metadata or {}).get("project_id", spec.project_id) == spec.project_id
    ]
    if not found:
        raise UserError(
            f"the cluster has no job of '{spec.name}' from this project; `clozeline status` lists every job's id"
        )
    live = [job for job in found if not job.status.is_terminal()]
    if running and len(live) > 1:
        raise UserError(f"several jobs are running; name one of {', '.join(str(job.submission_id) for job in live)}")
    return (live or found)[-1]


def _tracking(job: JobDetails) -> str:
    return (job.metadata or {})["tracking"]


def status(address: str, job_id: str | None, as_json: bool) -> None:
    jobs = Jobs(address)
    rows: list[dict[str, Any]] = [
        {
            "job": job.submission_id,
            **{key: (job.metadata or {})[key] for key in ("name", "stages")},
            "state": job.status.value.lower(),
            "started": datetime.fromtimestamp((job.start_time or 0) // 1000).astimezone().isoformat(),
            "seconds": round(((job.end_time or time.time() * 1000) - (job.start_time or 0)) / 1000),
            "exit_status": exit_status(job) if job.status.is_terminal() else None,
        }
        for job in ([jobs.find(job_id)] if job_id else jobs.ours())
    ]
    if as_json:
        print(json.dumps(rows[0] if job_id else rows, indent=2, ensure_ascii=False))
        return
    columns = ("job", "name", "stages", "state", "started")
    table = Table(*columns, "time", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*(row[column] for column in columns), duration(row["seconds"]))
    make_console().print(table)


def logs(address: str, job_id: str | None, load: Callable[[], Spec], follow: bool) -> None:
    jobs = Jobs(address)
    job = _choose(jobs, job_id, load)
    _print_log(jobs, str(job.submission_id), _tracking(job), follow)


def stop(address: str, job_id: str | None, load: Callable[[], Spec]) -> None:
    jobs, console = Jobs(address), make_console()
    job = _choose(jobs, job_id, load, running=True)
    job_id, details = str(job.submission_id), job.metadata or {}
    if jobs.stop_job(job_id):
        say(console, f"Stopping {job_id}. A stage that is training saves first.")
    deadline = time.monotonic() + STOP_SECONDS + 30
    while not (state := jobs.get_job_status(job_id)).is_terminal():
        if time.monotonic() > deadline:
            raise UserError(f"{job_id} is still {state.value.lower()}; look at it in Ray's dashboard, {address}")
        time.sleep(0.5)
    say(console, f"{job_id} has {state.value.lower()}.")
    # A driver that was killed outright has left its runs open in MLflow.
    store = Folder.at(details["store"])
    _release_leases(jobs, Store(store))
    if not _tracking(job):  # `predict` needs none
        return
    with tempfile.TemporaryDirectory() as folder:
        tracking = os.environ.get("MLFLOW_TRACKING_URI", "")
        tracking = tracking if mlflow_home.without_credentials(tracking) == _tracking(job) else _tracking(job)
        spec = Spec(details["name"], Path(folder), Path(folder), store, details["store"], tracking, 0, {})
        send_unsent(replace(spec, client_project_id=details.get("project_id")), console)
