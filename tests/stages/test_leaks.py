"""Held-out texts stay out of the corpus, and out of the training split of their own dataset."""

import json
import random
import shutil

import pytest

from pipeline.errors import UserError
from pipeline.plan import Planner
from pipeline.spec import load_spec
from stages.corpus import sorting
from stages.corpus.documents import SPLITS, Corpus
from stages.corpus.examples import Examples
from stages.corpus.overlap import occurring
from stages.dataset import Dataset
from stages.ingest import Ingest
from tests.harness import InlineWorkers, run_stage
from tests.toy import dataset_of, write_rows

VOCABULARY = [f"w{index}" for index in range(5000)]


def build_sentences(count, word_count=12, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(VOCABULARY, k=word_count)).capitalize() + "." for _ in range(count)]


def add_labels(texts):
    return [(text, index % 2) for index, text in enumerate(texts)]


def ingest_excluding(directory, documents, held_out_texts, **options):
    dataset = dataset_of(directory / "dataset", test=add_labels(held_out_texts))
    source = write_rows(directory / "documents.jsonl", [(document,) for document in documents])
    corpus = run_stage(Ingest(sources=[source], exclude="data", **options), directory / "corpus", data=dataset)
    test_texts = Examples(dataset.folder).read("test")["text"]
    assert not occurring(test_texts, [Corpus(corpus.folder)], InlineWorkers()).any()
    return corpus


def read_documents(corpus):
    chunks = [chunk for split in SPLITS for chunk in Corpus(corpus.folder).chunks(split)]
    return sorted("".join(sentences) for chunk in chunks for sentences in chunk.read()["sentences"].to_pylist())


@pytest.mark.parametrize("near_duplicates", [False, True])
def test_exclude_drops_the_overlapping_sentences_and_keeps_the_rest(tmp_path, monkeypatch, near_duplicates):
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 2000)
    book = build_sentences(40)
    others = build_sentences(60, seed=1)
    edited = " ".join(book[10:13]).upper().replace(".", " extra.", 1)
    held_out = [edited, f"{others[0][:-1]} more", " ".join([book[30], *build_sentences(3, seed=2)])]
    corpus = ingest_excluding(tmp_path, [" ".join(book), *others], held_out, near_duplicates=near_duplicates)
    assert read_documents(corpus) == sorted([" ".join(book[:10] + book[13:]), *others[1:]])
    names = ("dropped_excluded", "trimmed_documents", "excluded_sentences", "dropped_duplicate")
    assert [corpus.result.counts[name] for name in names] == [1, 1, 4, 0]


def test_exclude_finds_short_texts_and_texts_behind_markup(tmp_path):
    documents = [
        "Truly awful! It was truly awful to watch.",
        "Intro. One <b>two</b> three four<br />five six <i>seven</i> eight nine.",
        "很好。好吃。还行。",
        "Very. Dropped first. Good.",
    ]
    held_out = ["truly awful", "one two three four five six seven eight nine", "好吃", "dropped first"]
    corpus = ingest_excluding(tmp_path, documents, held_out)
    assert read_documents(corpus) == ["Intro.", "It was truly awful to watch.", "Very. Good.", "很好。还行。"]


def test_exclude_finds_a_text_that_is_spread_over_documents(tmp_path):
    sentences = build_sentences(5, word_count=30)
    corpus = ingest_excluding(tmp_path, sentences, [" ".join(sentences[:3])])
    assert read_documents(corpus) == sorted(sentences[3:])
    assert corpus.result.counts["validation"] == 1


def test_exclude_refuses_to_leave_nothing(tmp_path):
    with pytest.raises(UserError, match="leaves the corpus empty"):
        ingest_excluding(tmp_path, ["Good. Bad."], ["good", "bad"])


def run_preflight(directory, stage_name, source, **corpus_options):
    for name in ("first", "second"):
        write_rows(directory / f"data/{name}.jsonl", [(f"{name} text", "a")])
    stages = {
        "first": {"uses": "dataset", "train": "data/first.jsonl"},
        "second": {"uses": "dataset", "test": "data/sec*"},
        "missing": {"uses": "dataset", "test": "absent.csv"},
        "corpus": {"uses": "ingest", "sources": [source], **corpus_options},
    }
    (directory / "pipeline.yaml").write_text(json.dumps({"stages": stages}))
    spec = load_spec(directory / "pipeline.yaml")
    spec.nodes[stage_name].stage.preflight(Planner(spec).sources.files)


@pytest.mark.parametrize("stage_name", ["corpus", "second"])
@pytest.mark.parametrize("source", ["data/**/*.jsonl", "{root}/data", "data/*d.jsonl", "link", "copy.jsonl"])
def test_a_shared_file_is_refused_for_each_dataset_however_it_is_named(tmp_path, stage_name, source):
    (tmp_path / "link").symlink_to("data")
    shutil.copy(write_rows(tmp_path / "data/second.jsonl", [("second text", "a")]), tmp_path / "copy.jsonl")
    with pytest.raises(UserError, match=r"`second` is scored on. Set `exclude: \[first, second\]`"):
        run_preflight(tmp_path, stage_name, source.format(root=tmp_path), exclude=["first"])


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("data", {"exclude": []}),
        ("data", {"exclude": ["first"], "allow_overlap": ["second"]}),
        ("*t.jsonl", {}),
    ],
)
def test_a_stated_overlap_or_another_file_is_accepted(tmp_path, source, options):
    write_rows(tmp_path / "text.jsonl", [("other text", "a")])
    assert run_preflight(tmp_path, "corpus", source, **options) is None


def split_texts(directory, texts):
    stage = Dataset(train=write_rows(directory / "rows.jsonl", add_labels(texts)), split={"test": 0.3})
    dataset = run_stage(stage, directory)
    train, test = (Examples(dataset.folder).read(split)["text"].to_pylist() for split in ("train", "test"))
    return train, test, dataset.result


def test_no_test_row_lies_inside_a_training_row(tmp_path):
    sentences = [f"{sentence.lower()[:-1]} good".split() for sentence in build_sentences(300)]
    spans = [(0, 13), (0, 7), (2, 5), (4, 13), (11, 13), (12, 13)]
    train, test, result = split_texts(
        tmp_path, [" ".join(words[slice(*span)]) for words in sentences for span in spans]
    )
    training_text = "\n".join(f" {text} " for text in train)
    assert [text for text in test if f" {text} " in training_text] == []
    assert len(test) / (5 * 300) == pytest.approx(0.3, abs=0.07)
    assert result.counts["test_near_copy_in_train"] == 0


def test_edited_copies_stay_together_whatever_the_order_of_the_rows(tmp_path):
    originals = build_sentences(200, word_count=20)
    copies = [" ".join([*words[:9], "edited", *words[10:]]) for words in map(str.split, originals)]
    train, test, _ = split_texts(tmp_path / "forward", originals + copies)
    assert [original in train for original in originals] == [copy in train for copy in copies]
    assert len(test) / 400 == pytest.approx(0.3, abs=0.08)
    assert set(split_texts(tmp_path / "backward", (originals + copies)[::-1])[1]) == set(test)


@pytest.mark.parametrize("row_count", [40, 400])
def test_a_shared_template_does_not_join_all_rows(tmp_path, row_count):
    template = build_sentences(1, word_count=30)[0]
    _, test, _ = split_texts(tmp_path, [f"{template} {text}" for text in build_sentences(row_count, 3, seed=1)])
    assert len(test) / row_count == pytest.approx(0.3, abs=0.15)


def test_near_copies_in_supplied_splits_are_kept_and_counted(tmp_path):
    train = build_sentences(20)
    test = [train[0], " ".join(train[1].split()[3:6]), f"{train[2]} So there.", *build_sentences(4, seed=1)]
    result = dataset_of(tmp_path, train=add_labels(train), test=add_labels(test)).result
    assert [result.counts[name] for name in ("test", "test_also_in_train", "test_near_copy_in_train")] == [7, 1, 2]
    assert "2 of 7 test rows are inside, or near-copies of, a train row." in result.notes
