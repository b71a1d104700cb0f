"""The state of each stage, and what there is to show of it."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from markupsafe import Markup

from pipeline.errors import UserError
from pipeline.found import Found, last_result
from pipeline.lease import live_leases
from pipeline.manifest import Manifest
from pipeline.plan import Planner
from pipeline.report.renderables import to_html
from pipeline.spec import Node
from pipeline.store import Attempt

ROWS_SHOWN, RESULT_ROWS_SHOWN = 3, 10


@dataclass(frozen=True)
class Entry:
    node: Node
    state: str
    """fresh, stale, failed, running, stopped or not made."""
    why: str
    found: Found | None
    """Its result; unless it is fresh, the last that it had."""
    is_input: bool

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def manifest(self) -> Manifest | None:
        return self.found.attempt.manifest if self.found else None

    @property
    def scores(self) -> list[str]:
        """The metrics that the pipeline is run for: those of its ends, and of any stage that gives intervals."""
        if not (manifest := self.manifest) or (self.is_input and not manifest.intervals):
            return []
        return [key for key in manifest.headline or manifest.metrics if key in manifest.metrics]

    @property
    def pictures(self) -> dict[str, str]:
        """In base 64, by name."""
        if not self.found:
            return {}
        folder = self.found.attempt.attachments
        names = (name for name in folder.sizes() if name.lower().endswith(".png"))
        return {name[: -len(".png")]: base64.b64encode(folder.read(name)).decode() for name in names}

    @cached_property
    def inspection(self) -> list[Markup]:
        if not self.found:
            return []
        try:
            request = self.found.inspection(RESULT_ROWS_SHOWN if self.scores else ROWS_SHOWN)
            return [to_html(part) for part in self.found.stage.inspect(request)]
        except UserError:  # it has nothing to show
            return []
        except Exception as error:  # one stage's fault should not cost the page
            return [to_html(f"`clozeline inspect {self.name}` fails with {type(error).__name__}: {error}")]


def survey(planner: Planner, nodes: Sequence[Node], settled: Mapping[str, Attempt], own_lease: str = "") -> list[Entry]:
    """`settled` are the artifacts that are known to be fresh. A run that asks is over, whatever its lease says."""
    done, entries = dict(settled), []
    inputs = {name for node in nodes for name in node.inputs}
    live = live_leases(planner.store.leases).keys() - {own_lease}
    for node in nodes:
        why, newest = "", None
        if node.name not in done:
            try:
                step = planner.step(node, done)
            except UserError as error:  # such as a source that has gone
                why = str(error)
            else:
                if step.fresh:
                    done[node.name] = step.fresh
                elif step.fingerprint:
                    newest = next(iter(planner.store.attempts(step.recipe.kind, step.fingerprint)), None)
                why = step.why
        if node.name in done:
            found = Found(node.name, node.stage, done[node.name], {name: done[name] for name in node.inputs})
            entries.append(Entry(node, "fresh", "", found, node.name in inputs))
            continue
        last = last_result(planner.spec, node)
        state = "stale" if last else "not made"
        if newest and not newest.is_finished:
            if failure := newest.failure:
                state, why = "failed", failure
            else:
                state, why = ("running", "") if newest.start.get("lease") in live else ("stopped", "")
        entries.append(Entry(node, state, why, last, node.name in inputs))
    return entries
