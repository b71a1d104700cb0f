"""Pretraining's speed: beside `transformers`, on more workers, and at its start."""

import sys
from collections.abc import Callable
from functools import partial

from benchmarks.precision import ATTENTION, PRECISION
from benchmarks.project import Contender, Contest, Project, figure, settings_of
from pipeline.folder import Folder
from stages.models.registry import SIZES
from stages.objectives.shards import Shards
from stages.tokenization.spans import from_lists
from stages.training.samplers import sample_rows

BERT_SETTINGS = [f"{PRECISION} {way}" for way in ("sdpa", "eager", f"{ATTENTION} compiled")]
VOCABULARY, MASK_RATE = 30522, 0.15


def _optimizers(project: Project, stage: str) -> dict[str, Contender]:
    """The peer's, and the default one, which does more work in each step."""
    names = {"Clozeline": "adamw", "Clozeline, Muon": "muon"}
    return {name: partial(project.speed, stage, optimizer=optimizer) for name, optimizer in names.items()}


def _useful_flops(size: str, shards: str) -> float:
    """For a token, in both passes. Beyond its keys and values, the last layer is of use only at the targets."""
    layers, width = SIZES[size]
    lengths = from_lists(sample_rows(Shards(Folder.at(shards)).split("train"), 2048)["tokens"])[1]
    length = float(lengths @ lengths / lengths.sum())
    block, keys_and_values = 12 * width**2 + 2 * length * width, 2 * width**2
    at_targets = block - keys_and_values + width**2 + VOCABULARY * width
    return 6 * ((layers - 1) * block + keys_and_values + MASK_RATE * at_targets)


def bert(size: str, length: int, project: Project) -> Contest:
    shards = "masks" if length == 128 else "long-masks"
    rows, steps = (8192 // length, 24) if size == "mini" else (4096 // length, 4)
    options = {"shards": shards, "size": size, "batch_size": rows, "steps": steps, "log_steps": steps // 4}
    ours: dict[str, Contender] = {"Clozeline": partial(project.speed, "bert", optimizer="adamw", **options)}
    if (size, length) == ("mini", 128):
        ours["Clozeline, Muon"] = partial(project.speed, "bert", **options)
    peer = settings_of("transformers_training", ["bert", project.path(shards), size, rows], BERT_SETTINGS)
    work = f"BERT-{size} pretraining, length {length}"
    return Contest(
        work, "tokens/s", ours, {"`BertForPreTraining`": peer}, flops=_useful_flops(size, project.path(shards))
    )


def compare_small_batches(project: Project) -> Contest:
    """Muon's orthogonalization takes the same time for any batch, so its cost shows most on a small one."""
    speed = partial(project.speed, "bert", batch_size=32, steps=24, log_steps=6)
    contenders: dict[str, Contender] = {"Clozeline": speed, "compiled": partial(speed, resources={"compile": True})}
    peer = settings_of("transformers_training", ["bert", project.path("masks"), "mini", 32], BERT_SETTINGS)
    return Contest("BERT-mini pretraining with Muon, 32 rows", "tokens/s", contenders, {"`BertForPreTraining`": peer})


def measure_loader(project: Project) -> Contest:
    """Measure the loader alone, on each kind of shards."""
    names = "masks", "long-masks", "packed", "orders"
    return Contest(
        "The loader", "tokens/s", {name: partial(figure, "loading", project.path(name)) for name in names}, {}
    )


def xlnet(project: Project) -> Contest:
    names = {"with its collator": "xlnet-collator", "given only target rows": "xlnet-targets"}
    peers = {
        f"`XLNetLMHeadModel` {name}": settings_of(
            "transformers_training", [peer, project.path("orders"), "mini", 64], [PRECISION, f"{PRECISION} compiled"]
        )
        for name, peer in names.items()
    }
    return Contest("XLNet-mini pretraining", "tokens/s", _optimizers(project, "xlnet"), peers)


def workers(project: Project) -> Contest:
    def speed(count: int) -> Contender:
        resources = {"workers": count, "cpus": 1}
        return partial(project.speed, "bert", batch_size=128, steps=12, log_steps=3, resources=resources)

    peers = {"One worker": {"one core": speed(1)}}
    return Contest("BERT-mini pretraining, 128 rows a step", "tokens/s", {"Two workers": speed(2)}, peers)


def start_up(project: Project) -> Contest:
    def seconds() -> float:
        project.clozeline("run", "one-step", "another-step", "--force")
        return project.manifest("another-step")["seconds"]

    return Contest("A second training stage, of one step", "s", {"Clozeline": seconds}, {})


def memory(project: Project) -> Contest:
    scores = "remembering", "made-to-forget", "never-remembering"
    project.clozeline("run", *scores)
    for stage in scores:
        print(f"  {stage}: perplexity {project.made(stage)['metrics']['perplexity']:.1f}", file=sys.stderr)
    speed = partial(figure, "sliding_window", project.path("with-memory"), project.path("stream"))
    window: dict[str, Contender] = {"same context": partial(speed, "window")}
    return Contest(
        "Transformer-XL scoring", "tokens/s", {"With memory": partial(speed, "memory")}, {"A sliding window": window}
    )


CASES: dict[str, Callable[[Project], Contest]] = {
    f"bert-{size}-{length}": partial(bert, size, length) for size in ("mini", "base") for length in (128, 512)
}
CASES |= {"bert-mini-32-rows": compare_small_batches, "loader": measure_loader}
CASES |= {"xlnet": xlnet, "workers": workers, "start-up": start_up, "memory": memory}
