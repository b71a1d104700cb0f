"""What `gc` may remove."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pyarrow import fs

from pipeline.folder import Folder
from pipeline.lease import live_leases
from pipeline.plan import Planner, Step
from pipeline.shipment import local_sources
from pipeline.sources import Sources
from pipeline.spec import Spec
from pipeline.store import Attempt, Store

JOB_START_SECONDS = 900
"""Ray gives up on a job that has not started by then."""


@dataclass(frozen=True)
class Garbage:
    """The attempts that the spec does not reach and no live run holds, by what may be done with them."""

    abandoned: list[Attempt] = field(default_factory=list)
    """Unfinished, and of no use to any run."""
    superseded: list[tuple[Attempt, Attempt]] = field(default_factory=list)
    """This project's results and resumable work, each with the newer result of its stage."""
    unowned: list[Attempt] = field(default_factory=list)
    """No project is recorded for them, or that project's entry in `_latest` was deleted."""
    retained: list[Attempt] = field(default_factory=list)
    """The newest result or work of a stage, or an input of one. Never removed."""
    other_projects: dict[str, list[Attempt]] = field(default_factory=lambda: defaultdict(list))
    """By project id. Never removed."""


def find_garbage(spec: Spec) -> Garbage:
    planner = Planner(spec, finish_forced=False)
    store = planner.store
    attempts = list(store.all_attempts())  # before the leases: a run holds a fingerprint, then writes under it
    held = _held(store)  # before the plan too: what a run finishes meanwhile would seem to be reached by nothing
    steps = planner.plan()
    held |= _held(store)
    results = _group_results_by_stage(attempts, spec.project_id)
    newest_results = {stage: stage_results[-1] for stage, stage_results in results.items()}
    reached = {step.fresh.location for step in steps if step.fresh}
    roots = [
        *reached,
        *store.list_latest_locations(),
        *(attempt.location for attempt in newest_results.values()),
        *(location for step in steps for location in _find_reusable_locations(step, attempts, results)),
    ]
    retained = _collect_with_inputs(store, roots)
    other_project_ids = store.list_other_projects(spec)
    garbage = Garbage()
    for attempt in attempts:
        if attempt.fingerprint in held or attempt.location in reached:
            continue
        claims = attempt.read_claims()
        claim = claims.get(spec.project_id)
        other_owners = sorted(claims.keys() & other_project_ids)
        newest = newest_results.get(claim.stage) if claim else None
        if other_owners and not claim:
            garbage.other_projects[other_owners[0]].append(attempt)
        elif not attempt.is_finished and not _has_work_to_adopt(store, attempt):
            garbage.abandoned.append(attempt)
        elif attempt.location in retained:
            garbage.retained.append(attempt)
        elif not other_owners and not (claim and attempt.records_claims):
            garbage.unowned.append(attempt)
        elif newest and _get_sort_key(newest) > _get_sort_key(attempt):
            garbage.superseded.append((attempt, newest))
        else:
            garbage.retained.append(attempt)
    return garbage


def verify_successors(garbage: Garbage) -> bool:
    """Hash each result that supersedes another and mark the corrupt ones. Return whether all are intact.

    An object store verifies its own objects, and reading them back would be slow.
    """
    successors = {newest.location: newest for _, newest in garbage.superseded if newest.root.is_local}
    problems = [successor.verify() for successor in successors.values()]
    return not any(problems)


def _group_results_by_stage(attempts: Sequence[Attempt], project_id: str) -> dict[str, list[Attempt]]:
    """Return the project's intact results, oldest first. A corrupt one must not supersede a good one."""
    results = defaultdict(list)
    for attempt in attempts:
        claim = attempt.read_claims().get(project_id)
        if claim and attempt.is_finished and not attempt.damage():
            results[claim.stage].append(attempt)
    return {stage: sorted(stage_results, key=_get_sort_key) for stage, stage_results in results.items()}


def _get_sort_key(attempt: Attempt) -> tuple[int, float]:
    """The start time breaks ties, since a manifest's time is in whole seconds."""
    return int(attempt.get_timestamp()), attempt.start.get("started", 0)


def _find_reusable_locations(step: Step, attempts: Sequence[Attempt], results: dict[str, list[Attempt]]) -> list[str]:
    """Return what a run of the spec may yet resume or reuse for a stale stage."""
    if step.fresh:
        return []
    if step.fingerprint:
        return [attempt.location for attempt in attempts if attempt.fingerprint == step.fingerprint]
    # The newest result with today's options is fresh after all if the stale inputs come out the same.
    expected = step.recipe.model_dump(exclude={"inputs", "defaults"})
    return [
        attempt.location
        for attempt in results.get(step.node.name, [])
        if attempt.manifest.recipe.model_dump(exclude={"inputs", "defaults"}) == expected
    ][-1:]


def _collect_with_inputs(store: Store, locations: Iterable[str]) -> set[str]:
    """Return `locations` and their inputs at any depth, without which they would be stale."""
    pending = list(locations)
    collected = set()
    while pending:
        attempt = Attempt(store.root, pending.pop())
        if attempt.location not in collected and attempt.is_finished and attempt.has_valid_manifest:
            pending += [stored.location for stored in attempt.manifest.inputs.values()]
        collected.add(attempt.location)
    return collected


def _has_work_to_adopt(store: Store, attempt: Attempt) -> bool:
    """Whichever spec or `--set` it was begun under: that may well be the next to run."""
    kind = attempt.location.partition("/")[0]
    return attempt in store.resumable(kind, attempt.fingerprint) and bool(attempt.work.sizes() or attempt.items.sizes())


def release_attempt(spec: Spec, attempt: Attempt) -> bool:
    """Drop the project's claim, and remove the attempt unless a run or another project has it. Return if it did."""
    store = Store(spec.store)
    if attempt.fingerprint in _held(store):
        return False
    if attempt.read_claims().keys() & store.list_other_projects(spec):
        attempt.claims.delete(spec.project_id)
        return False
    attempt.remove()
    return True


def unused_uploads(spec: Spec) -> dict[str, int]:
    """The sizes of the copies that `submit` made and that this spec does not read. A job under way may need any."""
    store = Store(spec.store)
    copies = store.uploads.sizes()
    if not copies or live_leases(store.leases) or _has_recent_shipment(store):
        return {}
    uploads = local_sources(list(spec.nodes.values()), Sources(spec.folder, spec.state, spec.store))
    used = {upload.stored_as for _, files in uploads for upload in files}
    return {name: size for name, size in copies.items() if name not in used}


def unfinished_predictions(store: Store) -> list[Folder]:
    """What interrupted `predict` commands left, for the same commands to go on from."""
    keys = store.predictions.folders()
    held = _held(store)
    return [store.predictions / key for key in keys if key not in held]


def _has_recent_shipment(store: Store) -> bool:
    """A job takes its lease only once it has started."""
    selector = fs.FileSelector(store.shipments.path, allow_not_found=True)
    times = [info.mtime_ns / 1e9 for info in store.root.filesystem.get_file_info(selector) if info.is_file]
    return time.time() - max(times, default=0) < JOB_START_SECONDS


def remove_dead_leases(store: Store) -> None:
    names = store.leases.names()
    live = live_leases(store.leases)
    for name in names:
        if name.removesuffix(".json") not in live:
            store.leases.delete(name)


def _held(store: Store) -> set[str]:
    return {fingerprint for holds in live_leases(store.leases).values() for fingerprint in holds}
