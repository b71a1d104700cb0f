"""Tells apart the projects that share a store. A spec's name cannot: by default it is `pipeline` in all of them."""

import os
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from pipeline.folder import Folder
from pipeline.hashing import hash_data

TOKEN_FILE = "project-token"
PART_LENGTH = 12


def compute_project_id(name: str, spec_file: Path, state_directory: Path, store: Folder) -> str:
    """Return `NAME@TOKEN-LOCATION`.

    The random token separates projects with one path on different machines, and the location separates copies of one
    project. The location is relative to a local store, so a project that moves with its store keeps its id.
    """
    location = str(spec_file.parent.resolve() / spec_file.name)
    if store.is_local:
        location = os.path.relpath(location, os.path.realpath(store.path))
    token = hash_data(_load_or_create_token(state_directory))
    return f"{escape_name(name)}@{token[:PART_LENGTH]}-{hash_data(location)[:PART_LENGTH]}"


def is_related_project(project_id: str, other_id: str) -> bool:
    """Return whether the ids may be of one project that was renamed, moved or copied, or lost its state directory."""
    parts = project_id.partition("@")[2].split("-")
    other_parts = other_id.partition("@")[2].split("-")
    return not set(parts).isdisjoint(other_parts)


def escape_name(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")


def _load_or_create_token(state_directory: Path) -> str:
    state = Folder.at(state_directory)
    if not state.has(TOKEN_FILE):
        with suppress(OSError):  # a read-only project is identified by its location alone
            state.write(TOKEN_FILE, uuid.uuid4().hex.encode())
    return state.read(TOKEN_FILE).hex() if state.has(TOKEN_FILE) else ""
