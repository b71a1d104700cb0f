"""The time to the held-out loss that `Trainer` reaches in a given time."""

import sys
from collections.abc import Callable
from functools import partial

from benchmarks.precision import ATTENTION
from benchmarks.project import Contender, Contest, FailedError, Project, figure, overrides_of, seconds_for

PEERS = {
    "bert": ("`Trainer` with BERT", f"3e-4 8 {ATTENTION}"),
    "modernbert": ("`Trainer` with ModernBERT and `sparse_prediction`", f"1e-3 8 {ATTENTION}"),
}
"""Each with its rate, its rows in a step, its attention and whether it is compiled."""
FIRST_BUDGET, GROWTH = {"bert": 0.025, "modernbert": 0.25}, 1.35
"""As a share of the peer's time."""


def race(family: str, project: Project, minutes: float) -> Contest:
    """The peer runs once. Clozeline gets ever longer budgets until one is enough, and every round must be."""
    (name, setting), budget = PEERS[family], FIRST_BUDGET[family] * minutes
    goal = figure("trainer_pretraining", family, project.path("packed"), minutes, setting)
    print(f"  {name}: a loss of {goal:.3f}", file=sys.stderr)

    def ours() -> float:
        nonlocal budget
        while budget < minutes:
            chosen = overrides_of("encoder", minutes=budget, validation_steps=10**6)
            seconds = seconds_for(partial(project.clozeline, "run", "encoder", "--force", *chosen))
            loss = project.manifest("encoder", *chosen)["metrics"]["loss"]
            print(f"  Clozeline: a loss of {loss:.3f} in {seconds:.0f} s", file=sys.stderr)
            if loss <= goal:
                return seconds
            budget *= GROWTH
        raise FailedError(f"Clozeline did not reach a loss of {goal:.3f} in the peer's time")

    given: dict[str, Contender] = {f"{setting}; one run": lambda: 60 * minutes}
    return Contest(f"Time to a held-out loss of {goal:.3f}", "s", {"Clozeline": ours}, {name: given})


CASES: dict[str, Callable[[Project, float], Contest]] = {f"race-{family}": partial(race, family) for family in PEERS}
