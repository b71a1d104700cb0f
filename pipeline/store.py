"""The artifact store: KIND/FINGERPRINT/ATTEMPT folders, each finished by a manifest written last."""

import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from re import fullmatch

from pydantic import BaseModel

from pipeline.errors import CorruptArtifactError, UserError
from pipeline.folder import Folder
from pipeline.hashing import LENGTH, FileChecksums, compute_checksums
from pipeline.lease import live_leases
from pipeline.manifest import FORMAT, MANIFEST, Manifest, StoredFile, compute_digest
from pipeline.project import escape_name, is_related_project
from pipeline.redact import redact
from pipeline.spec import Spec
from pipeline.stage import Artifact
from pipeline.uploads import UPLOADS
from pipeline.verified_folder import (
    CORRUPTION_MARKER,
    OUTPUT,
    VerifiedFolder,
    describe_corrupt_file,
    read_block_checksums,
    write_block_checksums,
)

START = "attempt.json"
SOURCES = "sources.json"
FAILURE = "failure.txt"


class Claim(BaseModel):
    """Records that a project made or reused an attempt, which another project's `gc` then keeps."""

    stage: str
    spec_file: str


@dataclass(frozen=True)
class Attempt:
    root: Folder
    location: str
    """KIND/FINGERPRINT/ATTEMPT. Nothing stored holds the root, so the store can move."""

    @property
    def folder(self) -> Folder:
        return self.root / self.location

    @property
    def output(self) -> Folder:
        return self.folder / OUTPUT

    @property
    def work(self) -> Folder:
        return self.folder / "work"

    @property
    def attachments(self) -> Folder:
        return self.folder / "attachments"

    @property
    def scratch(self) -> Folder:
        """The engine's own `work`."""
        return self.folder / "scratch"

    @property
    def items(self) -> Folder:
        return self.scratch / "items"

    @property
    def claims(self) -> Folder:
        return self.folder / "projects"

    @property
    def fingerprint(self) -> str:
        return self.location.split("/")[1]

    @property
    def number(self) -> int:
        return int(self.location.split("/")[2].partition("-")[0])

    @property
    def is_finished(self) -> bool:
        return self.folder.has(MANIFEST)

    @cached_property
    def start(self) -> dict:
        """`lease`, `forced`, `tracking_key` and `started`; empty if the run died before it wrote them."""
        return self.folder.read_json(START) if self.folder.has(START) else {}

    @cached_property
    def manifest(self) -> Manifest:
        try:
            record = self.folder.read_json(MANIFEST)
            if record.get("format", FORMAT) > FORMAT:
                raise UserError(f"{self.folder} was written by a newer Clozeline; upgrade, or use another store")
            return Manifest.model_validate(record)
        except ValueError as error:
            raise CorruptArtifactError(
                f"{self.folder}/{MANIFEST} is corrupt; `clozeline run` makes it again"
            ) from error

    @cached_property
    def has_valid_manifest(self) -> bool:
        try:
            return self.manifest.digest == compute_digest(self.manifest.files)
        except CorruptArtifactError:
            return False

    @cached_property
    def artifact(self) -> Artifact:
        return Artifact(VerifiedFolder.for_attempt(self.folder), self.manifest.result)

    @property
    def failure(self) -> str | None:
        """The error that ended it."""
        return self.folder.read(FAILURE).decode() if self.folder.has(FAILURE) else None

    @property
    def records_claims(self) -> bool:
        """False if release 0.1.0 began it: any project may then use it without a claim."""
        return "started" in self.start

    def claim(self, spec: Spec, stage: str) -> None:
        claim = Claim(stage=stage, spec_file=str(spec.folder / spec.file_name))
        self.claims.write_json(spec.project_id, claim.model_dump())

    def read_claims(self) -> dict[str, Claim]:
        """Return the claims by project id."""
        return {name: Claim(**self.claims.read_json(name)) for name in self.claims.names() if "@" in name}

    def get_timestamp(self) -> float:
        """Return when it finished, or else when it started, or else 0."""
        if self.is_finished and self.has_valid_manifest:
            return datetime.fromisoformat(self.manifest.finished).timestamp()
        return self.start.get("started", 0)

    def note_failure(self, message: str) -> None:
        with suppress(OSError):  # the store may be what failed
            if self.folder.has(START):
                self.folder.write(FAILURE, redact(message).encode(errors="replace"))

    def damage(self) -> str | None:
        """What is wrong with the stored files, as far as a listing shows or an earlier read has found."""
        if self.folder.has(CORRUPTION_MARKER):
            return self.folder.read(CORRUPTION_MARKER).decode(errors="replace") or "it is marked as corrupt"
        return self._check_listing()

    def verify(self) -> str | None:
        """Hash every stored file and return the first problem. Sets or clears the marker that `damage` reads."""
        if problem := self._check_listing():
            return problem
        files = self.manifest.files
        checksums = self._compute_checksums({name: file.size for name, file in files.items()})
        if corrupt_names := [name for name, file in files.items() if checksums[name].sha256 != file.sha256]:
            problem = describe_corrupt_file(corrupt_names[0])
            self.folder.write(CORRUPTION_MARKER, problem.encode())
            return problem
        if self.folder.has(CORRUPTION_MARKER):
            self.folder.delete(CORRUPTION_MARKER)
        if read_block_checksums(self.folder) != dict(checksums.values()):
            with suppress(OSError):  # a read-only store is still verified, by whole files
                write_block_checksums(self.folder, checksums.values())
        return None

    def _check_listing(self) -> str | None:
        if not self.has_valid_manifest:
            return "its manifest is corrupt"
        sizes = self.output.sizes()
        for name, file in self.manifest.files.items():
            if sizes.get(name) != file.size:
                return f"its stored file {name} {'has another size' if name in sizes else 'is missing'}"
        return None

    def hash_output(self) -> dict[str, StoredFile]:
        """Return the manifest's `files`, and store their block checksums."""
        self.output.delete_drafts()
        sizes = self.output.sizes()
        checksums = self._compute_checksums(sizes)
        write_block_checksums(self.folder, checksums.values())
        return {name: StoredFile(size=size, sha256=checksums[name].sha256) for name, size in sizes.items()}

    def _compute_checksums(self, sizes: dict[str, int]) -> dict[str, FileChecksums]:
        files = [(f"{self.output.path}/{name}", size) for name, size in sizes.items()]
        return dict(zip(sizes, compute_checksums(self.root.filesystem, files), strict=True))

    def remove(self) -> None:
        self.folder.delete(MANIFEST)  # first, so that a removal cut short leaves no artifact with holes
        self.folder.remove()


class Store:
    def __init__(self, root: Folder) -> None:
        self.root = root
        # A leading underscore keeps these apart from the kinds of stage.
        self.leases = root / "_leases"
        self.tracking = root / "_tracking"
        self.reports = self.tracking / "reports"
        self.predictions = root / "_predictions"
        self.uploads = root / UPLOADS
        self.shipments = root / "_jobs"
        self.probes = root / "_probes"
        self._latest = root / "_latest"

    def attempts(self, kind: str, fingerprint: str) -> list[Attempt]:
        """Newest first."""
        names = [name for name in (self.root / kind / fingerprint).names() if fullmatch(r"\d+-[0-9a-f]{8}", name)]
        found = [Attempt(self.root, f"{kind}/{fingerprint}/{name}") for name in names]
        return sorted(found, key=lambda attempt: (attempt.number, attempt.location), reverse=True)

    def all_attempts(self) -> Iterator[Attempt]:
        """Only folders with the store's own shape, whatever else the user keeps there."""
        for kind in self.root.folders():
            for fingerprint in (self.root / kind).folders():
                if fullmatch(f"[0-9a-f]{{{LENGTH}}}", fingerprint):
                    yield from self.attempts(kind, fingerprint)

    def current(self, kind: str, fingerprint: str) -> Attempt | None:
        return next((attempt for attempt in self.attempts(kind, fingerprint) if attempt.is_finished), None)

    def is_being_made(self, kind: str, fingerprint: str) -> bool:
        live = live_leases(self.leases)
        return any(one.start.get("lease") in live and not one.is_finished for one in self.attempts(kind, fingerprint))

    def resumable(self, kind: str, fingerprint: str) -> list[Attempt]:
        """Abandoned attempts, newest first, back to the last one that finished or was forced to start afresh."""
        live = live_leases(self.leases)
        found = []
        for attempt in self.attempts(kind, fingerprint):
            if attempt.is_finished:
                break
            if attempt.start and attempt.start["lease"] not in live:
                found.append(attempt)
                if attempt.start["forced"]:
                    break
        return found

    def begin(self, kind: str, fingerprint: str, lease: str, forced: bool) -> tuple[Attempt, list[Attempt]]:
        """A new attempt, and those whose work it may adopt."""
        earlier = [] if forced else self.resumable(kind, fingerprint)
        number = max((attempt.number for attempt in self.attempts(kind, fingerprint)), default=0) + 1
        attempt = Attempt(self.root, f"{kind}/{fingerprint}/{number}-{uuid.uuid4().hex[:8]}")
        tracking_key = earlier[0].start["tracking_key"] if earlier else uuid.uuid4().hex
        attempt.folder.write_json(
            START, {"lease": lease, "forced": forced, "tracking_key": tracking_key, "started": time.time()}
        )
        return attempt, earlier

    def commit(self, attempt: Attempt, manifest: Manifest, sources: dict[str, dict[str, str]]) -> None:
        if sources:
            attempt.folder.write_json(SOURCES, sources, compact=True)
        attempt.folder.write(MANIFEST, manifest.model_dump_json(indent=2).encode())
        attempt.work.remove()
        attempt.scratch.remove()
        live = live_leases(self.leases)
        for other in self.attempts(manifest.recipe.kind, attempt.fingerprint):
            if other.number < attempt.number and not other.is_finished and other.start.get("lease") not in live:
                other.remove()

    def latest(self, spec: Spec, stage: str) -> Attempt | None:
        """What the stage of this name last made or reused. It explains changes, and never decides freshness."""
        if attempt := self._read_latest(spec.project_id, stage):
            return attempt
        same_name_ids = [name for name in self._latest.folders() if name.startswith(f"{escape_name(spec.name)}@")]
        related_ids = [name for name in same_name_ids if is_related_project(spec.project_id, name)]
        if attempts := [attempt for name in related_ids if (attempt := self._read_latest(name, stage))]:
            return max(attempts, key=Attempt.get_timestamp)
        return self._read_latest(escape_name(spec.name), stage)  # release 0.1.0 had no project ids

    def _read_latest(self, project_id: str, stage: str) -> Attempt | None:
        with suppress(FileNotFoundError):
            attempt = Attempt(self.root, (self._latest / project_id).read(stage).decode())
            if attempt.is_finished:
                return attempt
        return None

    def remember(self, spec: Spec, stage: str, attempt: Attempt) -> None:
        if self._read_latest(spec.project_id, stage) != attempt:
            attempt.claim(spec, stage)
            (self._latest / spec.project_id).write(stage, attempt.location.encode())

    def list_latest_locations(self) -> set[str]:
        """Return the location that each stage of each project last made or reused."""
        directories = [self._latest / name for name in self._latest.folders()]
        return {directory.read(stage).decode() for directory in directories for stage in directory.names()}

    def list_other_projects(self, spec: Spec) -> set[str]:
        return set(self._latest.folders()) - {spec.project_id, escape_name(spec.name)}

    def mlflow_run_id(self, tracking_key: str) -> str | None:
        """Kept apart from the manifest: MLflow may be out of reach when a stage finishes."""
        name = f"ids/{tracking_key}"
        return self.tracking.read(name).decode() if self.tracking.has(name) else None

    def note_mlflow_run_id(self, tracking_key: str, run_id: str) -> None:
        self.tracking.write(f"ids/{tracking_key}", run_id.encode())

    def mlflow_model(self, tracking_key: str) -> str | None:
        """Its URI, once all of it has been sent."""
        name = f"models/{tracking_key}"
        return self.tracking.read(name).decode() if self.tracking.has(name) else None

    def note_mlflow_model(self, tracking_key: str, uri: str) -> None:
        self.tracking.write(f"models/{tracking_key}", uri.encode())
