"""Which stages are fresh, and why the others are not."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pipeline.recipe import Recipe, changes, file_changes, recipe_of
from pipeline.sources import Sources
from pipeline.spec import Node, Spec, about
from pipeline.store import SOURCES, Attempt, Store

REASONS_SHOWN = 4


@dataclass(frozen=True)
class Step:
    node: Node
    recipe: Recipe
    fresh: Attempt | None
    """The artifact to reuse."""
    why: str

    @property
    def fingerprint(self) -> str | None:
        """Unknown until every input has been made."""
        return None if None in self.recipe.inputs.values() else self.recipe.fingerprint


class Planner:
    def __init__(self, spec: Spec, forced: Collection[str] = (), finish_forced: bool = True) -> None:
        """With `finish_forced`, a stage whose forced rerun was interrupted is stale until that has finished."""
        self.spec = spec
        self.store = Store(spec.store)
        self.sources = Sources(spec.folder, spec.state, spec.store, spec.uploads)
        self.forced = forced
        self._finish_forced = finish_forced

    def plan(self, targets: Sequence[str] = ()) -> list[Step]:
        done: dict[str, Attempt] = {}
        steps = []
        for node in self.spec.needed_by(targets):
            steps.append(step := self.step(node, done))
            if step.fresh:
                done[node.name] = step.fresh
        return steps

    def step(self, node: Node, done: Mapping[str, Attempt]) -> Step:
        """The state of one stage, given the artifacts of those that are settled."""
        digests = {name: done[name].manifest.digest for name in node.inputs if name in done}
        with about(node.name):
            recipe = recipe_of(node, self.spec.seed, self.sources, digests)
        if node.name in self.forced:
            return Step(node, recipe, None, "forced")
        if waiting := [name for name in node.inputs if name not in done]:
            reasons = [*self._changes(node, recipe), *(f"input {name} is stale" for name in waiting)]
            return Step(node, recipe, None, summarize_reasons(reasons))
        interrupted = self.store.resumable(recipe.kind, recipe.fingerprint)
        if (current := self.store.current(recipe.kind, recipe.fingerprint)) is None:
            reasons = self._changes(node, recipe) or ["its options changed"]
            if interrupted:
                reasons = ["an earlier attempt did not finish"]
            return Step(node, recipe, None, summarize_reasons(reasons))
        if damage := current.damage():
            return Step(node, recipe, None, damage)
        if self._finish_forced and any(attempt.start["forced"] for attempt in interrupted):
            return Step(node, recipe, None, "a forced rerun did not finish")
        return Step(node, recipe, current, "nothing changed")

    def _changes(self, node: Node, recipe: Recipe) -> list[str]:
        last = self.store.latest(self.spec, node.name)
        if last is None or not last.has_valid_manifest:
            return ["no stored result"]
        input_names = {key: reference.name for key, reference in node.references.items()}
        code_label = node.uses.rpartition(":")[0]
        if node.kind.source and node.kind.source.modules:
            code_label += " or a module that it imports"
        reasons = list(changes(last.manifest.recipe, recipe, code_label, input_names))
        if changed := [key for key, digest in recipe.files.items() if last.manifest.recipe.files.get(key) != digest]:
            before = last.folder.read_json(SOURCES) if last.folder.has(SOURCES) else {}
            for key in changed:
                reasons += file_changes(before.get(key, {}), self.sources.hashes(node.files[key]))
        return list(dict.fromkeys(reasons))


def summarize_reasons(reasons: list[str]) -> str:
    if reasons[0] == "no stored result":
        return reasons[0]
    more = [f"and {len(reasons) - REASONS_SHOWN:,} more"] if len(reasons) > REASONS_SHOWN else []
    return ", ".join(reasons[:REASONS_SHOWN] + more)
