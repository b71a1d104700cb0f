"""`verify`."""

from pipeline.display import make_console, say, size
from pipeline.errors import UserError
from pipeline.spec import Spec
from pipeline.store import Store
from pipeline.uploads import find_corrupt_uploads


def verify_store(spec: Spec) -> None:
    """Hash every finished artifact in the store, of any project, and mark the corrupt ones as stale."""
    console = make_console()
    intact_count = 0
    intact_bytes = 0
    corrupt_count = 0
    store = Store(spec.store)
    for name in find_corrupt_uploads(store.uploads):
        store.uploads.delete(name)
        say(console, f"removed  {store.uploads}/{name}  a corrupt copy; `clozeline submit` uploads it again", "red")
    for attempt in store.all_attempts():
        if not attempt.is_finished:
            continue
        if problem := attempt.verify():
            corrupt_count += 1
            stage = attempt.manifest.stage if attempt.has_valid_manifest else "?"
            say(console, f"corrupt  {stage}  {attempt.location}  {problem}", "red")
        else:
            intact_count += 1
            intact_bytes += sum(file.size for file in attempt.manifest.files.values())
    say(console, f"Intact: {intact_count:,} of {intact_count + corrupt_count:,} artifacts ({size(intact_bytes)}).")
    if corrupt_count:
        raise UserError(
            f"{spec.store} has {corrupt_count:,} corrupt artifact{'s' * (corrupt_count != 1)}, now marked as stale. "
            "`clozeline run` makes them again; or restore the files and run `clozeline verify` again"
        )
