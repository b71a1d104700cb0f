"""Answers a large file on the workers. Its pieces and their answers wait in the store, named by their content."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from pipeline import cluster, preflight
from pipeline.display import Display
from pipeline.errors import CorruptArtifactError
from pipeline.folder import Folder
from pipeline.hashing import prepend_crc, strip_crc
from pipeline.journal import Journal
from pipeline.news import News, Notice, Progress
from pipeline.options import DeviceResources
from pipeline.portable import PortableStage
from pipeline.queries import Query, answers, json_line
from pipeline.spec import about
from pipeline.stage import Artifact, Stage
from pipeline.store import Attempt, Store

PIECE_ROWS, PIECE_CHARACTERS = 2048, 1 << 22
ORDER = "order.json"


class Order(BaseModel):
    """All that the driver needs, which may be on a head that has no spec."""

    name: str
    stage: PortableStage
    location: str
    options: dict[str, Any]
    resources: DeviceResources
    pieces: list[str]


def cut(queries: Iterable[Query]) -> Iterator[list[Query]]:
    piece: list[Query] = []
    characters = 0
    for query in queries:
        piece.append(query)
        characters += len(query) if isinstance(query, str) else sum(map(len, query))
        if len(piece) == PIECE_ROWS or characters >= PIECE_CHARACTERS:
            yield piece
            piece, characters = [], 0
    if piece:
        yield piece


def answer_piece(stage: Stage, artifact: Artifact, options: Mapping[str, Any], piece: Sequence[Query]) -> bytes:
    return "".join(f"{json_line(one)}\n" for one in answers(stage, artifact, piece, options)).encode()


@dataclass(frozen=True)
class Bulk:
    store: Store
    key: str

    @property
    def folder(self) -> Folder:
        return self.store.predictions / self.key

    def delete_corrupt_files(self) -> None:
        """Delete the corrupt pieces and answers of an interrupted command, so that they are made again."""
        for directory in (self.folder / "pieces", self.folder / "answers"):
            for name in directory.names():
                if strip_crc(directory.read(name)) is None:
                    directory.delete(name)

    def put(self, pieces: Iterable[list[Query]]) -> tuple[list[str], int]:
        """Gives the pieces' names, in order, and how many rows they hold."""
        names, rows, present = [], 0, set((self.folder / "pieces").names())
        for piece in pieces:
            content = json.dumps(piece, ensure_ascii=False).encode()
            names.append(name := hashlib.sha256(content).hexdigest()[:32])
            rows += len(piece)
            if name not in present:
                (self.folder / "pieces").write(name, prepend_crc(content))
                present.add(name)
        return names, rows

    def unanswered(self, order: Order) -> list[str]:
        answered = set((self.folder / "answers").names())
        return [name for name in dict.fromkeys(order.pieces) if name not in answered]

    def answer(self, order: Order, stage: Stage, address: str | None, display: Display) -> None:
        def deliver(news: News) -> None:
            if isinstance(news, Progress):
                display.progress(news)
            elif isinstance(news, Notice):
                display.notice(news)

        left, artifact = self.unanswered(order), Attempt(self.store.root, order.location).artifact
        with cluster.connect(address) as connected:
            share = preflight.allocate(order.name, order.resources, connected.capacity)
            if address:
                preflight.probe_nodes(self.store, [], connected)
            preflight.check_cuda_if_used([share], connected)
            display.started(order.name, f"{len(left):,} of {len(order.pieces):,} pieces to answer")
            journal = Journal(Attempt(self.store.predictions, self.key), [], None)
            workers = connected.workers(share, connected.reporter(order.name, deliver), journal, runs_network=True)
            work = partial(_answer_stored, stage, artifact, order.options, self.folder, share.gpus > 0)
            with about(order.name):
                for _ in workers.map(work, left, "answering"):
                    pass

    def collect(self, order: Order) -> Iterator[bytes]:
        return (_read_verified(self.folder / "answers", name) for name in order.pieces)


def _read_verified(directory: Folder, name: str) -> bytes:
    payload = strip_crc(directory.read(name))
    if payload is None:
        raise CorruptArtifactError(f"{directory}/{name} does not match its checksum; run the same command again")
    return payload


def _answer_stored(
    stage: Stage, artifact: Artifact, options: Mapping[str, Any], folder: Folder, has_gpu: bool, name: str
) -> None:
    if not has_gpu:  # Ray leaves them all in sight
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    queries = json.loads(_read_verified(folder / "pieces", name))
    piece = [query if isinstance(query, str) else tuple(query) for query in queries]
    (folder / "answers").write(name, prepend_crc(answer_piece(stage, artifact, options, piece)))
