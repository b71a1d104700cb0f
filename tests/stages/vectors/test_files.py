import gzip
import re

import numpy as np
import pytest
from gensim.models import KeyedVectors

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Files
from stages.tokenization.arrays import texts_of
from stages.tokenization.encoding import encode
from stages.vectors import files
from stages.vectors.exporting import export_vectors
from stages.vectors.files import read_vectors
from stages.vectors.stored import FIRST_WORD, Vectors
from tests.harness import local_files
from tests.stages.vectors.made import noise, vectors_of

WORDS = ["the", "2008", "\xa0", "a\xa0b", "\u3000", "北\u3000京", "x\u2028y\x85", "naïve", '"', "new_york", "nan"]
MATRIX = noise(len(WORDS), 5) * np.array([1, 1e-9, 1e9, 1, 1], np.float32)
FORMATS = {"word2vec": {}, "word2vec-binary": {"binary": True}, "glove": {"no_header": True}}
PLAIN = b"cat 0.5 -1 2\ndog 1e-2 3 4\n"


def read(folder, content, name="vectors.txt", **options):
    (folder / name).write_bytes(content)
    (file,) = local_files(Files(path=str(folder / name)))
    return read_vectors(file, Folder.at(folder / "read"), **options), Vectors(Folder.at(folder / "read"))


def binary(*records, promised=None):
    body = b"".join(word + b" " + np.array(numbers, "<f4").tobytes() + b"\n" for word, numbers in records)
    return b"%d 3\n" % (promised or len(records)) + body


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_what_gensim_writes_is_read_exactly(tmp_path, monkeypatch, form, compress):
    monkeypatch.setattr(files, "BLOCK_BYTES", 50)
    theirs = KeyedVectors(5)
    theirs.add_vectors(WORDS, MATRIX)
    theirs.save_word2vec_format(tmp_path / "theirs", binary="binary" in form, write_header=form != "glove")
    content = (tmp_path / "theirs").read_bytes()
    result, vectors = read(tmp_path, gzip.compress(content), "v.GZ") if compress else read(tmp_path, content)
    assert (vectors.index.words, result.counts["words"]) == (WORDS, len(WORDS))
    assert np.array_equal(vectors.matrix[FIRST_WORD:], MATRIX)
    assert "6 of the words" in result.notes[0]


@pytest.mark.parametrize("form", FORMATS)
def test_an_export_loads_exactly_in_gensim_and_here(tmp_path, form):
    ours = vectors_of(tmp_path / "ours", WORDS, MATRIX)
    export_vectors(ours.folder, Folder.at(tmp_path / "out"), {} if form == "word2vec" else {"format": form})
    (path,) = (tmp_path / "out").iterdir()
    theirs = KeyedVectors.load_word2vec_format(path, **FORMATS[form])
    assert theirs.index_to_key == [*WORDS, "[UNK]"]
    assert np.array_equal(theirs.vectors[:-1], MATRIX)
    _, again = read(tmp_path, path.read_bytes())
    assert again.words == ours.words
    assert np.array_equal(again.matrix, ours.matrix)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf2 3\r\ncat 0.5 -1 2 \r\ndog 1e-2 3 4 \r\n\r\n",
        b"\n cat\t0.5\t-1\t+2\r\rdog  .01 3. 4",
        PLAIN + b"cat 9 9 9\n  9 9 9\n",
        binary((b"cat", [0.5, -1, 2]), (b"dog", [0.01, 3, 4])),
    ],
)
def test_untidy_files_read_like_clean_ones(tmp_path, content):
    result, vectors = read(tmp_path, content)
    assert (vectors.index.words, result.counts["rows_out"]) == (["cat", "dog"], 2)
    assert np.array_equal(vectors.matrix[FIRST_WORD:], np.float32([[0.5, -1, 2], [0.01, 3, 4]]))


@pytest.mark.parametrize("words", [["上 海", "北京"], ["cat", "\x01"]])
def test_odd_words_do_not_make_text_pass_for_binary(tmp_path, words):
    _, vectors = read(tmp_path, f"2 3\n{words[0]} 1 2 3\n{words[1]} 4 5 6\n".encode())
    assert (vectors.index.words, vectors.matrix[FIRST_WORD:].tolist()) == (words, [[1, 2, 3], [4, 5, 6]])


def test_a_word_with_spaces_is_kept_and_exported_readably(tmp_path):
    _, vectors = read(tmp_path, PLAIN + b". . . 7 8 9\n")
    export_vectors(vectors.folder, Folder.at(tmp_path / "out"), {})
    assert KeyedVectors.load_word2vec_format(tmp_path / "out/vectors.txt")[".\xa0.\xa0."].tolist() == [7, 8, 9]


@pytest.mark.parametrize(("extra", "tokens"), [(b"", ["cat", "dog"]), (b"Cat 7 8 9\n", ["Cat", "[UNK]"])])
def test_text_keeps_its_case_only_for_a_cased_file(tmp_path, extra, tokens):
    _, vectors = read(tmp_path, PLAIN + extra)
    assert [vectors.words[index] for index in encode(vectors.vocabulary, texts_of(["Cat DOG"])).ids] == tokens


@pytest.mark.parametrize(("start", "unk"), [(b"", [0.01, 3, 4]), (b"<unk> 7 8 9\n", [7, 8, 9])])
def test_unk_is_the_files_own_or_the_mean_of_the_rarest_words(tmp_path, start, unk):
    _, vectors = read(tmp_path, start + PLAIN)
    assert vectors.matrix[vectors.vocabulary.unk].tolist() == pytest.approx(unk)


def test_a_limit_takes_the_first_words(tmp_path):
    assert read(tmp_path, PLAIN, limit=1)[1].index.words == ["cat"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN + b"\neel 1 2", "line 4: it has 2 numbers, and a vector here has 3"),
        (PLAIN + b"eel 1 2 3 4\n", "line 3: it has 4 numbers"),
        (b"2 4\n" + PLAIN, "line 2: it has 3 numbers, and a vector here has 4"),
        (b"3 3\n" + PLAIN, "after line 3: the file holds 2 words, but its first line promises 3"),
        (b"1 3\n" + PLAIN, "holds 2 words, but its first line promises 1"),
        (PLAIN + b"eel 1 2,5 3\n", "line 3: '2,5' is not a finite number"),
        (PLAIN + b"eel 1 nan 3\n", "line 3: 'nan' is not a finite number"),
        (PLAIN + "café 1 2 3\n".encode("latin-1"), "word 3, 'caf\ufffd', is not UTF-8"),
        (binary((b"cat", [1, 2, 3]), (b"dog", [1, 2, 3]))[:-3], "word 2: the file ends inside this vector"),
        (binary((b"cat", [1, 2, 3]), promised=2), "after word 1: the file holds 1 words"),
        (binary((b"cat", [1, 2, 3]), (b"dog", [1, np.inf, 3])), "word 2: a number is not finite"),
        (b"Once upon a time\n", "line 1: 'upon' is not a finite number"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", "name the .vec file"),
        (b"", "holds no word vectors"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"^vectors\.txt.*{re.escape(message)}"):
        read(tmp_path, content)


def test_a_truncated_compressed_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot be read"):
        read(tmp_path, gzip.compress(PLAIN * 100)[:-12], "vectors.txt.gz")
