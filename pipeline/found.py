"""A stage's finished artifact, with the options and inputs that made it."""

from contextlib import suppress
from dataclasses import dataclass

from pipeline.display import make_console, say
from pipeline.errors import UserError
from pipeline.manifest import Manifest
from pipeline.plan import Planner
from pipeline.settings import settings
from pipeline.spec import Node, Spec, set_dotted_key
from pipeline.stage import Inspection, Stage
from pipeline.store import Attempt, Store
from pipeline.validation import validate


@dataclass(frozen=True)
class Found:
    name: str
    stage: Stage
    attempt: Attempt
    inputs: dict[str, Attempt]

    def inspection(self, rows: int, split: str | None = None, step: int | None = None) -> Inspection:
        if gone := [name for name, source in self.inputs.items() if not source.is_finished]:
            raise UserError(f"its input {gone[0]} is no longer stored; `clozeline run {self.name}` makes both again")
        inputs = {name: source.artifact for name, source in self.inputs.items()}
        return Inspection(self.attempt.artifact, inputs, self.attempt.manifest.seed, rows, split, step)


def find(spec: Spec, name: str, allow_stale: bool) -> Found:
    """The artifact that the spec describes or, with `allow_stale`, failing that, the one that the stage last had."""
    node = spec.node(name)
    planner = Planner(spec, finish_forced=False)
    latest = planner.store.latest(spec, name)
    try:
        steps = {step.node.name: step for step in planner.plan([name])}
    except UserError as error:  # such as a source that has gone
        if latest is None:
            raise
        why = str(error)
    else:
        if attempt := steps[name].fresh:
            inputs = {key: source for key in node.inputs if (source := steps[key].fresh)}
            return Found(name, node.stage, attempt, inputs)
        why = steps[name].why
    if latest is None or latest.damage():
        raise UserError(f"{name} has no finished result ({why}); make it with `clozeline run {name}`")
    if (last := last_result(spec, node)) is None:
        raise UserError(f"{name} is stale ({why}); `clozeline run {name}` renews it")
    if not allow_stale:
        raise UserError(f"{name} is stale ({why}); `clozeline run {name}` renews it, and --stale uses its last result")
    say(make_console(), f"{name} is stale ({why}); this is its result of {latest.manifest.finished}", "yellow")
    return last


def last_result(spec: Spec, node: Node) -> Found | None:
    """What the stage last made or reused, if that is whole and today's code can read it."""
    last = Store(spec.store).latest(spec, node.name)
    if last is None or last.damage():
        return None
    # A stage reads the artifacts of its earlier versions, but cannot know the layout of a later one.
    if last.manifest.recipe.kind != node.kind.name or last.manifest.recipe.version > node.stage.version:
        return None
    inputs = {key: Attempt(spec.store, stored.location) for key, stored in last.manifest.inputs.items()}
    try:
        return Found(node.name, _restore_stage(type(node.stage), last.manifest), last, inputs)
    except UserError:  # the class has lost an option since
        return None


def _restore_stage(stage_class: type[Stage], manifest: Manifest) -> Stage:
    """Build the stage with the options in `manifest`, including the defaults that have changed since."""
    stage = validate(stage_class, manifest.config)
    for setting in list(settings(stage)):
        stored_default = manifest.recipe.defaults.get(setting.key, setting.value)
        if setting.key.endswith(".") or stored_default == setting.value:
            continue
        options = stage.model_dump(exclude_unset=True, by_alias=True)
        with suppress(UserError):  # an option whose type has changed must not make the artifact unreadable
            set_dotted_key(options, setting.key, stored_default)
            stage = validate(stage_class, options)
    return stage
