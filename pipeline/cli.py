"""The `clozeline` command. Imports wait until a command needs them, so that `--help` answers at once."""

import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from pipeline.errors import UserError, WorkerError, as_user_error
from pipeline.imports import collect_old_garbage_rarely
from pipeline.redact import redact
from pipeline.terminal import Stopped

if TYPE_CHECKING:
    from pipeline.spec import Spec

app = typer.Typer(
    help="From raw text to a pretrained, fine-tuned and evaluated language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DASHBOARD = "http://127.0.0.1:8265"
SPEC = Path("pipeline.yaml")
File = Annotated[Path, Option("--file", "-f", metavar="FILE", help="The spec.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change an option, as in bert.steps=500. Repeatable.")
]
Stages = Annotated[list[str] | None, Argument(metavar="STAGE", help="The targets; by default, every stage.")]
Stage = Annotated[str, Argument(metavar="STAGE", help="A stage's name in the spec.")]
Json = Annotated[bool, Option("--json", help="Print JSON on standard output.")]
Stale = Annotated[bool, Option("--stale", help="If the stage is stale, use its last result.")]
Force = Annotated[bool, Option("--force", help="Rerun the targets from scratch, even if fresh.")]
Only = Annotated[bool, Option("--only", help="Refuse to run anything but the targets.")]
With = Annotated[list[str] | None, Option("--with", metavar="KEY=VALUE", help="An option of the stage. Repeatable.")]
ADDRESSES = ["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"]
Dashboard = Annotated[str, Option("--address", envvar=ADDRESSES, metavar="URL", help="The cluster's dashboard.")]
Job = Annotated[str | None, Argument(metavar="JOB", help="A job's id; by default, the spec's newest job.")]


def _spec(file: Path, overrides: list[str] | None) -> Spec:
    from pipeline.spec import load_spec

    return load_spec(file, overrides or ())


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write it.")] = Path(),
    example: Annotated[str | None, Option(metavar="NAME", help="An example in place of the default.")] = None,
) -> None:
    """Write a pipeline.yaml to start from."""
    from pipeline.commands.init import init

    init(folder, example)


@app.command()
def run(
    stages: Stages = None,
    force: Force = False,
    only: Only = False,
    address: Annotated[
        str | None, Option(envvar="RAY_ADDRESS", metavar="HOST:PORT", help="A Ray cluster; by default, this machine.")
    ] = None,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Run the stale stages that the targets need."""
    from pipeline.commands.run import run

    run(_spec(file, overrides), stages or (), force, only, None if address == "local" else address)


@app.command()
def submit(
    stages: Stages = None,
    force: Force = False,
    only: Only = False,
    address: Dashboard = DASHBOARD,
    follow: Annotated[bool, Option(help="Print the log, and exit with the job's result.")] = True,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Run the stale stages as a job on a Ray cluster."""
    from pipeline.commands.jobs import Request, submit

    request = Request(targets=stages or (), force=force, only=only)
    submit(_spec(file, overrides), file, overrides or (), request, address, follow)


@app.command()
def status(
    job: Annotated[str | None, Argument(metavar="JOB", help="A job's id; by default, every job.")] = None,
    address: Dashboard = DASHBOARD,
    as_json: Json = False,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """List the submitted jobs."""
    from pipeline.commands.jobs import status

    status(address, job, as_json)


@app.command()
def logs(
    job: Job = None,
    follow: Annotated[bool, Option("--follow", help="Go on until the job ends, and exit with its result.")] = False,
    address: Dashboard = DASHBOARD,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Print a job's log."""
    from pipeline.commands.jobs import logs

    logs(address, job, lambda: _spec(file, overrides), follow)


@app.command()
def stop(job: Job = None, address: Dashboard = DASHBOARD, file: File = SPEC, overrides: Overrides = None) -> None:
    """Stop a job, once it has saved its work."""
    from pipeline.commands.jobs import stop

    stop(address, job, lambda: _spec(file, overrides))


@app.command()
def doctor(
    stages: Stages = None,
    address: Annotated[
        str | None, Option(envvar=ADDRESSES, metavar="URL", help="As for submit or run; by default, this machine.")
    ] = None,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Check the store, sources, nodes, resources and MLflow."""
    if address and "://" in address:
        from pipeline.commands.jobs import Request, submit

        submit(_spec(file, overrides), file, overrides or (), Request(targets=stages or (), doctor=True), address, True)
    else:
        from pipeline.commands.run import doctor

        doctor(_spec(file, overrides), stages or (), None if address == "local" else address)


@app.command(hidden=True)
def job(store: str, job_id: str) -> None:
    """What `submit` starts on the head."""
    from pipeline.commands.job import job

    job(store, job_id)


@app.command(hidden=True)
def answer(key: str, store: str, job_id: str) -> None:
    """What `predict` starts on the head."""
    from pipeline.commands.job import answer

    answer(key, store, job_id)


@app.command()
def plan(stages: Stages = None, as_json: Json = False, file: File = SPEC, overrides: Overrides = None) -> None:
    """Say which stages would run, and why."""
    from pipeline.commands.run import plan

    plan(_spec(file, overrides), stages or (), as_json)


@app.command()
def show(
    stage: Stage, as_json: Json = False, stale: Stale = False, file: File = SPEC, overrides: Overrides = None
) -> None:
    """Print the manifest of a stage's artifact."""
    from pipeline.commands.artifacts import show
    from pipeline.found import find

    show(find(_spec(file, overrides), stage, stale), as_json)


@app.command()
def inspect(
    stage: Stage,
    rows: Annotated[int, Option(min=1, metavar="N", help="How many rows to show.")] = 5,
    split: Annotated[str | None, Option(metavar="NAME", help="train, validation or test.")] = None,
    step: Annotated[int | None, Option(min=0, metavar="N", help="Show the batch of this training step.")] = None,
    stale: Stale = False,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Show a stage's data as a person reads it."""
    from pipeline.commands.artifacts import inspect
    from pipeline.found import find

    inspect(find(_spec(file, overrides), stage, stale), rows, split, step)


@app.command()
def predict(
    stage: Stage,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT", help="The texts.")] = None,
    source: Annotated[
        str | None,
        Option("--input", metavar="FILE", help="A path or URI of lines or JSON Lines; - is standard input."),
    ] = None,
    form: Annotated[
        Literal["lines", "jsonl"] | None,
        Option("--input-format", help="By default, the extension or else the first line decides."),
    ] = None,
    output: Annotated[
        str | None, Option(metavar="FILE", help="A new JSON Lines file. A large input then goes to the workers.")
    ] = None,
    address: Annotated[
        str | None, Option(metavar="URL", help="Their cluster, as for submit or run; by default, this machine.")
    ] = None,
    options: With = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    stale: Stale = False,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Ask a stage's model about texts."""
    from pipeline.commands.predict import print_answers, read, write_answers
    from pipeline.found import find

    if address and not output:
        raise UserError("a cluster's answers go to a file; add --output FILE")
    spec = _spec(file, overrides)
    asking = read(spec, find(spec, stage, stale), texts or (), source, form, options or ())
    if output:
        address = next(filter(None, [address, *map(os.environ.get, ADDRESSES)]), None)
        write_answers(asking, output, None if address == "local" else address)
    else:
        print_answers(asking, as_json)


@app.command()
def report(
    stages: Stages = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write it.")] = Path("report.html"),
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Write one HTML page about the stages and their results."""
    from pipeline.commands.report import report

    report(_spec(file, overrides), stages or (), output)


@app.command()
def export(
    stage: Stage,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    options: With = None,
    stale: Stale = False,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Copy a stage's artifact out of the store."""
    from pipeline.commands.artifacts import export
    from pipeline.found import find

    export(find(_spec(file, overrides), stage, stale), folder, options or ())


@app.command()
def ui(
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="The port, on 127.0.0.1.")] = 5000,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Serve the MLflow UI for this project."""
    from pipeline.commands.ui import ui

    ui(_spec(file, overrides), port)


@app.command()
def gc(
    yes: Annotated[bool, Option("--yes", help="Remove this project's superseded results too.")] = False,
    unowned: Annotated[bool, Option("--unowned", help="With --yes, also what no project is recorded for.")] = False,
    file: File = SPEC,
    overrides: Overrides = None,
) -> None:
    """Free space in the store."""
    from pipeline.commands.gc import gc

    gc(_spec(file, overrides), yes, unowned)


@app.command()
def verify(file: File = SPEC, overrides: Overrides = None) -> None:
    """Check every artifact in the store, and make the corrupt ones stale."""
    from pipeline.commands.verify import verify_store

    verify_store(_spec(file, overrides))


def execute(arguments: list[str]) -> int:
    """Run one command, and give its exit status."""
    command = typer.main.get_command(app)
    try:
        command.main(arguments, prog_name="clozeline")
    except SystemExit as done:
        return int(done.code or 0)
    except Stopped as stop:
        return _fail("Stopped. The next run goes on from the work that was saved.", 128 + stop.number)
    except WorkerError as error:
        return _fail("\n".join([str(error).rstrip(), *getattr(error, "__notes__", [])]), 1)
    except Exception as error:
        if mistake := as_user_error(error):
            return _fail(f"error: {mistake}", 2)
        return _fail(traceback.format_exc().rstrip(), 1)
    return 0


def _fail(message: str, status: int) -> int:
    with suppress(OSError):  # the terminal may be gone
        print(redact(message), file=sys.stderr)
    return status


def main() -> None:
    collect_old_garbage_rarely()
    status = execute(sys.argv[1:])
    if "ray" in sys.modules:
        # Stage threads may still be inside Ray, whose exit handlers would wait for a cluster that has gone.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
