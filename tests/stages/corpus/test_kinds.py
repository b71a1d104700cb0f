import io
import json
import random
import unicodedata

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


@pytest.fixture
def read(tmp_path_factory):
    def read(task, name, content, given="test", **options):
        folder = tmp_path_factory.mktemp("dataset")
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        read.stage = Dataset(task=task, **{given: str(folder / name)}, **options)
        read.artifact = run_stage(read.stage, folder)
        read.examples, read.counts = Examples(read.artifact.folder), read.artifact.result.counts
        dropped = sum(count for reason, count in read.counts.items() if reason.startswith("dropped_"))
        assert read.counts["rows_in"] == read.counts["rows_out"] + dropped
        return [tuple(row.values()) for row in read.examples.read("test").drop("key").to_pylist()]

    return read


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(*rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(rows)), sink)
    return sink.getvalue()


def squad(context, *answers, title="T", indent=None):
    given = [{"text": text, "answer_start": start} for start, text in answers]
    qas = [{"id": "q", "question": " Where? ", "answers": given}]
    articles = [{"title": title, "paragraphs": [{"context": context, "qas": qas}]}]
    return json.dumps({"version": "2", "data": articles}, ensure_ascii=False, indent=indent)


def conllu(*words):
    return "".join(f"{id}\t{form}\t_\t{upos}\tx{upos}\t_\t0\troot\t_\t_\n" for id, form, upos in words)


SAVED_AS = {
    "plain": str,
    "windows": lambda text: "\ufeff" + (text + "\n\n").replace("\n", "\r\n"),
    "returns": lambda text: text.replace("\n", "\r").rstrip("\r"),
    "stray spaces": lambda text: "\n" + text.replace("\n", " \n"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
}
SCORED = [("café", "b", 2.5), ("c", "d", -1.0)]
PAIRS = {"columns": ["a", "b", "label"], "text": ["a", "b"]}
TAGGED = [("# café", ["#", "café"], ["O", "B-X"]), ("\u200b", ["\u200b"], ["O"])]
LISTS = [{"id": 1, "tokens": words, "ner_tags": tags} for _, words, tags in TAGGED]
UNIVERSAL = "#text\n" + conllu(("1-2", "x", "_"), (1, "#", "O"), (2, "café", "B-X"), (2.1, "y", "Z"))
UNIVERSAL += "\n" + conllu((1, "\u200b", "O"))
ASKED = [("q", "T", "Café in Köln.", "Where?", [{"start": 8, "text": "Köln"}])]
FLAT = {"id": "q", "title": "T", "context": "Café in Köln.", "question": "Where?"}
FLAT["answers"] = {"text": ["Köln"], "answer_start": [8]}
ANALOGIES = [("one", ["café", "b", "c", "d"]), ("two", ["e", "f", "g", "h"])]
FILES = [
    ("regression", "a.csv", "café,b,２．５\nc,d,−1\ne,f,\n", PAIRS, SCORED),
    ("regression", "a.CSV", "A;B; Label\ncafé;b;2,5\n;;\nc;d;-1,000\n", {"text": ["a", "b"]}, SCORED),
    ("regression", "a.csv", 'text;label\na;1.250\nb;"2.000,5"\n', {"decimal": ","}, [("a", 1250), ("b", 2000.5)]),
    ("regression", "a.jsonl", lines({"text": "a", "label": 1e-7}, {"text": "b", "label": None}), {}, [("a", 1e-7)]),
    ("similarity", "a.txt", "café\tb\t2.5\nc\td\t-1\n", {}, SCORED),
    ("similarity", "a.txt", "# By, and for, us\ncafé b 2.5\nc d -1\n", {}, SCORED),
    ("similarity", "a.csv", "Word 1,Word 2,Human (mean)\ncafé,b,2.5\nc,d,-1\n", {}, SCORED),
    ("similarity", "a.csv", "café;b;2,5\nc;d;-1\n", {}, SCORED),
    ("similarity", "a.tsv", "a\tb\tc\ts\ncafé\tb\tN\t2.5\nc\td\tN\t-1\n", {"text": ["a", "b"], "label": "s"}, SCORED),
    ("tagging", "a.train", "-DOCSTART- -X- O\n\n# SYM O\ncafé  NN B-X\n\n\n\u200b SYM O\n", {}, TAGGED),
    ("tagging", "a.tsv", "# id = 1\n#\tO\ncafé\tB-X\n\t\n\u200b\tO\n", {}, TAGGED),
    ("tagging", "a.tsv", "Word\tTag\n#\tO\ncafé\tB-X\n\n\u200b\tO\n", {}, TAGGED),
    ("tagging", "a.csv", "#;O\ncafé;B-X\n;\n\u200b;O\n", {"delimiter": ";"}, TAGGED),
    ("tagging", "a.txt", "O # 1\nB-X café 2\n\nO \u200b 1\n", {"text": 2, "label": 1}, TAGGED),
    ("tagging", "a.CONLLU", UNIVERSAL, {}, TAGGED),
    ("tagging", "a.txt", UNIVERSAL, {"label": "XPOS", "rename_labels": {"xO": "O", "xB-X": "B-X"}}, TAGGED),
    ("tagging", "a.jsonl", lines(*LISTS), {}, TAGGED),
    ("qa", "a.json", squad("Café in Köln.", (8, "Köln")), {}, ASKED),
    ("qa", "a.JSON", squad("Café in Köln.", (8, "Köln"), indent=2), {}, ASKED),
    ("qa", "a.json", json.dumps({"data": [FLAT]}), {}, ASKED),
    ("qa", "a.jsonl", lines(FLAT), {}, ASKED),
    ("analogy", "a.txt", ": one\ncafé b c d\n: two\ne\tf\tg\th\n", {}, ANALOGIES),
]


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize(("task", "name", "content", "options", "expected"), FILES, ids=range(len(FILES)))
def test_each_kind_gives_the_same_rows_however_it_was_saved(read, task, name, content, options, expected, saved):
    assert read(task, name, SAVED_AS[saved](content), **options) == expected


def test_parquet_gives_the_same_rows_in_the_stored_types(read):
    assert read("regression", "a.parquet", parquet({"text": "a", "label": 3})) == [("a", 3)]
    assert (read.examples.read("test")["label"].type, read.examples.labels) == (pa.float64(), [])
    assert read("tagging", "a.parquet", parquet(*LISTS)) == TAGGED
    assert (read.examples.labels, read.counts["test_words"]) == (["B-X", "O"], 3)
    assert read("qa", "a.parquet", parquet(FLAT)) == ASKED
    assert read.examples.read("test")["answers"].type == pa.list_(pa.struct({"start": pa.int32(), "text": pa.string()}))


def test_words_that_are_or_hold_spaces_stay_one_word(read):
    ((_, words, _),) = read("tagging", "a.txt", "\u3000 O\n \tO\nNew York\tB-X\n<b> O\n")
    assert words == ["\u3000", " ", "New York", "<b>"]


def test_a_lone_file_of_words_is_the_test_split(read):
    assert read("similarity", "a.txt", "a\tb\t1\n", given="train") == [("a", "b", 1)]
    assert read.examples.splits == ["test"]


def test_answers_keep_their_place_through_any_cleaning(read):
    draw = random.Random(0)
    pieces = [
        "e\u0301",
        "好",
        "😀",
        "\u0958",
        "a",
        "b",
        " ",
        "  ",
        "\r\n",
        "\n\n\n",
        "\ufeff",
        "\u00a0",
        "\u00ad",
        "<b>",
    ]
    rows, expected = [], []
    for number in range(300):
        before, inside, after, left, right = ("".join(draw.choices(pieces, k=draw.randint(0, 4))) for _ in range(5))
        padding = draw.choice(["", " ", "\ufeff"])
        answer = f"{padding}[{inside}]{padding}"
        answers = {"text": [answer], "answer_start": [len(left + before)]}
        rows.append(
            {"id": number, "context": left + before + answer + after + right, "question": "?", "answers": answers}
        )
        expected.append(str(number))
    stored = read("qa", "a.jsonl", lines(*rows))
    assert [row[0] for row in stored] == expected
    for *_, text, _, answers in stored:
        assert answers == [{"start": text.index("["), "text": text[text.index("[") : text.index("]") + 1]}]


def test_questions_are_split_by_paragraph_and_chosen_by_title(read):
    rows = [FLAT | {"title": f"t{n % 4}", "context": f"Café in Köln {n}."} for n in range(200)]
    rows += [row | {"is_impossible": True} for row in rows]
    test = read("qa", "a.jsonl", lines(*rows), given="train", where={"title": ["t0", "t1", "t9"]})
    assert {row[1] for row in test} == {"t0", "t1"}
    assert sum(read.counts[f"{split}_paragraphs"] for split in read.examples.splits) == 100
    assert len(test) == 2 * read.counts["test_paragraphs"] == 2 * read.counts["test_unanswerable"]
    assert "'t9' as its 'title'" in read.artifact.result.notes[0]


SMALL = {"max_document_mb": 0.001}
LONG = "a" * 2000


@pytest.mark.parametrize(
    ("task", "name", "content", "options", "message"),
    [
        (
            "regression",
            "a.csv",
            'text,label\n"a\nb",1\nc,high\n',
            {},
            "a.csv, line 4: the label 'high' is not a finite",
        ),
        ("regression", "a.csv", "text,label\na,nan\n", {}, "line 2: the label 'nan'"),
        ("regression", "a.csv", "text,label\na,1e999\n", {}, "line 2: the label '1e999'"),
        ("regression", "a.parquet", parquet({"text": "a", "label": float("inf")}), {}, "row 1: the label 'inf'"),
        ("regression", "a.csv", "text;label\na;7\nb;1,250\n", {}, "line 3: the label '1,250'.*`decimal"),
        ("regression", "a.csv", "text;label\na;2,5\nb;1.250\n", {}, "line 3: the label '1.250'.*`decimal"),
        ("similarity", "a.txt", "a\tb\thigh\nc\td\t1\n", {}, "line 1: the label 'high'"),
        ("similarity", "a.txt", "Pairs, rated\n\nc\td\t1\n", {}, "line 1 .*`skip_lines: 1`"),
        ("similarity", "a.txt", "c\td\t1\nTotal\t\t1\n", {}, "line 2 lacks one of its two words"),
        ("tagging", "a.txt", "a O\n\nb O\nc\n", {}, "a.txt, line 4 has 1 fields where 2"),
        ("tagging", "a.txt", "My tagged words\n\na O\n", {}, "line 3 .*`skip_lines`"),
        ("tagging", "a.txt", "a O\nb o\n", {}, "look like one class"),
        ("tagging", "a.txt", b"a O\ncaf\xe9 O\n", {}, "line 2 .*`encoding`"),
        ("tagging", "a.txt", "a O\n\n" + "word O\n" * 400, SMALL, "line 3.*`max_document_mb`"),
        ("tagging", "a.csv", "a,O\n", {}, "`delimiter`"),
        ("tagging", "a.conllu", UNIVERSAL, {"label": "xpso"}, "did you mean 'xpos'"),
        ("tagging", "a.jsonl", lines(LISTS[0], {"tokens": ["a"], "ner_tags": []}), {}, "line 2.*1 words but 0 tags"),
        ("tagging", "a.jsonl", lines({"text": "a b", "label": ["O"]}), {}, "line 1: 'text' is not a list"),
        ("tagging", "a.parquet", parquet({"words": [LONG], "tags": ["O"]}), SMALL, "row 1.*`max_document_mb`"),
        ("qa", "a.json", squad("In Köln.", (2, "Köln")), {}, "paragraph 1, question 1: .*not at 2.*occurs at 3"),
        ("qa", "a.json", squad("In Köln", (-4, "Köln")), {}, "not at -4"),
        ("qa", "a.json", squad("a")[:-9], {}, "not whole JSON"),
        ("qa", "a.json", squad(LONG), SMALL, "paragraph 1.*`max_document_mb`"),
        ("qa", "a.json", squad("a", title="Normans"), {"where": {"title": "Norman"}}, "did you mean 'Normans'"),
        ("qa", "a.json", squad("a"), {"where": {"titel": "T"}}, "did you mean 'title'"),
        ("qa", "a.jsonl", lines(FLAT | {"answers": ["Köln"]}), {}, "line 1: 'answers' does not give"),
        ("qa", "a.jsonl", lines(FLAT | {"context": LONG}), SMALL, "line 1.*`max_document_mb`"),
        ("analogy", "a.txt", ": s\na b c\n", {}, "line 2 is neither"),
        ("analogy", "a.txt", ": s\na b c " + LONG + "\n", SMALL, "line 2.*`max_document_mb`"),
        *((task, "a.txt", "\n", {}, "is empty") for task in ("regression", "similarity", "tagging", "qa", "analogy")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_bad_input_is_named_with_its_fix(read, task, name, content, options, message):
    with pytest.raises(UserError, match=message):
        read(task, name, content, **options)


def test_the_size_limit_holds_for_each_passage_and_not_for_a_squad_file(read):
    assert len(read("qa", "a.json", squad("a", indent=200), **SMALL)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ner"}, "tagging"),
        ({"format": "conll"}, "one of csv"),
        ({"task": "tagging", "text": ["a", "b"]}, "one column"),
        ({"task": "regression", "rename_labels": {"a": "b"}}, "means nothing for regression"),
    ],
)
def test_options_of_another_task_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        Dataset(test="a", **options)


@pytest.mark.parametrize(
    ("task", "content", "expected"),
    [
        ("similarity", "[red]\tb\t1\nc\td\t2\n", ["from 1 to 2", "[red]"]),
        ("tagging", "[red] O\nKöln B-X\n", ["2 words: B-X (1), O (1)", "[red] Köln/B-X"]),
        ("qa", squad("[red] Köln", (6, "Köln")), ["1 questions on 1 paragraphs", "Where?", "[red] Köln"]),
        ("analogy", ": s\n[red] b c d\n", ["s (1)", "[red] is to b as c is to d"]),
    ],
)
def test_inspect_shows_each_kind_with_text_as_text(read, task, content, expected):
    read(task, "a.txt", content)
    console = Console(file=io.StringIO())
    console.print(*read.stage.inspect(Inspection(read.artifact, {}, 0)))
    assert [part for part in expected if part not in console.file.getvalue()] == []


@pytest.mark.parametrize(("column", "numbers"), [("sentence_id", "1122"), ("Sentence #", ["S 1", "", "S 2", ""])])
def test_a_table_may_number_its_sentences(tmp_path, column, numbers):
    rows = zip([column, *numbers], ["Word", *"abcd"], ["Tag", *"OXOX"], strict=True)
    (tmp_path / "a.tsv").write_text("\n".join(map("\t".join, rows)))
    made = run_stage(Dataset(task="tagging", test=f"{tmp_path}/a.tsv"), tmp_path)
    assert Examples(made.folder).read("test")["words"].to_pylist() == [["a", "b"], ["c", "d"]]
