import gzip
import io
import tracemalloc
import zipfile

import pytest

from pipeline.errors import UserError
from stages.corpus import pieces
from stages.corpus.documents import SPLITS, Corpus
from stages.corpus.examples import Examples
from stages.dataset import Dataset
from stages.ingest import Ingest
from tests.harness import run_stage

REVIEWS = {f"reviews/{label}/{n}.txt": f"{label} {n}.\n\nMore." for label in ("neg", "好") for n in range(6)}
LITTER = dict.fromkeys(["__MACOSX/reviews/._0.txt", "reviews/.DS_Store", "reviews/neg/Thumbs.db"], b"\0\xff" * 9)
LITTER |= {"reviews/README.md": "About these.", "reviews/empty/": ""}


def zipped(members, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="a.ZIP"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return saved


@pytest.fixture
def ingest(saved, tmp_path):
    def ingest(content, **options):
        corpus = Corpus(run_stage(Ingest(sources=[{"path": saved(content), **options}]), tmp_path).folder)
        chunks = [chunk for split in SPLITS for chunk in corpus.chunks(split)]
        return sorted("".join(each) for chunk in chunks for each in chunk.read()["sentences"].to_pylist())

    return ingest


def test_each_file_is_a_document_and_litter_is_passed_over(ingest):
    assert ingest(zipped(LITTER | REVIEWS)) == sorted(REVIEWS.values())


@pytest.mark.parametrize(("members", "count"), [("neg", 6), ("*/好/*.TXT", 6), (["1.txt", "README*"], 3)])
def test_members_are_chosen_by_folder_name_or_wildcard(ingest, members, count):
    assert len(ingest(zipped(LITTER | REVIEWS), members=members, documents="file")) == count


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_have_their_own_formats_and_are_read_whole(ingest, monkeypatch, method):
    monkeypatch.setattr(pieces, "TASK_BYTES", 8)
    members = {
        "a.csv": "\ufeffid;Text\r\n1;a\r\n",
        "b.jsonl.gz": gzip.compress(b'{"text": "b"}'),
        "c.txt": "c\nd\ne\nf\ng\n" * 9,
    }
    assert ingest(zipped(members, method)) == sorted("ab" + "cdefg" * 9)


@pytest.mark.parametrize("table", ["a.csv", "a.txt"])
def test_plain_text_beside_a_larger_table_is_still_divided(ingest, table):
    long = "long " * 9 + "row"
    rows = f"text\n{long}" if table.endswith("csv") else f'{{"text": "{long}"}}'
    assert ingest(zipped({table: rows, "b.txt": "b\nc\nd"})) == ["b", "c", "d", long]


def test_names_from_windows_are_read_in_the_encoding(saved, tmp_path):
    archive = zipped({"wxyz/1.txt": "好".encode("gbk"), "neg/1.txt": "bad"}, zipfile.ZIP_STORED)
    stage = Dataset(test=saved(archive.replace(b"wxyz/", "好评/".encode("gbk"))), format="folders", encoding="gbk")
    assert Examples(run_stage(stage, tmp_path).folder).labels == ["neg", "好评"]


def test_folders_label_a_dataset(saved, tmp_path):
    # The names are UTF-8 without the flag that says so, as macOS writes them.
    unflagged = zipped({name.replace("好", "xyz"): text for name, text in (LITTER | REVIEWS).items()})
    path = saved(unflagged.replace(b"/xyz/", "/好/".encode()))
    rows = Examples(run_stage(Dataset(test=path, format="folders"), tmp_path).folder).read("test").to_pylist()
    assert [(row["text"], row["label"]) for row in rows] == [(text, text.split()[0]) for text in REVIEWS.values()]


def test_splits_can_be_members_of_one_archive(saved, tmp_path):
    path = saved(zipped({"ner/train.txt": "a O\nb X\n", "ner/test.txt": "c X\n"}))
    splits = {split: {"path": path, "members": f"{split}.txt"} for split in ("train", "test")}
    counts = run_stage(Dataset(task="tagging", **splits), tmp_path).result.counts
    assert (counts["train_words"], counts["test_words"]) == (2, 1)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"PK", {}, "cannot be read as a zip"),
        (zipped(LITTER), {}, "holds no files of data"),
        (zipped(REVIEWS), {"members": ["neg", "poss"]}, "'poss' matches nothing.*reviews/neg/0.txt"),
        (zipped({"a.txt": "good"}, zipfile.ZIP_STORED).replace(b"good", b"evil"), {}, "a.ZIP/a.txt cannot be read"),
        (zipped({"a.txt": b"a\ncaf\xe9"}), {}, "a.ZIP/a.txt, line 2 .*`encoding`"),
        (zipped({"a.txt": "a"}, zipfile.ZIP_BZIP2), {}, "Unpack"),
        (zipped({"a.pdf": "a"}), {}, "narrow `members`"),
    ],
    ids=range(7),
)
def test_a_bad_archive_is_named_with_its_fix(ingest, content, options, message):
    with pytest.raises(UserError, match=message):
        ingest(content, **options)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.zip", zipped(REVIEWS), {}, "`format: folders`"),
        ("a.zip", zipped(REVIEWS | {"reviews/urls.txt": "a"}), {"format": "folders"}, "urls.txt is not in the folder"),
        ("a.txt", b"a", {"format": "folders"}, "Zip the folders"),
        ("a.txt", b"a", {"members": "a"}, "is not one"),
    ],
    ids=range(4),
)
def test_files_that_folders_do_not_label_are_refused(saved, tmp_path, name, content, options, message):
    with pytest.raises(UserError, match=message):
        run_stage(Dataset(test=saved(content, name), **options), tmp_path)


def test_a_huge_member_is_refused_without_being_unpacked(ingest):
    content = zipped({"a.txt": b"a" * (32 << 20)})
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"a.ZIP/a.txt, line 1.*`max_document_mb`"):
            ingest(content, max_document_mb=1)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()
