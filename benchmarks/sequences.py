"""Translation beside Marian, and the LSTMs beside the machine's matrix rate."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.precision import PRECISION
from benchmarks.project import HERE, Contender, Contest, Project, figure, matrix_rate, settings_of

SETTINGS = (f"{PRECISION} sdpa", f"{PRECISION} eager")
SEARCH_SETTINGS = tuple(f"{setting} {sentences}" for setting in SETTINGS for sentences in (64, 256))


def _translation_project(parent: Project) -> Project:
    return replace(parent, folder=parent.folder / "translation", spec="translation.yaml")


def marian_training(parent: Project) -> Contest:
    project = _translation_project(parent)
    speed = partial(project.speed, "translator", epochs=0.2, resources={})
    ours: dict[str, Contender] = {"Clozeline": partial(speed, optimizer="adamw"), "Clozeline, Muon": speed}
    peer = settings_of("marian", ["train", project.path("translator", epochs=0.01), project.path("rows")], SETTINGS)
    return Contest("Translation training", "tokens/s", ours, {"`MarianMTModel`": peer})


def marian_decoding(parent: Project) -> Contest:
    model = _translation_project(parent).path("translator")
    arguments = "translate", model, HERE / "data/multi30k/test_2016_flickr.en.gz"
    ours: dict[str, Contender] = {"Clozeline": partial(figure, "marian", *arguments, "ours")}
    peer = settings_of("marian", arguments, SEARCH_SETTINGS)
    return Contest("Beam search", "sentences/s", ours, {"`MarianMTModel`": peer})


def lstm(project: Project) -> Contest:
    """Only the products that every token takes part in count: for ELMo, not its CNN or the softmax's rare clusters."""

    def rate(stage: str) -> float:
        speed = project.speed(stage)
        config = json.loads(Path(project.manifest(stage)["path"], "config.json").read_text())
        width, inner, layers = config["width"], config["inner"], config["layers"]
        if stage == "elmo":
            products = layers * (4 * inner * (width + inner) + inner * width) + 2000 * width
        else:
            sizes = [width, *[inner] * (layers - 1), width]
            products = sum(4 * own * (below + own) for below, own in pairwise(sizes))
            products += config["vocab_size"] * width
        return 6 * products * speed / 1e9

    ours: dict[str, Contender] = {name: partial(rate, name) for name in ("awd-lstm", "elmo")}
    peak: dict[str, Contender] = {PRECISION: matrix_rate}
    return Contest("LSTM pretraining", "GFLOP/s", ours, {"A 2,048-square product": peak})


CASES: dict[str, Callable[[Project], Contest]] = {
    "marian-training": marian_training,
    "marian-decoding": marian_decoding,
    "lstm": lstm,
}
