"""The stage contract: a frozen config, and one function from its inputs to an output folder and metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, Self

from pyarrow import fs

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Allocation, Files, Incidental, Options, Resources

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType


@dataclass(frozen=True)
class SourceFile:
    """One file that a `Files` option matched."""

    name: str
    """As the user would write it."""
    filesystem: fs.FileSystem
    path: str
    """Only for opening it: that of a submitted copy keeps nothing of the name but its extension."""
    size: int


@dataclass(frozen=True)
class Result:
    """What a stage reports. Where `counts` has `rows_in`, it must equal `rows_out` plus every `dropped_*`."""

    counts: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """95% intervals of metrics."""
    headline: Sequence[str] = ()
    """The counts and metrics that the closing table shows."""
    notes: Sequence[str] = ()
    """Sentences that the user should read, shown under the table."""
    resolved: Mapping[str, Any] = field(default_factory=dict)
    """The values that only the run could determine, such as its backend. They override `Stage.resolve_options`."""


@dataclass(frozen=True)
class Artifact:
    """A stage's finished output."""

    folder: Folder
    result: Result


class Reporter(Protocol):
    """Carries news to the terminal and MLflow. It can be sent to a worker, and never blocks."""

    def progress(self, label: str, done: int, total: int) -> None: ...

    def metrics(self, step: int, values: Mapping[str, float]) -> None: ...

    def should_save(self) -> bool:
        """True once this worker has learnt that the run is being stopped, or that its node is going away.

        Cheap enough for every step. Workers learn at different times, so they must agree before they save.
        """

    def saved(self) -> None:
        """Call it on every worker once that save is committed. It may raise, to end the function."""


class Workers(Protocol):
    """The processes that a stage was allocated. A `UserError` raised in one reaches the caller as it is."""

    @property
    def allocation(self) -> Allocation: ...

    def map[Item, Outcome](
        self, function: Callable[[Item], Outcome], items: Sequence[Item], label: str
    ) -> Iterator[Outcome]:
        """`function` of each item, in order, with a progress bar. `function` and what it binds travel once.

        An item that an earlier attempt finished is not done again. So it should leave nothing behind but its outcome
        and the files that it creates through `context.output` and `context.work`.
        """

    def together[Outcome](self, function: Callable[[], Outcome]) -> Outcome:
        """Call `function` on every worker at once, inside one `torch.distributed` group. Gives rank 0's outcome.

        After a worker is lost it is called again, perhaps on fewer, so it should resume from `context.work`.
        """


@dataclass(frozen=True)
class Context:
    """All that a running stage may touch."""

    seed: int
    inputs: Mapping[str, Artifact]
    """By stage name: `context.inputs[self.corpus]`."""
    files: Callable[[Files], Sequence[SourceFile]]
    """The files that an option matched: at least one, in a fixed order."""
    output: Folder
    """Becomes the artifact. The same inputs and options should give the same bytes."""
    work: Folder
    """For spilled data and checkpoints; removed once the stage has finished."""
    earlier_work: Sequence[Folder]
    """The `work` of unfinished attempts at this same fingerprint, newest first."""
    attachments: Folder
    """Files for people. They go to MLflow, and are no part of the digest."""
    workers: Workers
    reporter: Reporter

    @contextmanager
    def figure(self, name: str, size: tuple[float, float] = (7, 4.5)) -> Iterator[Figure]:
        """A figure to draw on, kept as the attachment `name`.png."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=size, layout="constrained")
        yield figure
        with self.attachments.create(f"{name}.png") as stream:
            figure.savefig(stream, format="png", dpi=110)


@dataclass(frozen=True)
class Inspection:
    """What `clozeline inspect` asks of a finished stage."""

    artifact: Artifact
    inputs: Mapping[str, Artifact]
    seed: int
    rows: int = 5
    split: str | None = None
    step: int | None = None


@dataclass(frozen=True)
class Prediction:
    """The answer to one text: a line for a person, and the same as data."""

    line: str
    data: dict[str, Any]


class Stage(Options):
    """One step of a pipeline. Keep heavy imports inside the methods: every command loads the class."""

    version: ClassVar[int] = 1
    """Raise it when the output or a default changes, which makes stored artifacts stale."""
    gives: ClassVar[tuple[str, ...]] = ()
    """The kinds of `Input` that the artifact can serve as."""
    seeded: ClassVar[bool] = True
    """False where the output does not depend on the spec's seed."""
    not_served: ClassVar[tuple[str, ...]] = ()
    """Patterns of the artifact's files that `predict` never reads, which its MLflow model leaves out."""

    resources: Annotated[Resources, Incidental()] = Resources()

    def completed(self, stages: Mapping[str, Stage]) -> Self:
        """The stage with the options that the rest of the spec implies. It may gain inputs, but only from upstream."""
        return self

    def check(self, stages: Mapping[str, Stage]) -> None:
        """Raise `UserError` if the options do not suit the spec's other stages. Called when the spec is read."""

    def preflight(self, files: Callable[[Files], Sequence[SourceFile]]) -> None:
        """Raise `UserError` for what a glance at the files shows. Called on stale stages before any work starts."""

    def least_space(self, files: Callable[[Files], Sequence[SourceFile]]) -> int:
        """Bytes of the store that the stage is sure to need. A run is refused if the disk has fewer."""
        return 0

    def resolve_options(self, context: Context) -> Mapping[str, Any]:
        """Return the values that replace computed defaults in the manifest and MLflow. It is called before `run`.

        None omits an option that does not apply, or that `Result.resolved` will give. The values must not depend on
        `resources`, because a resumed stage cannot change its MLflow parameters.
        """
        return {}

    def run(self, context: Context) -> Result:
        raise NotImplementedError

    def inspect(self, request: Inspection) -> Iterable[RenderableType]:
        """The artifact as a person reads it. Wrap users' text in `rich.text.Text`, so that it is never markup."""
        raise UserError("this stage has nothing to inspect; `clozeline show` prints its manifest")

    def input_example(self, artifact: Artifact) -> Mapping[str, str]:
        """The columns that `predict` takes, in order, each with a text. With any, it is logged as an MLflow model."""
        return {}

    def get_optional_columns(self, artifact: Artifact, options: Mapping[str, Any]) -> Sequence[str]:
        """Return the columns that `predict` accepts after those of `input_example`."""
        return ()

    def get_rejected_columns(self, artifact: Artifact, options: Mapping[str, Any]) -> Sequence[str]:
        """Return the columns that are an error in a row, because ignoring them would give a misleading answer."""
        return ()

    def predict(self, artifact: Artifact, texts: Iterable[Any], options: Mapping[str, Any]) -> Iterator[Prediction]:
        """One prediction for each text, in order.

        A text is a `str`. Where there are several columns, it may also be a tuple with a `str` for each.
        """
        raise UserError("this stage makes no model; name one that does")

    def export(self, artifact: Artifact, destination: Folder, options: Mapping[str, Any]) -> None:
        """Write what `clozeline export` gives, into an empty folder that is kept only if this returns."""
        if options:
            raise UserError(f"this stage is exported as it is stored; leave out --with {next(iter(options))}")
        for name in artifact.folder.sizes():
            artifact.folder.copy(name, destination)
