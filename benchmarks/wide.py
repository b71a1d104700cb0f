"""python -m benchmarks.wide 'enwiki/*/wiki_*' [INPUT...]: data stages and commands, on awkward inputs."""

import glob
import json
import re
import string
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa

from benchmarks.project import HERE, Project, overrides_of, seconds_for

STAGES = ("corpus", "wordpieces", "masks")
Options = dict[str, dict[str, Any]]


def articles_of(corpus: str) -> list[str]:
    texts = (pa.input_stream(file).read().decode() for file in sorted(glob.glob(corpus)))
    return [" ".join(doc.split("\n")[2:]) for text in texts for doc in text.strip().split("</doc>")[:-1]]


def _source(path: Path, **options: str) -> Options:
    return {"corpus": {"sources": [{"path": str(path), **options}]}}


def one_file(copies: int, folder: Path, articles: list[str]) -> Options:
    """Each copy spells long names its own way, so that the distinct words grow as they would in more text."""
    lines = [json.dumps({"text": f"Copy \ue000. {text}"}, ensure_ascii=False) + "\n" for text in articles]
    lines = [re.sub(r"\b[A-Z][a-z]{6,}", "\\g<0>\ue000", line) for line in lines]
    with (folder / "all.jsonl").open("w") as file:
        for letter in ["", *string.ascii_lowercase][:copies]:
            file.writelines(line.replace("\ue000", letter) for line in lines)
    return _source(folder)


def tiny_files(folder: Path, articles: list[str]) -> Options:
    for number in range(50_000):
        (folder / f"{number}.txt").write_text(f"{number}. {articles[number % len(articles)][:300]}")
    return _source(folder, documents="file")


def long_documents(folder: Path, articles: list[str]) -> Options:
    for number in range(6):
        (folder / f"{number}.txt").write_text("\n".join(articles[number::6]))
    return _source(folder, documents="file")


def million_words(folder: Path, articles: list[str]) -> Options:
    made_up = (" ".join(f"w{number * 120 + word}" for word in range(120)) for number in range(len(articles)))
    texts = [f"{text} {words}." for text, words in zip(articles, made_up, strict=True)]
    return one_file(1, folder, texts) | {"wordpieces": {"kind": "word", "size": 10**6, "min_count": 1}}


def chinese(folder: Path, articles: list[str]) -> Options:
    return _source(HERE / "data/zh_shopping/*.gz", text="review") | {"masks": {"whole_words": True}}


INPUTS: dict[str, Callable[[Path, list[str]], Options]] = {
    "one-file": partial(one_file, 1),
    "ten-times": partial(one_file, 10),
    "tiny-files": tiny_files,
    "long-documents": long_documents,
    "million-words": million_words,
    "chinese": chinese,
}


def _with_peak_memory(work: Callable[[], object]) -> tuple[float, int]:
    """Its seconds, and the greatest proportional set size of all the processes under this one."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(seconds_for, work)
        while wait([running], timeout=0.5).not_done:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)))
    return running.result(), peak


def main(corpus: str, *names: str) -> None:
    articles = articles_of(corpus)
    heads = [
        "Input",
        "Text",
        "Words",
        "`ingest`",
        "`vocab`",
        "`shard`",
        "`run`",
        "Memory",
        "`plan`",
        "rerun",
        "`inspect`",
        "`report`",
    ]
    print("| " + " | ".join(heads) + " |\n" + "| --- " * len(heads) + "|")
    for name in names or INPUTS:
        with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as folder:
            project, options = Project(Path(folder), corpus), INPUTS[name](Path(inputs), articles)
            chosen = [each for stage, own in options.items() for each in overrides_of(stage, **own)]
            whole, peak = _with_peak_memory(partial(project.clozeline, "run", "masks", *chosen))
            made = [project.manifest(stage, *chosen) for stage in STAGES]
            cells = [name, f"{made[0]['counts']['bytes'] / 1e6:,.0f} MB", f"{made[1]['counts']['distinct_words']:,}"]
            cells += [f"{each['seconds']:.1f}" for each in made]
            cells += [f"{whole:.1f}", f"{peak / 1e9:.2f} GB"]
            for command, *more in (["plan"], ["run"], ["inspect"], ["report", f"--output={folder}/report.html"]):
                cells.append(f"{seconds_for(partial(project.clozeline, command, 'masks', *more, *chosen)):.1f}")
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
