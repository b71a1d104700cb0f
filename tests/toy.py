"""Small made-up corpora, and the artifacts built from them."""

import json
import random

import pyarrow as pa

from stages.dataset import Dataset
from stages.ingest import Ingest
from stages.objectives.shards import Shards
from stages.shard import Shard
from stages.vocab import Vocab
from tests.harness import run_stage

NOUNS = {"good": ["sunshine", "friendship", "garden", "music"], "bad": ["thunder", "darkness", "swamp", "noise"]}
VERBS = ["follows", "brings", "hides", "outlasts", "resembles"]


def reviews(count, seed=0):
    """(text, label) pairs, sorted by label. The nouns give the label away."""
    chance = random.Random(seed)
    rows = []
    for number in range(count):
        label = "bad" if number < count // 2 else "good"
        sentences = [
            f"The {chance.choice(NOUNS[label])} {chance.choice(VERBS)} {'very ' * chance.randrange(4)}"
            f"old {chance.choice(NOUNS[label])}."
            for _ in range(chance.randint(3, 9))
        ]
        rows.append((" ".join(sentences), label))
    return rows


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(dict(zip(("text", "label"), row, strict=False))) + "\n" for row in rows)
    path.write_text("".join(lines), encoding="utf-8")
    return str(path)


def write_conll(path, count, seed=0):
    """Each noun is an entity of its mood, in IOB1."""
    moods = {noun: f"I-{mood}" for mood, nouns in NOUNS.items() for noun in nouns}
    sentences = (text.replace(".", " .").split() for text, _ in reviews(count, seed))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join("".join(f"{word} {moods.get(word, 'O')}\n" for word in words) for words in sentences))
    return str(path)


def write_squad(path, count, seed=0):
    """The answer is the passage's one good noun, which a third of them lack."""
    chance, paragraphs = random.Random(seed), []
    for number, (text, _) in enumerate(reviews(2 * count, seed)[:count]):
        answer, start = chance.choice(NOUNS["good"]), text.index(" old ", chance.randrange(text.rindex(" old "))) + 5
        answers = [{"text": answer, "answer_start": start}] if number % 3 else []
        question = {"id": str(number), "question": "The garden", "answers": answers, "is_impossible": not answers}
        paragraphs.append({"context": f"{text[:start]}{answer} {text[start:]}" if answers else text, "qas": [question]})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"data": [{"title": "Moods", "paragraphs": paragraphs}]}))
    return str(path)


def corpus_of(folder, documents, validation=0.1, **vocab):
    """The inputs of a `shard` stage."""
    source = {"path": write_rows(folder / "documents.jsonl", [(text,) for text in documents]), "text": "text"}
    corpus = run_stage(Ingest(sources=[source], split={"validation": validation}), folder / "corpus")
    return {"corpus": corpus, "vocab": run_stage(Vocab(corpus="corpus", **vocab), folder / "vocab", corpus=corpus)}


def shards_of(folder, inputs, seed=0, **options):
    return run_stage(Shard(corpus="corpus", vocab="vocab", **options), folder, seed=seed, **inputs)


def dataset_of(folder, **splits):
    paths = {split: write_rows(folder / f"{split}.jsonl", rows) for split, rows in splits.items()}
    return run_stage(Dataset(task="classification", text="text", label="label", **paths), folder)


def stored_rows(artifact, split="train", epoch=0, stream=0):
    source = Shards(artifact.folder).split(split)
    return pa.concat_tables(source.read(block, epoch) for block in source.streams[stream])


GERMAN = {"sunshine": "Sonne", "garden": "Garten", "music": "Musik", "thunder": "Donner", "noise": "Lärm"}


def translations(count, seed=0):
    """The target has the source's nouns in the other order."""
    chance = random.Random(seed)
    picks = [chance.sample(sorted(GERMAN), chance.randint(2, 3)) for _ in range(count)]
    return [(f"The {' and '.join(nouns)}.", f"Nur {' und '.join(map(GERMAN.get, nouns[::-1]))}.") for nouns in picks]


def write_parallel(stem, pairs):
    stem.parent.mkdir(parents=True, exist_ok=True)
    for ending, lines in zip((".en", ".de"), zip(*pairs, strict=True), strict=True):
        stem.with_suffix(ending).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return {"source": f"{stem}.en", "target": f"{stem}.de"}
