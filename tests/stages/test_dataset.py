import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError
from rich.console import Console

from pipeline.errors import UserError
from pipeline.stage import Inspection
from stages.corpus.examples import Examples
from stages.dataset import Dataset
from tests.harness import run_stage


def table(*rows, header="text\tlabel\n"):
    return header + "".join("\t".join(map(str, row)) + "\n" for row in rows)


def numbered(count):
    return [(f"text {number}", number % 2) for number in range(count)]


@pytest.fixture
def build(tmp_path):
    def build(suffix=".tsv", **options):
        for split in {"train", "validation", "test"} & set(options):
            (tmp_path / (split + suffix)).write_text(options[split], encoding="utf-8")
            options[split] = str(tmp_path / (split + suffix))
        artifact = run_stage(Dataset(**options), tmp_path / "dataset")
        return Examples(artifact.folder), artifact.result

    return build


def test_the_stored_rows_are_those_of_this_version(build):
    """If this changes, raise `Dataset.version`."""
    examples, _ = build(train=table(*numbered(7), ("<b>R&amp;D</b> ", " 1")), strip_markup=True)
    assert Dataset.version == 4
    assert examples.description == {"task": "classification", "labels": ["0", "1"], "pair": False, "strip_markup": True}
    assert examples.read("test").schema == pa.schema({"key": pa.uint64(), "text": pa.string(), "label": pa.string()})
    assert {split: examples.read(split)["text"].to_pylist() for split in examples.splits} == {
        "train": ["text 0", "text 1", "text 6", "R&D"],
        "validation": ["text 2", "text 4"],
        "test": ["text 3", "text 5"],
    }


def test_one_file_is_divided_by_hash_and_duplicates_stay_together(build):
    examples, result = build(train=table(*numbered(2000) * 2))
    assert [result.counts[split] / 4000 for split in examples.splits] == pytest.approx([0.85, 0.05, 0.1], abs=0.02)
    assert sum(len(examples.read(split)["text"].unique()) for split in examples.splits) == 2000
    assert result.counts["rows_out"] == 4000


def test_supplied_splits_are_kept_whole_and_their_overlap_is_reported(build):
    test = [*numbered(3), *[("again", 0)] * 97, ("", 1)]
    examples, result = build(train=table(*numbered(50)), test=table(*test))
    assert examples.splits == ["train", "test"]
    assert examples.read("test")["text"].to_pylist() == [text for text, _ in test]
    assert (result.counts["train"], result.counts["test_also_in_train"]) == (50, 3)
    assert result.notes == ["3 of 101 test rows have a text that is also in train."]


def test_validation_is_carved_from_train_when_asked(build):
    _, result = build(train=table(*numbered(1000)), test=table(("a", 0)), split={"validation": 0.2})
    assert result.counts["validation"] == pytest.approx(200, abs=40)
    assert result.counts["test"] == 1


def test_a_test_split_can_stand_alone_and_hold_pairs(build):
    examples, _ = build(test=table(("p", "h", "yes"), header=""), columns=["a", "b", "label"], text=["a", "b"])
    assert (examples.splits, examples.pair) == (["test"], True)
    assert examples.read("test").drop("key").to_pylist() == [{"text": "p", "text_pair": "h", "label": "yes"}]


def test_a_split_overrides_the_options_of_the_stage():
    stage = Dataset(train="a", test={"path": "b", "header": True}, header=False, label=2)
    assert [(source.header, source.label) for source in stage.sources.values()] == [(False, "2"), (True, "2")]


def test_words_that_look_like_other_things_stay_text(build):
    words = ['"hello', "007", "7", "<b>", "NA", "null"]
    examples, _ = build(test=table(*((word, word) for word in words)), strip_markup=False)
    assert examples.read("test")["text"].to_pylist() == examples.labels == words


def test_numbers_and_booleans_become_their_text_in_every_format(build, tmp_path):
    examples, _ = build(".jsonl", test="\n".join(f'{{"text": "a", "label": {n}}}' for n in ("10", "2.0", "-1", "0.5")))
    assert examples.labels == ["-1", "0.5", "2", "10"]
    for labels, expected in (([10.0, 2.0], ["2", "10"]), ([True, False], ["false", "true"])):
        pq.write_table(pa.table({"text": ["a", "b"], "label": labels}), tmp_path / "a.parquet")
        assert Examples(run_stage(Dataset(test=str(tmp_path / "a.parquet")), tmp_path).folder).labels == expected


def test_drops_are_counted(build):
    _, result = build(train=table(*numbered(20), ("no label", ""), ("", 1)))
    names = ("rows_in", "rows_out", "dropped_unlabelled", "dropped_empty")
    assert [result.counts[name] for name in names] == [22, 20, 1, 1]
    assert "no label" in result.notes[0]


def test_a_label_unseen_in_training_is_named(build):
    examples, result = build(train=table(("a", "neg"), ("b", "pos")), test=table(("c", "pos"), ("d", "mixed")))
    assert examples.labels == ["mixed", "neg", "pos"]
    assert "'mixed'" in result.notes[0]


def test_labels_can_be_renamed(build):
    examples, _ = build(test=table(("a", "Pos"), ("b", "pos"), ("c", 0)), rename_labels={"Pos": "pos", 0: "neg"})
    assert examples.read("test")["label"].to_pylist() == ["pos", "pos", "neg"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test": table(("a", "Pos"), ("b", "pos"))}, "`rename_labels: {'Pos': 'pos'}`"),
        ({"train": table(*numbered(2)), "test": table(("a", "1.0"))}, "look like one class"),
        ({"train": table(*numbered(2)), "test": table(("a", "pos"))}, r"no label of test \('pos'\) occurs in training"),
        ({"train": table(("a", 1), ("b", 1)), "test": table(("c", 1))}, "every training row has the label '1'"),
        ({"test": table(("a", ""))}, "has a label"),
        ({"test": table(("a", 1), header="text\tlabels\n")}, "did you mean 'labels'.*Set `label`"),
    ],
)
def test_labels_that_cannot_be_right_are_refused(build, files, message):
    with pytest.raises(UserError, match=message):
        build(**files)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at least one"),
        ({"train": "a", "test": "b", "split": {"test": 0.1}}, "has its own files"),
        ({"test": "b", "split": {"validation": 0.1}}, "divides `train`"),
        ({"train": "a", "split": {"validation": 0.5, "test": 0.5}}, "less than 1"),
        ({"train": "a", "test": {"path": "b", "text": ["x", "y"]}}, "in every split"),
        ({"train": "a", "encoding": "utf-9"}, "not an encoding"),
    ],
)
def test_contradictory_options_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        Dataset(**options)


def test_inspect_shows_the_classes_and_text_as_text(tmp_path):
    (tmp_path / "a.tsv").write_text(table(("[red]good", "[pos]"), ("bad", "neg")))
    stage = Dataset(test=str(tmp_path / "a.tsv"))
    console = Console(file=io.StringIO())
    console.print(*stage.inspect(Inspection(run_stage(stage, tmp_path), {}, 0)))
    assert "test: [pos] (1), neg (1)" in console.file.getvalue()
    assert "[red]good" in console.file.getvalue()
