import re
import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.corpus.cleaning import clean, normalize_text
from stages.corpus.splits import keys_of

AWKWARD = (
    " \n\r\t\x00\x7f\x85\xa0\xad\u2000\u2028\u2029\u3000\u200b\ufeffae\u0301\u0323\u212b\u1100\u1161，好\U0001d15e"
)


def cleaned(text, strip_markup=True):
    return clean(pa.array([text]), strip_markup)[0].as_py()


def reference(text):
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = "".join(" " if c != "\n" and unicodedata.category(c) in ("Cc", "Zs", "Zl", "Zp") else c for c in text)
    text = unicodedata.normalize("NFC", re.sub("[\xad\u200b\u2060\ufeff]", "", text)).strip(" \n")
    return re.sub("[ \n]+", lambda run: "\n" * min(2, run[0].count("\n")) or " ", text)


def clean_in_python(text):
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    spaces = {ord(c): " " for c in text if c not in "\n\t" and unicodedata.category(c) in ("Cc", "Zs", "Zl", "Zp")}
    text = re.sub(r"\A\s*\n", "", unicodedata.normalize("NFC", text.translate(spaces)).rstrip())
    return text[1:] if re.fullmatch(r" \S.*", text) else text


@settings(max_examples=400)
@given(st.lists(st.text(AWKWARD, max_size=12) | st.text(max_size=6), max_size=5))
def test_a_batch_is_cleaned_as_plain_python_cleans_each_text(texts):
    batch = pa.array(["outside the slice ", *texts], pa.string())[1:]
    assert normalize_text(batch).to_pylist() == [reference(text) for text in texts]
    assert clean(batch, strip_markup=False).to_pylist() == [clean_in_python(text) for text in texts]
    assert clean(clean(batch, strip_markup=False), strip_markup=True) == clean(batch, strip_markup=True)


@pytest.mark.parametrize(
    "text",
    [
        "def f(x):\n    if x:\n        return 'a  b'\n\n\ndef g():\n\tpass",
        "    first line indented\nsecond line  \nthird line",
        "\treturn 1",
        " context\n-removed\n+added",
        "ภาษา\u200bไทย\u200bง่าย",
        "The <script> tag loads code. Close it with </script> always.",
        "cp <source> <target> &amp; if a<b>c",
    ],
)
def test_content_is_preserved_and_the_key_is_that_of_the_stripped_text(text):
    assert cleaned(text, strip_markup=False) == text
    assert keys_of(pa.array([text]), stripped=False) == keys_of(pa.array([cleaned(text)]), stripped=True)


def test_accents_are_composed_and_full_width_punctuation_is_kept():
    assert cleaned("cafe\u0301，好！（１）") == "caf\u00e9，好！（１）"


def test_nulls_and_large_strings_are_accepted():
    assert clean(pa.array([None, " a"], pa.large_string()), True).to_pylist() == ["", "a"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Good.<br /><br />Bad.<BR>End", "Good.\n\nBad.\nEnd"),
        ('<p class="x">un<b>believ</b>able</p><p><a href=x.html>link</a></p>', "unbelievable\n\nlink"),
        ("<tr><td>1</td><td>2</td></tr>", "1 2"),
        ("a<!-- note\n -->b <script>if (1 < 2) {}</script>c", "ab c"),
        ("R&amp;D&nbsp;&#233;&#x597D; e&#769;", "R&D é好 é"),
        ("&lt;b&gt; means bold", "<b> means bold"),
    ],
)
def test_markup_is_removed(text, expected):
    assert cleaned(text) == expected


@pytest.mark.parametrize(
    "text", ["a < b and c > d", "if a<b and c>d", "the <unk> said <3", "AT&T; x?a=1&copy=2 &notit;", "List<String>"]
)
def test_what_only_looks_like_markup_stays(text):
    assert cleaned(text) == text


def test_markup_can_be_kept():
    assert cleaned("<b>R&amp;D</b>", strip_markup=False) == "<b>R&amp;D</b>"
