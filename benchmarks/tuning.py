"""Fine-tuning BERT-base on SST-2, and predicting with it, beside `Trainer`."""

import gzip
from collections.abc import Callable
from functools import partial

from benchmarks.precision import ATTENTION
from benchmarks.project import HERE, Contender, Contest, Project, script, seconds_for, settings_of

BATCHINGS = {"`Trainer` with dynamic padding": "padded", "`Trainer`, grouped by length": "grouped"}
SENTENCES = 3000


def _texts(project: Project) -> str:
    lines = gzip.decompress((HERE / "data/sst2/train.tsv.gz").read_bytes()).decode().splitlines()[1:]
    path = project.folder / "sentences.txt"
    path.write_text("".join(line.partition("\t")[2] + "\n" for line in lines[:SENTENCES]))
    return str(path)


def fine_tuning(project: Project) -> Contest:
    arguments = ["train", project.path("uncased"), HERE / "data/sst2/train.tsv.gz"]
    peers = {
        name: settings_of("trainer_tuning", [*arguments, batching], ["sdpa", "eager", f"{ATTENTION} compiled"])
        for name, batching in BATCHINGS.items()
    }
    return Contest("BERT-base fine-tuning", "tokens/s", {"Clozeline": partial(project.speed, "sentiment")}, peers)


def prediction(project: Project) -> Contest:
    """Whole commands, from a file of texts to their labels."""
    model, texts = project.path("sentiment"), _texts(project)

    def peer(batching: str) -> dict[str, Contender]:
        run = partial(script, "trainer_tuning", "predict", model, texts, batching)
        return {setting: partial(seconds_for, partial(run, setting)) for setting in ("sdpa 8", "sdpa 64", "eager 32")}

    ours = partial(seconds_for, partial(project.clozeline, "predict", "sentiment", "--input", texts))
    peers = {name: peer(batching) for name, batching in BATCHINGS.items()}
    return Contest(f"BERT-base prediction, {SENTENCES:,} sentences", "s", {"Clozeline": ours}, peers)


CASES: dict[str, Callable[[Project], Contest]] = {"fine-tuning": fine_tuning, "prediction": prediction}
