"""Rows that are not examples, extra labels, and quoting."""

import csv
import io
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import UserError
from stages.corpus import delimited, pieces, streams
from stages.corpus.examples import Examples
from stages.dataset import Dataset
from stages.ingest import Ingest
from tests.harness import run_stage

HEADER = ("text", "label")
CLASS_ROWS = [(f"review {index}", str(index % 2)) for index in range(20)]
NAMED_ROWS = [(f"review {index}", ("neg", "pos")[index % 2]) for index in range(20)]
SCORE_ROWS = [(f"review {index}", index % 4 + 1.0) for index in range(20)]


def format_table(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(file_name, content, **options):
        (tmp_path / file_name).write_text(content, encoding="utf-8", newline="")
        dataset = run_stage(Dataset(test=str(tmp_path / file_name), **options), tmp_path)
        counts = dataset.result.counts
        assert counts["rows_in"] == counts["rows_out"] + sum(counts[key] for key in counts if "dropped_" in key)
        rows = Examples(dataset.folder).read("test").drop("key").to_pylist()
        return [tuple(row.values()) for row in rows], dataset.result

    return read_rows


@pytest.mark.parametrize(
    ("task", "rows", "summary_rows"),
    [
        ("classification", CLASS_ROWS, [("Total", 10)]),
        ("classification", CLASS_ROWS, [("Yhteensä", 10)]),
        ("classification", NAMED_ROWS, [("合计：", "1,200")]),
        ("regression", SCORE_ROWS, [("", 50)]),
        ("regression", SCORE_ROWS, [("Grand total", 50), ("Average", 2.5)]),
    ],
)
def test_summary_rows_are_dropped_counted_and_noted(read_rows, task, rows, summary_rows):
    actual, result = read_rows("a.csv", format_table([HEADER, *rows, *summary_rows]), task=task)
    assert actual == rows
    assert result.counts["dropped_summary"] == len(summary_rows)
    assert "total the others" in result.notes[0]


def test_a_caption_with_an_ordinary_label_is_an_example(read_rows):
    rows = [*SCORE_ROWS, ("mean", 0.5), ("total", 3.0)]
    assert read_rows("a.csv", format_table([HEADER, *rows]), task="regression")[0] == rows


@pytest.mark.parametrize(("task", "rows"), [("classification", CLASS_ROWS), ("regression", SCORE_ROWS)])
@pytest.mark.parametrize("options", [{"delimiter": "\t"}, {"quoting": csv.QUOTE_ALL}])
def test_the_repeated_headers_of_concatenated_files_are_dropped(read_rows, monkeypatch, task, rows, options):
    monkeypatch.setattr(pieces, "TASK_BYTES", 200)
    actual, result = read_rows("a.csv", ("\ufeff" + format_table([HEADER, *rows], **options)) * 3, task=task)
    assert actual == rows * 3
    assert result.counts["dropped_header"] == 2


def test_a_repeated_header_is_neither_a_document_nor_a_word(read_rows, tmp_path):
    actual, _ = read_rows("a.tsv", "Word\tTag\na\tO\nWord\tTag\nb\tX\n", task="tagging")
    assert actual == [("a", ["a"], ["O"]), ("b", ["b"], ["X"])]
    (tmp_path / "b.csv").write_text("id,text\n1,a\nid,text\n2,b\n")
    counts = run_stage(Ingest(sources=[str(tmp_path / "b.csv")]), tmp_path / "corpus").result.counts
    assert [counts[name] for name in ("rows_in", "rows_out", "dropped_header", "dropped_duplicate")] == [3, 2, 1, 0]


@pytest.mark.parametrize(("heading", "rows"), [("stars", CLASS_ROWS), ("Sentiment", NAMED_ROWS)])
def test_a_header_with_other_names_than_columns_is_refused(read_rows, heading, rows):
    content = format_table([("review", heading), *rows])
    with pytest.raises(UserError, match=r"line 1 looks like a header.*`header: true`"):
        read_rows("a.csv", content, columns=HEADER)
    assert read_rows("a.csv", content, columns=HEADER, header=True)[0] == rows


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["yes", "no", "-", "?", "#N/A"], {}, ["yes", "no"]),
        (["+", "0", "-"], {}, ["+", "0", "-"]),
        (["spam", "-"], {}, ["spam", "-"]),
        (["yes", "no", "-"], {"rename_labels": {"-": "-"}}, ["yes", "no", "-"]),
    ],
)
def test_a_placeholder_label_is_no_label(read_rows, labels, options, expected):
    actual, result = read_rows("a.csv", format_table([HEADER, *enumerate(labels)]), **options)
    assert [label for _, label in actual] == expected
    assert result.counts["dropped_unlabelled"] == len(labels) - len(expected)


def test_nan_in_parquet_is_no_label(tmp_path):
    pq.write_table(pa.table({"text": ["a", "b", "c"], "label": [0, 1, math.nan]}), tmp_path / "a.parquet")
    dataset = run_stage(Dataset(test=str(tmp_path / "a.parquet")), tmp_path)
    assert Examples(dataset.folder).labels == ["0", "1"]


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_extra_fasttext_labels_are_neither_text_nor_classes(read_rows, delimiter):
    content = "__label__a __label__b|one two\n__label__b|three\n__label__a|four __label__c\n".replace("|", delimiter)
    actual, result = read_rows("a.txt", content, delimiter=delimiter, columns=["label", "text"])
    assert actual == [("one two", "__label__a"), ("three", "__label__b"), ("four", "__label__a")]
    assert "2 (a.txt, line 1; a.txt, line 3)" in result.notes[0]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "SAMPLE_BYTES", 64)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 64)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 64)
    monkeypatch.setattr(pieces, "TASK_BYTES", 100)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("text", ['He said "no" to it', '"Quoted"', "two\nlines", "a\ttab"])
def test_tsv_quoting_is_recognized_anywhere_in_the_file(read_rows, text):
    rows = [*CLASS_ROWS, (text, "1"), *CLASS_ROWS]
    assert read_rows("a.tsv", format_table([HEADER, *rows], delimiter="\t"))[0] == rows


@pytest.mark.usefixtures("small_blocks")
def test_preflight_accepts_a_quoted_field_that_outlasts_its_sample(read_rows):
    rows = [("a\tb", "0"), ("line\n" * 100 + "end", "1")]
    assert read_rows("a.tsv", format_table([HEADER, *rows], delimiter="\t"))[0] == rows


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("texts", [['"Quoted"'], ['"a ""b"" c"', '"Stop," she said'], ['"open', 'close"']])
def test_late_quotes_that_no_csv_writer_made_are_text(read_rows, texts):
    rows = [*CLASS_ROWS, *((text, "1") for text in texts)]
    assert read_rows("a.tsv", "".join("\t".join(row) + "\n" for row in [HEADER, *rows]))[0] == rows


@pytest.mark.parametrize("options", [{"delimiter": ",", "quotes": True}, {"delimiter": ","}, {"delimiter": "\t"}])
def test_quoted_words_of_a_tagging_table_are_unquoted(read_rows, options):
    words = ['"', "Oslo", ",", "2,400", '"']
    table = [("Sentence #", "Word", "Tag"), *(("1", word, "O") for word in words), ("2", "Rain", "X")]
    actual, _ = read_rows("a.csv", format_table(table, delimiter=options["delimiter"]), task="tagging", **options)
    assert [row[1] for row in actual] == [words, ["Rain"]]


def test_a_numbered_tagging_table_may_have_extra_columns_and_blank_rows(read_rows):
    content = "Sentence #,Word,Tag,Note\n1,a,O,x\n,,,\n,b,X,y\n\n2,c,O,z\n"
    actual, _ = read_rows("a.csv", content, task="tagging", delimiter=",")
    assert actual == [("a b", ["a", "b"], ["O", "X"]), ("c", ["c"], ["O"])]


def test_bare_quotes_in_conll_are_words(read_rows):
    content = '"\tO\n""""\tO\n"\tX\n'
    assert read_rows("a.tsv", content, task="tagging")[0][0][1] == ['"', '""""', '"']
    with pytest.raises(UserError, match=r"line 1 is a malformed row.*`quotes: false`"):
        read_rows("a.tsv", content, task="tagging", quotes=True)
