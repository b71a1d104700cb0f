"""Word vectors beside gensim: the same tokens, options and cores, and then the same scorer."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import fs

from benchmarks.project import Contest, Project, script, seconds_for
from pipeline.folder import Folder
from pipeline.stage import SourceFile
from stages.corpus.documents import Corpus
from stages.tokenization.vocabulary import Vocabulary
from stages.vectors.files import read_vectors
from stages.vectors.scoring import score_vectors
from stages.vectors.stored import Vectors, words_of
from stages.vectors.tokens import document_ids

BLAS_SETTINGS = {
    "one BLAS thread": {"OPENBLAS_NUM_THREADS": "1"},
    "one BLAS thread, AVX2": {"OPENBLAS_NUM_THREADS": "1", "OPENBLAS_CORETYPE": "Haswell"},
    "BLAS as installed": {},
}
TRIAL_CHARACTERS = 5_000_000
LINE_WORDS = 1000
"""gensim lets a batch's last line overflow, and skips the words that do not fit: about 4% of whole articles."""


@dataclass(frozen=True)
class Prepared:
    project: Project
    text: Path
    tokens: int
    blas: str


@cache
def _prepared(parent: Project) -> Prepared:
    """A corpus and vocabulary for us, their tokens as text for gensim, and its best BLAS setting on a sample."""
    stages = {
        "corpus": {"uses": "ingest", "sources": [{"path": parent.corpus, "format": "wikiextractor"}]},
        "words": {"uses": "vocab", "corpus": "corpus", "kind": "word"},
        "vectors": {"uses": "embed", "corpus": "corpus", "vocab": "words", "epochs": parent.epochs},
    }
    project = Project(parent.folder / "vectors", parent.corpus)
    project.folder.mkdir(parents=True, exist_ok=True)
    (project.folder / "pipeline.yaml").write_text(json.dumps({"name": "benchmarks", "stages": stages}))
    vocabulary = Vocabulary.load(Folder.at(project.made("words")["path"]))
    words = np.array(words_of(vocabulary), object)

    text, sample, tokens = project.folder / "tokens.txt", project.folder / "sample.txt", 0
    with text.open("w", encoding="utf-8") as file:
        for chunk in Corpus(Folder.at(project.made("corpus")["path"])).chunks("train"):
            ids = document_ids(vocabulary, chunk)
            tokens += int((ids != vocabulary.eod).sum())
            file.writelines(lines_of(ids, words, vocabulary.eod))
    with text.open(encoding="utf-8") as file:
        sample.write_text(file.read(TRIAL_CHARACTERS), encoding="utf-8")
    trials = {blas: _gensim_seconds(sample, "skipgram", 1, blas) for blas in BLAS_SETTINGS}
    for blas, seconds in trials.items():
        print(f"  trying gensim, {blas}: {seconds:.2f} s", file=sys.stderr)
    return Prepared(project, text, tokens, min(trials, key=trials.__getitem__))


def lines_of(ids: np.ndarray, words: np.ndarray, end: int) -> Iterator[str]:
    for document in np.split(ids, np.flatnonzero(ids == end) + 1):
        spelt = words[document[:-1]]
        yield from (" ".join(spelt[first : first + LINE_WORDS]) + "\n" for first in range(0, len(spelt), LINE_WORDS))


def _gensim_seconds(text: Path, method: str, epochs: int, blas: str) -> float:
    arguments = str(text), method, str(epochs), str(text.with_suffix(".bin"))
    return float(script("gensim_training", *arguments, environment=BLAS_SETTINGS[blas]))


def contest(method: str, parent: Project) -> Contest:
    ready, choice = _prepared(parent), f"--set=vectors.method={method}"
    project, words = ready.project, ready.tokens * parent.epochs

    def whole_run() -> float:
        with tempfile.TemporaryDirectory() as empty:  # so that each run compiles the kernel
            cold = {"NUMBA_CACHE_DIR": empty}
            return words / seconds_for(lambda: project.clozeline("run", "vectors", choice, "--force", environment=cold))

    def epochs_of_that_run() -> float:
        return project.made("vectors", choice)["metrics"]["tokens_per_second"]

    def scores() -> None:
        written, output = ready.text.with_suffix(".bin"), Folder.at(project.folder / "scored")
        read_vectors(SourceFile(written.name, fs.LocalFileSystem(), str(written), written.stat().st_size), output)
        sides = Vectors(Folder.at(project.made("vectors", choice)["path"])), Vectors(output)
        for path in parent.word_sets:
            task, metric, examples = _examples(path)
            ours, theirs = (score_vectors(side, None, examples, task, output).metrics[metric] for side in sides)
            row = f"Clozeline / gensim | {ours:.3f} / {theirs:.3f} {metric} | last round | {ours - theirs:+.3f}"
            print(f"| {method}, {Path(path).name} | {row} |", flush=True)

    ours = {"Clozeline, whole run": whole_run, "Clozeline, epochs alone": epochs_of_that_run}
    theirs: dict[str, Callable[[], float]] = {
        ready.blas: lambda: words / _gensim_seconds(ready.text, method, parent.epochs, ready.blas)
    }
    return Contest(f"{method}, epochs: {parent.epochs}", "words/s", ours, {"gensim, epochs alone": theirs}, scores)


def _examples(path: str) -> tuple[str, str, pa.Table]:
    """A line holds two words and a score, or four words."""
    with pa.input_stream(path) as stream:
        rows = [line.split() for line in stream.read().decode().splitlines() if line.strip() and line[0] != ":"]
    if len(rows[0]) == 4:
        return "analogy", "accuracy", pa.table({"section": [""] * len(rows), "words": rows})
    firsts, seconds, labels = zip(*rows, strict=True)
    return "similarity", "spearman", pa.table({"text": firsts, "text_pair": seconds, "label": list(map(float, labels))})


CASES = {method: partial(contest, method) for method in ("skipgram", "cbow", "fasttext")}
