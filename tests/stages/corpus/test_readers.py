import bz2
import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import UserError
from stages.corpus import pieces, streams
from stages.corpus.pieces import Tally, plan
from stages.corpus.sources import CorpusSource
from tests.harness import local_files

TEXTS = ['"hello', "NA", "null", "007", "one\u2028two\u2029three\x85four", 'café, "好"; fine']


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table(table), sink, **options)
    return sink.getvalue()


def spreadsheet(rows, **options):
    sink = io.StringIO()
    csv.writer(sink, **options).writerows(rows)
    return sink.getvalue()


def write_all(texts):
    """File name to (content, options)."""
    rows = [("id", "text"), *enumerate(texts)]
    articles = "".join(f'<doc id="1" title="a">\n{text}\n</doc>\n' for text in texts)
    return {
        "lines.txt": ("\n".join(texts), {"documents": "line"}),
        "blocks.txt": ("\n \n\n".join(texts), {"documents": "blank-line"}),
        "wiki_00": (articles, {}),
        "rows.jsonl": ("\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts), {}),
        "unnamed": ("\n".join(json.dumps({"text": text}) for text in texts), {}),
        "rows.csv": (spreadsheet(rows, lineterminator="\n"), {}),
        "literal.tsv": ("".join(f"{number}\t{text}\n" for number, text in rows), {}),
        "excel.tsv": (spreadsheet(rows, delimiter="\t", lineterminator="\n"), {}),
        "semicolons.CSV": (spreadsheet(rows, delimiter=";", lineterminator="\n").replace("text", " Text ", 1), {}),
        "headless.txt": ("".join(f"{number}\t{text}\n" for number, text in rows[1:]), {"header": False, "text": 2}),
        "spaced.txt": ("".join(f"x {text}\n" for text in texts), {"columns": ["x", "text"], "delimiter": " "}),
    }


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = CorpusSource(path=str(tmp_path / name), **options)
        files, tally = local_files(source), Tally()
        read.tasks = plan(source, files, source.documents or "line")
        texts = [text for task in read.tasks for (column,) in task.batches(tally) for text in column.to_pylist()]
        tally.require_rows(source, files)
        return [(text or "").strip("\n") for text in texts]

    return read


SAVED_AS = {
    "plain": ("", str.encode, {}),
    "windows": ("", lambda text: ("\ufeff" + text + "\n\n").replace("\n", "\r\n").encode(), {}),
    "returns": ("", lambda text: text.replace("\n", "\r").encode(), {}),
    "utf-16": ("", lambda text: text.encode("utf-16"), {"encoding": "utf-16"}),
    "gzip": (".gz", lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()), {}),
    "bz2": (".BZ2", lambda text: bz2.compress(text[:9].encode()) + bz2.compress(text[9:].encode()), {}),
    "zstd": (".zst", lambda text: pa.compress(text.encode(), "zstd", asbytes=True), {}),
}


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("name", write_all([]))
def test_every_format_gives_the_same_texts_however_it_was_saved(read, monkeypatch, name, saved):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 7)
    (content, options), (suffix, save, more) = write_all(TEXTS)[name], SAVED_AS[saved]
    assert read(name + suffix, save(content), **options, **more) == TEXTS


@pytest.mark.parametrize("saved", ["plain", "windows", "returns"])
@pytest.mark.parametrize("name", ["lines.txt", "blocks.txt", "wiki_00", "rows.jsonl", "literal.tsv"])
@pytest.mark.parametrize("size", [5, 64])
def test_a_large_file_is_shared_out_with_no_row_lost_or_repeated(read, monkeypatch, name, saved, size):
    monkeypatch.setattr(pieces, "TASK_BYTES", size)
    content, options = write_all(TEXTS * 3)[name]
    assert read(name, SAVED_AS[saved][1](content), **options) == TEXTS * 3
    assert len(read.tasks) > 2


def test_parquet_is_shared_out_by_row_group_and_filtered_on_any_type(read, monkeypatch):
    monkeypatch.setattr(pieces, "TASK_BYTES", 64)
    content = parquet({"Text": pa.array(TEXTS).dictionary_encode(), "keep": [True] * 5 + [None]}, row_group_size=2)
    assert read("a.parquet", content, where={"keep": True}) == TEXTS[:5]
    assert len(read.tasks) == 3


def test_many_small_files_make_one_task(tmp_path):
    for number in range(100):
        (tmp_path / f"{number}.txt").write_text("text")
    source = CorpusSource(path=str(tmp_path / "*"))
    assert [len(task.streams) for task in plan(source, local_files(source))] == [100]


def test_quoted_line_breaks_blank_rows_and_empty_last_cells_are_read(read):
    assert read("a.csv", '\ntitle\nid,text\n1, "a\n\nb"\n,\n\n2,c,,\n', skip_lines=2) == ["a\n\nb", "c"]


def test_spaces_after_a_closing_quote_go_and_those_in_a_field_stay(read):
    assert read("a.csv", 'text,id\n"a ""b"" , c" ,"1" \n"d ""e""" ,2\n') == ['a "b" , c', 'd "e"']


def test_quotes_on_two_tsv_rows_do_not_join_them(read):
    assert read("a.tsv", 'text\tid\n"hello\t1\nbye"\t2\n') == ['"hello', 'bye"']


def test_where_takes_numbers_lists_and_absent_fields(read):
    rows = '{"text": "a", "year": 1}\n{"text": "b", "year": " 2"}\n{"text": "c", "year": 3}\n{"text": "d"}'
    assert read("a.jsonl", rows, where={"year": [1, 2]}) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", b"ok\nok\ncaf\xe9\n", {}, r"a.txt, line 3 is not valid UTF-8.*`encoding`"),
        ("a.txt", b"ok\ncaf\x81\n", {"encoding": "cp1252"}, r"line 2 is not valid CP1252"),
        ("a.txt", "plain words".encode("utf-16-le"), {}, r"line 1 .*`encoding`"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', {}, r"a.csv, line 4 is a malformed row \(it has 3 fields"),
        ("a.csv", 'text,id\n"hello,1\n"bye,2\n', {}, r"a.csv, line 2 .*`quotes: false`"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', {}, r"a.csv, line 2 is a malformed row"),
        ("a.csv", "id;review\n1;a\n", {"text": "reveiw"}, r"did you mean 'review'.*`text` to one of: 'id', 'review'"),
        ("a.csv", "text,text\na,b\n", {}, r"2 columns named 'text'"),
        ("a.csv", "My report\n\nid,text\n1,a\n", {}, r"line 3 is the header.*`skip_lines: 2`"),
        ("a.csv", "text,by\na,imdb\n", {"where": {"by": "imbd"}}, r"`where` matches no row.*did you mean 'imdb'"),
        ("a.jsonl", '{"text": "a", "lang": "en"}', {"where": {"lnag": "en"}}, r"did you mean 'lang'.*`where`"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', {}, r"a.jsonl, line 3 is a malformed row"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', {}, r"line 2 has no column 'text'.*'body'"),
        ("a.jsonl", '{"text": ["a"]}', {}, r"line 1: 'text' is not text"),
        ("wiki_00", '<doc id="1">\na\n</doc>\n<doc id="2">\ncut', {}, r"wiki_00, line 4 is not a whole"),
        ("a.parquet", b"not Parquet", {}, r"a.parquet cannot be read as Parquet"),
        ("a.parquet", parquet({"text": [["a"]]}), {}, r"column 'text' holds list"),
        ("a.txt.gz", gzip.compress(bytes(range(32, 127)) * 9)[:-20], {}, r"a.txt.gz cannot be read"),
        ("a.zip", b"PK", {}, r"Unpack"),
        ("a.csv", "text\n", {}, r"is empty"),
        ("a.txt", "a\n" + "b" * 2000, {"max_document_mb": 0.001}, r"a.txt, line 2.*`max_document_mb`"),
        ("a.csv", "text\na\n" + "b" * 2000 + "\n", {"max_document_mb": 0.001}, r"a.csv, line 3.*`max_document_mb`"),
    ],
)
def test_bad_input_is_named_with_its_fix(read, name, content, options, message):
    with pytest.raises(UserError, match=message):
        read(name, content, **options)


def test_a_line_number_counts_from_the_start_of_a_shared_file(read, monkeypatch):
    monkeypatch.setattr(pieces, "TASK_BYTES", 50)
    with pytest.raises(UserError, match="line 41 "):
        read("a.jsonl", '{"text": "a"}\r\n' * 40 + "oops\r\n" + '{"text": "a"}\r\n' * 40)
