"""python -m benchmarks.tour [DIR]: each family and task, from training to `predict`. DIR keeps the models."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa

from benchmarks.project import HERE, Project, seconds_for

TEXTS = 1000
FORMS = {
    **dict.fromkeys(["bert", "modernbert", "xlnet"], "{} [MASK]"),
    **dict.fromkeys(["transformer-xl", "gpt", "awd-lstm", "elmo", "transformer", "classification", "tagging"], "{}"),
    **dict.fromkeys(["regression", "qa"], "{0}\t{0}"),
    "fasttext": "{:.2}",
}
"""What each model is asked about a headline."""


def main(keep: str | None = None) -> None:
    lines = pa.input_stream(HERE / "data/thucnews/dev.txt.gz").read().decode().splitlines()
    headlines = [line.partition("\t")[0].replace(" ", "") for line in lines[:TEXTS]]
    print(f"| Model | Its stage | `evaluate` | `predict`: 1 text | {TEXTS:,} texts |\n{'| --- ' * 5}|")
    with tempfile.TemporaryDirectory() as folder:
        project, texts = Project(Path(keep or folder).absolute(), "", spec="tour.yaml"), Path(folder, "texts.txt")
        project.clozeline("run")
        for stage, form in FORMS.items():
            is_scored = f"{stage}-score:" in (HERE / project.spec).read_text()
            cells = [stage, f"{project.manifest(stage)['seconds']:.1f}"]
            cells.append(f"{project.manifest(f'{stage}-score')['seconds']:.1f}" if is_scored else "")
            texts.write_text("".join(form.format(headline) + "\n" for headline in headlines))
            for text in (form.format(headlines[0]), f"--input={texts}"):
                cells.append(f"{seconds_for(partial(project.clozeline, 'predict', stage, text)):.1f}")
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
