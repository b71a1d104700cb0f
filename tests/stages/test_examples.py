"""Each file of examples/, run at toy size on the files that it names."""

import csv
import random
import shutil
from pathlib import Path

import pytest

from pipeline.plan import Planner
from pipeline.spec import load_spec
from stages.pretrain import Pretrain
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.toy import corpus_of, reviews, shards_of, translations, write_conll, write_parallel, write_squad

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = {"good": ["好吃", "新鲜", "满意", "实惠"], "bad": ["难吃", "油腻", "失望", "太慢"]}


def chinese_reviews(count, seed=0):
    chance = random.Random(seed)
    labels = sorted(WORDS) * (count // 2)
    subject = ("这家外卖", "外卖这家")[seed]  # with one template, `exclude` would find every test text in the corpus
    return [
        ("，".join(f"{subject}很{chance.choice(WORDS[label])}" for _ in range(6)) + "。", label) for label in labels
    ]


def write_texts(folder, write=reviews):
    (folder / "data/corpus").mkdir(parents=True)
    for number, (text, _) in enumerate(write(120, 1)):
        (folder / f"data/corpus/{number}.txt").write_text(text, encoding="utf-8")
    with (folder / "data/labelled.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *write(100)])


def run_example(folder, name, *overrides):
    """Each stage's artifact. Training takes two steps, and two seeds where there are several."""
    file = Path(shutil.copy(EXAMPLES / f"{name}.yaml", folder))
    changes = list(overrides)
    for node in load_spec(file, overrides).nodes.values():
        if node.uses in ("pretrain", "finetune"):
            changes += [f"{node.name}.{change}" for change in ("epochs=null", "steps=2", "batch_size=4")]
        if "seeds" in node.written:
            changes.append(f"{node.name}.seeds={2 if node.name == 'after' else 1}")
    spec, made = load_spec(file, changes), {}
    for node in spec.nodes.values():
        options = {"workers": GlooWorkers(), "files": Planner(spec).sources.files}
        made[node.name] = run_stage(
            node.stage, folder / node.name, **options, **{key: made[key] for key in node.inputs}
        )
    return made


def test_english_adaptation_says_whether_it_helped(tmp_path, toy_bert):
    write_texts(tmp_path)
    score = run_example(tmp_path, "adaptation", f"base.source={toy_bert.folder}")["score"].result
    assert score.counts["seeds"] == 2
    assert {"difference", "p_value", "contamination"} <= score.metrics.keys()
    assert "`before`" in score.notes[0]


def test_chinese_adaptation_masks_whole_words(tmp_path):
    write_texts(tmp_path, chinese_reviews)
    rows = shards_of(
        tmp_path / "toy", corpus_of(tmp_path / "toy", [text for text, _ in chinese_reviews(40)]), nsp=False
    )
    base = run_stage(
        Pretrain(shards="rows", width=16, steps=0), tmp_path / "toy-bert", workers=GlooWorkers(), rows=rows
    )
    made = run_example(tmp_path, "adaptation-chinese", f"base.source={base.folder}")
    assert made["masks"].folder.read_json("shards.json")["options"]["whole_words"]
    assert made["score"].result.counts["rows"] == made["labelled"].result.counts["test"]


def test_two_phases_end_on_long_rows(tmp_path):
    write_texts(tmp_path)
    made = run_example(tmp_path, "two-phases", "first.layers=1", "first.width=16", "corpus.near_duplicates=false")
    assert made["second"].folder.read_json("tokenizer_config.json")["model_max_length"] == 512
    assert made["score"].result.counts["rows"] == made["long-rows"].result.counts["validation"]


@pytest.mark.parametrize(("name", "write", "ending"), [("ner", write_conll, "conll"), ("qa", write_squad, "json")])
def test_a_public_model_is_tuned_and_scored(tmp_path, toy_bert, name, write, ending):
    for seed, split in enumerate(("train", "validation", "test")):
        write(tmp_path / f"data/{split}.{ending}", 30, seed)
    score = run_example(tmp_path, name, f"base.source={toy_bert.folder}")["score"].result
    assert (score.counts["rows"], score.headline[0]) == (30, "f1")


def test_vectors_and_remedies_are_compared(tmp_path):
    write_texts(tmp_path)
    embeddings = ("skipgram", "cbow", "glove", "fasttext", "larger")
    made = run_example(tmp_path, "vectors", *(f"{name}.width=8" for name in embeddings), "fasttext.buckets=500")
    assert sum("difference" in each.result.metrics for each in made.values()) == 5


def test_elmo_is_added_to_a_tagger_on_vectors(tmp_path):
    write_texts(tmp_path)
    for seed, split in enumerate(("train", "validation", "test"), 5):
        write_conll(tmp_path / f"data/{split}.conll", 8, seed)
    made = run_example(tmp_path, "elmo", "vectors.width=8", "elmo.width=16")
    assert made["with-elmo"].folder.read_json("config.json")["inner"] == 8 + 2 * 16
    assert "difference" in made["score"].result.metrics


def test_ulmfit_takes_its_three_steps(tmp_path):
    write_texts(tmp_path)
    made = run_example(tmp_path, "ulmfit", "general.width=16")
    assert made["classifier"].folder.read_json("config.json")["architectures"] == ["AwdLstmForSequenceClassification"]
    assert made["score"].result.counts["rows"] == made["labelled"].result.counts["test"]


def test_translation_is_scored(tmp_path):
    write_parallel(tmp_path / "data/train", translations(300))
    assert run_example(tmp_path, "translation", "translator.width=16")["score"].result.headline[0] == "bleu"


def test_six_kinds_of_model_are_compared(tmp_path):
    write_texts(tmp_path)
    narrow = [f"{name}.width=8" for name in ("word2vec", "elmo", "awd-lstm", "gpt", "bert", "xlnet")]
    assert sum("difference" in each.result.metrics for each in run_example(tmp_path, "lineage", *narrow).values()) == 5
