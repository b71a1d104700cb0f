"""`gc`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from rich.console import Console

from pipeline.display import make_console, say, size
from pipeline.garbage import (
    find_garbage,
    release_attempt,
    remove_dead_leases,
    unfinished_predictions,
    unused_uploads,
    verify_successors,
)
from pipeline.plan import summarize_reasons
from pipeline.recipe import changes
from pipeline.spec import Spec
from pipeline.store import Attempt, Store

CONFIRMED = "--yes"
UNOWNED = "--yes --unowned"


@dataclass
class _Collector:
    """Lists each item, and removes it if the command has the flags that the item requires."""

    console: Console
    given_flags: set[str]
    freed_bytes: int = 0
    removable_bytes: dict[str, int] = field(default_factory=dict)

    def collect(self, line: str, size_bytes: int, required_flags: str, remove: Callable[[], bool | None]) -> None:
        if not self.given_flags.issuperset(required_flags.split()):
            self.removable_bytes[required_flags] = self.removable_bytes.get(required_flags, 0) + size_bytes
            say(self.console, f"kept     {line}")
        elif remove() is False:
            say(self.console, f"kept     {line}; another run or project uses it")
        else:
            self.freed_bytes += size_bytes
            say(self.console, f"removed  {line}")

    def collect_attempt(self, spec: Spec, attempt: Attempt, reason: str, required_flags: str) -> None:
        line = _format_attempt(spec, attempt, reason)
        self.collect(line, _measure_size(attempt), required_flags, partial(release_attempt, spec, attempt))


def gc(spec: Spec, yes: bool, unowned: bool) -> None:
    console = make_console()
    store = Store(spec.store)
    garbage = find_garbage(spec)
    while yes and not verify_successors(garbage):  # a corrupt result supersedes nothing
        garbage = find_garbage(spec)
    collector = _Collector(console, {flag for flag, is_given in (("--yes", yes), ("--unowned", unowned)) if is_given})
    for attempt in garbage.abandoned:
        collector.collect_attempt(spec, attempt, "abandoned", "")
    for attempt, newest in garbage.superseded:
        collector.collect_attempt(spec, attempt, _describe_successor(attempt, newest), CONFIRMED)
    for attempt in garbage.unowned:
        collector.collect_attempt(spec, attempt, "no project is recorded for it", UNOWNED)
    for attempt in garbage.retained:
        reason = "a stage's newest result, or its input" if attempt.is_finished else "a run would resume it"
        say(console, f"kept     {_format_attempt(spec, attempt, reason)}")
    for project_id, attempts in garbage.other_projects.items():
        spec_file = attempts[0].read_claims()[project_id].spec_file
        total_size = size(sum(map(_measure_size, attempts)))
        say(console, f"kept     {len(attempts):,} of the project {project_id} ({spec_file})  {total_size}")
    _collect_shared_files(spec, store, collector)
    remove_dead_leases(store)
    hints = [f"`clozeline gc {flags}` frees {size(count)} more." for flags, count in collector.removable_bytes.items()]
    say(console, " ".join([f"Freed {size(collector.freed_bytes)}.", *hints]))


def _collect_shared_files(spec: Spec, store: Store, collector: _Collector) -> None:
    """Uploads and predictions record no project, so they count as this one's only if it has the store to itself."""
    required_flags = UNOWNED if store.list_other_projects(spec) else CONFIRMED
    upload_sizes = unused_uploads(spec)

    def delete_uploads() -> None:
        for name in upload_sizes:
            store.uploads.delete(name)

    if upload_sizes:
        size_bytes = sum(upload_sizes.values())
        reason = f"{len(upload_sizes):,} uploaded sources that this spec does not read"
        collector.collect(f"{store.uploads}  {size(size_bytes)}  {reason}", size_bytes, required_flags, delete_uploads)
    for directory in unfinished_predictions(store):
        size_bytes = sum(directory.sizes().values())
        line = f"{directory}  {size(size_bytes)}  unfinished; the same `predict` would resume it"
        collector.collect(line, size_bytes, required_flags, directory.remove)


def _measure_size(attempt: Attempt) -> int:
    return sum(attempt.folder.sizes().values())


def _format_date(attempt: Attempt) -> str:
    timestamp = attempt.get_timestamp()
    return f"{datetime.fromtimestamp(timestamp).astimezone():%Y-%m-%d %H:%M}" if timestamp else "undated"


def _format_attempt(spec: Spec, attempt: Attempt, reason: str) -> str:
    if claim := attempt.read_claims().get(spec.project_id):
        stage = claim.stage
    else:
        stage = attempt.manifest.stage if attempt.is_finished and attempt.has_valid_manifest else "?"
    state = "" if attempt.is_finished else "unfinished; "
    return f"{stage}  {_format_date(attempt)}  {size(_measure_size(attempt))}  {attempt.location}  {state}{reason}"


def _describe_successor(attempt: Attempt, newest: Attempt) -> str:
    description = f"superseded by {newest.location} of {_format_date(newest)}"
    if not attempt.is_finished or not attempt.has_valid_manifest:
        return description
    old_recipe = attempt.manifest.recipe
    new_recipe = newest.manifest.recipe
    reasons = list(changes(old_recipe, new_recipe, "its code", {}))
    reasons += [f"{key} changed" for key, digest in new_recipe.files.items() if old_recipe.files.get(key) != digest]
    return f"{description} ({summarize_reasons(reasons or ['a rerun'])})"
