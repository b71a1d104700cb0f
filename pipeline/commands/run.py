"""`run`, `plan` and `doctor`."""

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TextIO

from rich.console import Console

from pipeline.display import Display, make_console, print_results, say
from pipeline.errors import UserError
from pipeline.lease import Lease
from pipeline.outbox import Outbox, has_unsent
from pipeline.plan import Planner, Step
from pipeline.redact import redact
from pipeline.spec import Spec
from pipeline.store import Store
from pipeline.terminal import output_to, stop_on_signals

LOG = "run.log"


def plan(spec: Spec, targets: Sequence[str], as_json: bool) -> None:
    steps = Planner(spec).plan(targets)
    rows = [{"stage": step.node.name, "state": "fresh" if step.fresh else "stale", "why": step.why} for step in steps]
    if as_json:
        print(json.dumps(redact(rows), indent=2, ensure_ascii=False))
        return
    console = make_console()
    for step, row in zip(steps, rows, strict=True):
        line = f"{row['state']}  {row['stage']}"
        say(console, line if step.fresh else f"{line}: {step.why}", "dim" if step.fresh else None)


def check_arguments(targets: Sequence[str], only: bool) -> None:
    if only and not targets:
        raise UserError("--only needs the stages to run, as in `clozeline run STAGE --only`")


def run(
    spec: Spec, targets: Sequence[str], force: bool, only: bool, address: str | None, job_id: str | None = None
) -> None:
    check_arguments(targets, only)
    planner = Planner(spec, forced=(targets or list(spec.nodes)) if force else ())
    steps = planner.plan(targets)
    if only and (needed := [step for step in steps if not step.fresh and step.node.name not in targets]):
        raise UserError(f"{needed[0].node.name} is stale ({needed[0].why}); run it first, or leave out --only")
    console = make_console()
    if all(step.fresh for step in steps):
        _reuse(planner, steps, console)
        return
    from pipeline.runner import Runner

    stop_on_signals()
    with _quiet(spec, job_id) as terminal, Display(make_console(terminal)) as display:
        runner = Runner(planner, steps, display, job_id)
        runner.run(address)
    print_results(console, {step.node.name: runner.done[step.node.name].manifest for step in steps}, runner.ran)
    _report_tracking(console, spec, runner.tracker.outbox)


def _quiet(spec: Spec, job_id: str | None) -> AbstractContextManager[TextIO]:
    """A job has a log of its own, and no folder that outlives it."""
    return nullcontext(sys.stderr) if job_id else output_to(spec.state / LOG)


def doctor(spec: Spec, targets: Sequence[str], address: str | None, job_id: str | None = None) -> None:
    from pipeline import cluster, preflight

    planner = Planner(spec)
    steps = planner.plan(targets)
    stop_on_signals()
    with _quiet(spec, job_id) as terminal:
        console = make_console(terminal)
        say(console, f"ok  {preflight.check_stages(planner, steps)}")
        say(console, f"ok  {preflight.check_tracking(planner)}")
        with cluster.connect(address) as connected:
            say(console, f"ok  {preflight.check_nodes(planner, steps, connected)}")
            if connected.capacity.gpus:
                say(console, f"ok  {preflight.check_c_compiler(connected)}")
                say(console, f"ok  {preflight.check_cuda()}")
            for step in steps:
                share = preflight.allocate(step.node.name, step.node.stage.resources, connected.capacity)
                room = connected.capacity.room(share.cpus, share.gpus)
                lack = f"; there is room for {room} until nodes are added" if room < share.workers else ""
                say(console, f"ok  {step.node.name}: {share.describe(share.workers)}{lack}")


def _reuse(planner: Planner, steps: Sequence[Step], console: Console) -> None:
    spec, store = planner.spec, planner.store
    attempts = {step.node.name: step.fresh for step in steps if step.fresh}
    for name, attempt in attempts.items():
        store.remember(spec, name, attempt)
    print_results(console, {name: attempt.manifest for name, attempt in attempts.items()}, ran=())
    send_unsent(spec, console)


def send_unsent(spec: Spec, console: Console) -> None:
    if has_unsent(spec, store := Store(spec.store)):
        with Lease(store.leases) as lease, output_to(spec.state / LOG):
            outbox = Outbox(spec, store, lease.id)
            outbox.open()
            outbox.close()
        _report_tracking(console, spec, outbox)


def _report_tracking(console: Console, spec: Spec, outbox: Outbox) -> None:
    for notice in dict.fromkeys(outbox.notices):
        say(console, f"\n{notice}", "yellow")
    if outbox.unsent:
        place = spec.tracking or spec.state
        message = f"\nMLflow at {place} has not got everything yet ({(outbox.problem or 'no answer')[:200]})."
        say(console, f"{message} The rest is kept in the store, and the next `clozeline run` sends it.", "yellow")
