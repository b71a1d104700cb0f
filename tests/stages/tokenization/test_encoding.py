import re
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import rjieba
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stages.corpus.cleaning import clean
from stages.corpus.sentences import split_sentences
from stages.tokenization import encoding
from stages.tokenization.encoding import encode
from stages.tokenization.kinds import HAN, Pieces
from stages.tokenization.vocabulary import Vocabulary
from tests.stages.tokenization.samples import CHINESE_WORDS, KINDS, ODDMENTS, SUBWORD_KINDS, chinese, english

COARSE = ["modernbert", "xlnet", "bert-added", "bert-phrases", "prefixed"]
ALL = [*KINDS, "bert", "gpt2", *COARSE]
AWKWARD = [
    *" " * 6,
    *"\n\t\r\x00\x0b\x0c\x1c\x85\xa0\u180e\u2028\u2029\u3000\u200b\ufeff\ufffd\u0301\u0338▁'’\"sSİΣ1²_#.,=。，！”“）…",
    *"\u3400\uf900\U00020000龘靐",
    *["x y", "x", "y", "'re", "[SEP]", "<|endoftext|>", "a" * 99, "banana", "[unused0]", "``", "e\u0301", "´"],
    *CHINESE_WORDS[:8],
    *ODDMENTS,
]
TEXT = st.lists(st.sampled_from(AWKWARD) | st.sampled_from(AWKWARD[:45]) | st.text(max_size=2), max_size=25).map(
    "".join
)


@pytest.fixture(scope="module", autouse=True)
def _short_texts_are_cached_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "FEWEST_CACHED_UNITS", 10)
        yield


def segmented(text):
    return re.sub(f"[{HAN}]+", lambda run: " " + " ".join(rjieba.cut(run[0])), text)


def stock_ids(vocabulary, text):
    text = segmented(text) if vocabulary.kind == "word" else text
    return vocabulary.tokenizer.encode(text, add_special_tokens=False).ids


def by_text(tokens):
    return [tokens.ids[start:end].tolist() for start, end in pairwise(tokens.offsets)]


def words_of(vocabulary, text):
    tokens = encode(vocabulary, pa.array([text]), word_starts=True)
    assert tokens.word_starts[0]
    return [vocabulary.decode(ids).strip() for ids in np.split(tokens.ids, np.flatnonzero(tokens.word_starts)[1:])]


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=100)
@given(texts=st.lists(TEXT, max_size=6))
@example(texts=["", "\x00", " ", "a\x85b", "\u3000 \u3000a", "x yx y", "我", "们龘靐", *english(3, 1), *chinese(20, 1)])
def test_ids_are_those_of_the_tokenizer_on_any_text(vocabularies, name, texts):
    vocabulary = vocabularies[name]
    tokens = encode(vocabulary, pa.array(texts, pa.string()), word_starts=True)
    assert by_text(tokens) == [stock_ids(vocabulary, text) for text in texts]
    assert (tokens.ids.dtype, tokens.offsets.dtype, tokens.word_starts.dtype) == (np.uint16, np.int64, bool)
    assert tokens.word_starts[tokens.offsets[:-1][np.diff(tokens.offsets) > 0]].all()


def test_each_pipeline_is_cut_as_finely_as_is_safe(vocabularies):
    cuttings = [vocabularies[name].cutting for name in ALL]
    assert cuttings == ["words"] * 6 + ["spaces"] * 3 + ["texts"] * 2


@pytest.mark.parametrize("kind", KINDS)
@given(document=TEXT.map(lambda text: f"好。{text}"))
@example(document='我们。”“今天！iPhone很快。"""北京。）））））））a. B')
@example(document="".join(chinese(3, 1) + english(2, 1)))
def test_sentences_give_the_ids_of_their_document(vocabularies, kind, document):
    whole = clean(pa.array([document]), strip_markup=False)
    sentences = split_sentences(whole).flatten()
    assert encode(vocabularies[kind], sentences).ids.tolist() == encode(vocabularies[kind], whole).ids.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_text_never_spells_a_special_token(vocabularies, kind):
    vocabulary = vocabularies[kind]
    ids = encode(vocabulary, pa.array(["[MASK] a[SEP][CLS] [PAD] [EOD]"])).ids
    assert not set(ids) & (set(vocabulary.special_ids) - {vocabulary.unk})
    assert "mask" in vocabulary.decode(ids).lower()


@given(text=TEXT)
def test_bpe_loses_nothing(vocabularies, text):
    assert vocabularies["bpe"].decode(encode(vocabularies["bpe"], pa.array([text])).ids) == text


@pytest.mark.parametrize("name", [*SUBWORD_KINDS, "bert", "gpt2", *COARSE])
def test_word_starts_group_the_pieces_of_a_word(vocabularies, name):
    words = ["bantorwunkiped", "(", "dudufarhinming", ")", "sirpon"]
    text = "bantorwunkiped (dudufarhinming) sirpon"
    assert words_of(vocabularies[name], text) == words
    assert len(stock_ids(vocabularies[name], text)) > len(words) + 3


@pytest.mark.parametrize("name", ["word", "wordpiece", "bert", "bert-added"])
def test_chinese_word_starts_are_those_of_rjieba(vocabularies, name):
    assert words_of(vocabularies[name], "我们非常喜欢，这个手机的质量") == "我们 非常 喜欢 ， 这个 手机 的 质量".split()  # noqa: SIM905


@pytest.mark.parametrize("kind", ["unigram", "bpe", "xlnet", "modernbert"])
def test_chinese_pieces_start_a_word_just_where_rjieba_does(vocabularies, kind):
    vocabulary, text = vocabularies[kind], re.sub(f"[^{HAN}]", "", "".join(chinese(5, seed=2)))
    starts = {start for _, start, _ in rjieba.tokenize(text)}
    places = [start for start, _ in vocabulary.tokenizer.encode(text).offsets]
    expected = [place in starts and place != before for before, place in pairwise([-1, *places])]
    assert encode(vocabulary, pa.array([text]), word_starts=True).word_starts.tolist() == expected
    assert 0 < sum(expected) < len(expected)


def test_a_word_vocabulary_keeps_the_spelling_of_each_unk(vocabularies):
    vocabulary = vocabularies["word"]
    for _ in ("new", "cached"):
        tokens = encode(vocabulary, pa.array(["Zebra. Émigré, zebra!", "don't (1984) e-mail?", "", "我们长颈鹿"]))
        assert tokens.unknown.to_pylist() == ["zebra", "émigré", ",", "zebra", "长颈鹿"]
        assert np.count_nonzero(tokens.ids == vocabulary.unk) == 5
    assert encode(vocabulary, pa.array(["."])).unknown.to_pylist() == []
    assert encode(vocabularies["wordpiece"], pa.array(["Zebra"])).unknown is None


def test_every_layout_of_arrow_strings_is_read(vocabularies):
    vocabulary, texts = vocabularies["wordpiece"], english(4)
    expected = [stock_ids(vocabulary, text) for text in texts]
    assert by_text(encode(vocabulary, pa.array(["skipped", *texts]).slice(1))) == expected
    assert by_text(encode(vocabulary, pa.chunked_array([texts[:1], [], texts[1:]], pa.large_string()))) == expected
    assert by_text(encode(vocabulary, pa.array([None, texts[0]]))) == [[], expected[0]]
    assert by_text(encode(vocabulary, pa.chunked_array([], pa.string()))) == []


def test_the_cache_is_bounded_and_never_serves_another_vocabulary(vocabularies, monkeypatch):
    monkeypatch.setattr(encoding, "CACHED_TOKENS", 300)
    for index, text in enumerate(english(40, seed=3)):
        vocabulary = vocabularies["bpe" if index > 10 else ALL[index % 9]]
        assert encode(vocabulary, pa.array([text])).ids.tolist() == stock_ids(vocabulary, text)
        assert len(encoding._caches) <= encoding.CACHED_VOCABULARIES
        assert len(encoding._caches[vocabulary.digest].ids) <= 300 + len(text.encode())


def test_ids_widen_when_the_vocabulary_outgrows_sixteen_bits():
    vocabulary = Vocabulary.build("word", True, Pieces([f"w{number}" for number in range(65_531)]))
    ids = encode(vocabulary, pa.array(["w65530 w0"])).ids
    assert (ids.dtype, ids.tolist()) == (np.uint32, [65_536, 6])
