import gzip
import io
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from rich.console import Console

from pipeline.errors import UserError
from pipeline.stage import Inspection
from stages.corpus import pieces, sorting
from stages.corpus.documents import SPLITS, Corpus
from stages.corpus.examples import Examples
from stages.dataset import Dataset
from stages.ingest import Ingest
from tests.harness import local_files, run_stage

REVIEWS = [f"Review {number} starts here. It ends here." for number in range(3000)]
BY_LINE = {"documents": "line"}


@pytest.fixture
def ingest(tmp_path_factory):
    def ingest(files, source=None, inputs=None, **options):
        folder = tmp_path_factory.mktemp("ingest")
        for name, content in files.items():
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        stage = Ingest(sources=[{"path": str(folder / "*"), **(source or {})}], **options)
        return run_stage(stage, tmp_path_factory.mktemp("corpus"), **(inputs or {}))

    return ingest


def documents(artifact, *splits):
    chunks = [chunk for split in splits or SPLITS for chunk in Corpus(artifact.folder).chunks(split)]
    return [row for chunk in chunks for row in chunk.read().to_pylist()]


def texts(artifact, *splits):
    return sorted("".join(row["sentences"]) for row in documents(artifact, *splits))


def content(artifact):
    return {name: artifact.folder.read(name) for name in artifact.folder.sizes()}


def test_the_stored_rows_are_those_of_this_version(ingest):
    """If this changes, raise `Ingest.version`."""
    rows = [("Dr. No is good.<br />See  it!", "a"), ("好。很好！", "a"), ("cafe\u0301", "a"), ("café ", "a")]
    rows += [("<p></p>", "a"), ("other", "b")]
    files = {"a.csv": "text,by\n" + "".join(f"{text},{by}\n" for text, by in rows)}
    corpus = ingest(files, {"where": {"by": "a"}}, strip_markup=True)
    assert Ingest.version == 4
    assert {split: [tuple(row.values()) for row in documents(corpus, split)] for split in SPLITS} == {
        "train": [(9588020413419552649, 0, ["café"]), (16653635514916621884, 0, ["Dr. No is good.", "\nSee it!"])],
        "validation": [(854193672594746457, 0, ["好。", "很好！"])],
        "test": [],
    }
    assert corpus.result.counts == {
        "rows_in": 6,
        "rows_out": 3,
        "train": 2,
        "validation": 1,
        "test": 0,
        "sentences": 5,
        "bytes": 43,
        "dropped_by_where": 1,
        "dropped_empty": 1,
        "dropped_excluded": 0,
        "dropped_duplicate": 1,
    }


def test_duplicates_are_removed_across_files_and_never_cross_splits(ingest):
    respelt = [review.replace(" starts", "  <i>starts</i>") for review in REVIEWS]
    files = {"a.txt": "\n".join(REVIEWS), "b.txt": "\n".join(respelt)}
    corpus = ingest(files, BY_LINE, strip_markup=True, split={"validation": 0.1, "test": 0.2})
    counts = corpus.result.counts
    assert texts(corpus) == sorted(REVIEWS)
    assert counts["dropped_duplicate"] == 3000
    assert [counts[split] / 3000 for split in SPLITS] == pytest.approx([0.7, 0.1, 0.2], abs=0.025)


def test_a_document_keeps_its_split_as_the_corpus_grows(ingest):
    small, large = ingest({"a.txt": "\n".join(REVIEWS[:1000])}), ingest({"a.txt": "\n".join(REVIEWS)})
    assert set(texts(small, "validation")) == set(texts(large, "validation")) & set(REVIEWS[:1000])


def test_the_bytes_do_not_depend_on_files_or_tasks(ingest, monkeypatch):
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 20_000)
    whole = ingest({"a.txt": "\n".join(REVIEWS)})
    monkeypatch.setattr(pieces, "TASK_BYTES", 9_000)
    monkeypatch.setattr(sorting, "SPILL_BYTES", 5_000)
    rest = gzip.compress("\n".join(REVIEWS[:999]).encode())
    assert content(ingest({"x.txt": "\n".join(reversed(REVIEWS[999:])), "y.gz": rest})) == content(whole)
    assert 6 <= len(content(whole)) <= 10


def test_a_corpus_that_needs_several_passes_is_sorted_into_bounded_parts(ingest, monkeypatch):
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 150)
    monkeypatch.setattr(sorting, "SPILL_BYTES", 1_000)
    long = "long " * 99 + "text"
    corpus = ingest({"a.txt": "\n".join([*REVIEWS[:600], *REVIEWS[:1] * 200, long])}, BY_LINE, split={"validation": 0})
    keys = [row["key"] for row in documents(corpus)]
    assert keys == sorted(keys)
    assert texts(corpus) == sorted([*REVIEWS[:600], long])
    assert all(part["bytes"] <= 150 or part["documents"] == 1 for part in Corpus(corpus.folder).index["train"])


def test_kept_markup_tells_documents_apart_but_not_their_splits(ingest):
    lines = [*REVIEWS[:200], *(f"<b>{review}</b>" for review in REVIEWS[:200]), "<hr>", "<br>"]
    corpus = ingest({"a.txt": "\n".join(lines * 2)}, BY_LINE, split={"test": 0.5})
    assert texts(corpus) == sorted(lines)
    test = texts(corpus, "test")
    assert {text for text in test if text.startswith("<b>")} == {f"<b>{text}</b>" for text in test if text[0] == "R"}


@pytest.mark.parametrize(("count", "sizes"), [(1, (1, 0)), (2, (1, 1)), (3, (2, 1)), (4, (2, 2)), (9, (7, 2))])
def test_a_few_documents_still_give_a_validation_split(ingest, count, sizes):
    result = ingest({"a.txt": "\n".join(REVIEWS[:count])}, {"documents": "line"}, split={"validation": 1e-6}).result
    assert (result.counts["train"], result.counts["validation"]) == sizes
    assert len(result.notes) == 1


@pytest.mark.parametrize(
    ("files", "documents", "expected"),
    [
        ({"a.txt": "A.\nB.\n\nC.\nD.\n"}, "blank-line", ["A.\nB.", "C.\nD."]),
        ({"a.txt": "A.\nB.\n\n"}, "line", ["A.", "B."]),
        ({"a.txt": "\n".join([*REVIEWS[:300], "", "A."])}, "line", [*REVIEWS[:300], "A."]),
        ({f"{n}.txt": f"{n}\n\nB." for n in range(10)}, "file", [f"{n}\n\nB." for n in range(10)]),
    ],
)
def test_what_makes_a_document_is_worked_out_and_said(ingest, files, documents, expected):
    corpus = ingest(files)
    assert texts(corpus) == sorted(expected)
    assert f"`documents: {documents}`" in corpus.result.notes[0]


def test_code_and_technical_text_are_stored_unchanged_under_the_keys_of_their_stripped_form(ingest):
    expected = [
        "def f(x):\n    if x:\n        return 1\n    return 2",
        "def f(x):\n    if x:\n        return 1\n        return 2",
        "How do I centre a <div>?",
        "How do I centre a <table>?",
        "ภาษา\u200bไทย\u200bง่าย",
    ]
    files = {"a.jsonl": "\n".join(json.dumps({"text": text}) for text in expected * 2)}
    corpus = ingest(files)
    assert texts(corpus) == sorted(expected)
    assert corpus.result.counts["dropped_duplicate"] == 5
    stripped = ingest(files, strip_markup=True)
    assert {row["key"] for row in documents(corpus)} == {row["key"] for row in documents(stripped)}


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_hard_wrapped_books_keep_every_sentence_whole(ingest, separator):
    refrain = "Then they all went home again, as they did on every other evening of that long and rainy summer."
    sentences = [[f"The miller thanked the smith beside the market on day {day}.", refrain] for day in range(30)]
    paragraphs = [textwrap.fill(" ".join(paragraph), 60) for paragraph in sentences]
    corpus = ingest({"long.txt": separator.join(paragraphs[:20]), "short.txt": "\n\n".join(paragraphs[20:])})
    actual = [" ".join(sentence.split()) for row in documents(corpus) for sentence in row["sentences"]]
    assert sorted(actual) == sorted(sentence for paragraph in sentences for sentence in paragraph)


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_repeated_texts_are_dropped_only_if_documents_is_set(ingest, separator):
    verses = ["First verse.", "Refrain.", "Second verse.", "Refrain."]
    files = {"a.txt": separator.join(verses)}
    assert texts(ingest(files)) == sorted(verses)
    assert texts(ingest(files, BY_LINE)) == sorted(set(verses))


def test_source_code_without_blank_lines_is_one_document(ingest):
    code = "def f(x):\n    if x:\n        return 1\n    return 2"
    assert texts(ingest({"a.py": code})) == [code]


def test_wikiextractor_output_is_never_taken_for_plain_text(ingest):
    files = {"wiki_00.gz": gzip.compress(b'<doc id="1" url="u" title="A">\nA\n\nOne.\n\nTwo.\n</doc>\n')}
    assert texts(ingest(files)) == ["A\n\nOne.\n\nTwo."]
    with pytest.raises(UserError, match="is wikiextractor"):
        ingest(files, {"documents": "line"})


@pytest.mark.parametrize("strip_markup", [True, False])
@pytest.mark.parametrize("text", ["text", ["other", "text"]])
def test_excluding_a_dataset_removes_its_held_out_texts_and_starves_no_split(ingest, tmp_path, strip_markup, text):
    rows = [{"text": f"<i>{review}</i>", "other": "x", "label": number % 2} for number, review in enumerate(REVIEWS)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    stage = Dataset(train=str(tmp_path / "a.jsonl"), text=text, strip_markup=strip_markup)
    labelled = run_stage(stage, tmp_path / "labelled")
    corpus = ingest({"a.txt": "\n".join(REVIEWS)}, inputs={"labelled": labelled}, exclude=["labelled"])

    train = Examples(labelled.folder).read("train")["text" if text == "text" else "text_pair"].to_pylist()
    assert texts(corpus) == sorted(each.removeprefix("<i>").removesuffix("</i>") for each in train)
    assert corpus.result.counts["dropped_excluded"] == 3000 - len(train)
    assert corpus.result.counts["validation"] / len(train) == pytest.approx(0.02, abs=0.008)


@pytest.mark.parametrize(("files", "message"), [({"a.txt": " \n"}, "is empty"), ({"a.txt": "<br>"}, "every document")])
def test_an_empty_corpus_is_refused(ingest, files, message):
    with pytest.raises(UserError, match=message):
        ingest(files, strip_markup=True)


def test_a_wrong_column_is_refused_before_any_work(tmp_path):
    (tmp_path / "a.csv").write_text("review\n" + "words\n" * 100_000)
    with pytest.raises(UserError, match="no column 'text'"):
        Ingest(sources=[str(tmp_path / "a.csv")]).preflight(local_files)


def test_inspect_numbers_the_sentences_and_shows_text_as_text(ingest):
    corpus = ingest({"a.txt": "It is [bold]good[/bold]. See it."})
    console = Console(file=io.StringIO())
    console.print(*Ingest(sources=["a"]).inspect(Inspection(corpus, {}, 0)))
    assert "1 It is [bold]good[/bold].\n2 See it." in console.file.getvalue()


MEASURE = """
import sys, tracemalloc
import pyarrow as pa
from stages.corpus import pieces, sorting, streams
from stages.ingest import Ingest
from tests.harness import run_stage

sorting.CHUNK_BYTES = sorting.SPILL_BYTES = 1 << 20
pieces.BLOCK_BYTES = streams.BLOCK_BYTES = 1 << 17
tracemalloc.start()
run_stage(Ingest(sources=[sys.argv[1]]), sys.argv[1] + "-out")
print(tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory(), "pandas" in sys.modules)
"""


def test_memory_is_flat_when_the_one_file_grows_tenfold_and_pandas_stays_out(tmp_path):
    peaks = []
    for count in (2_000, 20_000):
        path = tmp_path / f"{count}.txt.gz"
        path.write_bytes(gzip.compress("".join(f"{n} {'Some more words. ' * 60}\n" for n in range(count)).encode(), 1))
        printed = subprocess.check_output([sys.executable, "-c", MEASURE, path], cwd=Path(__file__).parents[2]).split()
        peaks.append(int(printed[0]))
        assert printed[1] == b"False"
    assert peaks[1] < 1.3 * peaks[0]
