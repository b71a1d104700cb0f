import textwrap

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.corpus.cleaning import clean
from stages.corpus.sentences import split_sentences


def sentences(text):
    return split_sentences(pa.array([text]))[0].as_py()


@pytest.mark.parametrize(
    "marked",
    [
        "It rained.| Did it?| Yes!!| Good.",
        "Dr. Smith met Mr. J. R. Jones on Jan. 5.| They paid $3.50, e.g. Ann did.",
        "He left the U.S. Army in 1990.| He left the U.S.| The war went on.",
        "Apples, pears, etc. are sold.| So are figs etc.| Plums are not.",
        'She said "Go home."| He went.| "Stop!" she cried.| (It was late.)| “Why?”| Nobody knew.',
        "I waited... and waited...| Nothing came.| It didn't.| Sad.",
        "1. Mix the flour.|\n2. Bake it.",
        "i loved it.| it was great, mr. smith said.| see it",
        'mr . smith said , " go . "| he went .| " why ? "| nobody knew ( or cared . )| the end .',
        "Version 2.0.1 is on example.com now.",
        "今天下雨。|你去吗？|不去！！|他说：“好。”|然后走了",
        '他说"好。"|她走了。|"再见。"',
        "房间很好.|早餐3.5元!|不错",
        "“好！”，他说。|用 Python。| Next one.",
        "    It rained.|  Mr.  Smith left.|\t\n\n\n\tx = 1|  \n    y = 2",
        "Title|\n\nBody text|\n\nlower case",
        "Chapter 1|\nIt was a bright cold day in April and the clocks were striking.",
        "consumers may want to move their telephones closer|\ntwo weeks ago viewers started calling a number",
    ],
)
def test_sentences_end_where_a_reader_ends_them(marked):
    assert sentences(marked.replace("|", "")) == marked.split("|")


@pytest.mark.parametrize("width", [40, 55, 72, 100])
def test_hard_wrapping_moves_no_boundary(width):
    expected = [
        "It was on a Monday that Anna Smith and Peter Jones walked from London to Oxford with Mary Brown and her dog.",
        "They came home by train in the middle of the following week, long after the Thames had frozen.",
    ]
    found = sentences(textwrap.fill(" ".join(expected), width))
    assert [" ".join(sentence.split()) for sentence in found] == expected


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from([*"aA1 \t\n.!\"')。”好é", "Mr", ". ", " . "])).map("".join), min_size=1))
def test_sentences_join_to_the_text_whatever_is_beside_it(raw):
    texts = [text for text in clean(pa.array(raw), False).to_pylist() if text] or ["x"]
    together = split_sentences(pa.array(texts))
    together.validate(full=True)
    assert together.to_pylist() == [sentences(text) for text in texts]
    assert ["".join(each) for each in together.to_pylist()] == texts
    assert all(sentence.strip() for sentence in together.flatten().to_pylist())
