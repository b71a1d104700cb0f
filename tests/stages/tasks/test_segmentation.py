"""`predict` splits text into the words that a tagger was trained on."""

from types import SimpleNamespace

import pyarrow as pa
import pytest

from stages.tasks.tagging import Tagging
from stages.tasks.task import Setup


def segment_text(training_sentences, text):
    words = [sentence.split() for sentence in training_sentences]
    examples = pa.table({"words": words, "label": [["O"] * len(sentence) for sentence in words]})
    task = Tagging.learning(SimpleNamespace(hf_config={}), examples, [], 32, Setup("bert"))
    return " ".join(task.examples([[text]])["words"][0].as_py())


@pytest.mark.parametrize(
    ("training_sentence", "text", "expected"),
    [
        ("2 0 0 2 - 2 0 0 6 Z X Q 集 团 。", "2013-2017ZWX公司。", "2 0 1 3 - 2 0 1 7 Z W X 公 司 。"),
        ("我 在 北 京 。", "我用iPad 12。", "我 用 i P a d 1 2 。"),
        ("2 0 0 2 年 用 iPhone 。", "2013年用iPad。", "2 0 1 3 年 用 iPad 。"),
        ("2002 年 用 iPhone 。", "2013年用iPad。", "2013 年 用 iPad 。"),
        ("北京 大学 的 学生 。", "北京大学的张三丰。", "北京 大学 的 张三丰 。"),
        ("北京 大学 的 学生 。", "中华人民 共和国 的 大学生 。", "中华人民 共和国 的 大学生 。"),
        ("Mr. Ott won 1/2 , I think .", "Mr. Li's share was 3/4, in Oslo.", "Mr. Li 's share was 3/4 , in Oslo ."),
        ("A plain sentence .", "Prof. N'Gotty said :-) .", "Prof. N'Gotty said :-) ."),
        ("A plain sentence .", "@ivo saw http://a.example/b?c=1.", "@ivo saw http://a.example/b?c=1 ."),
        ("वह दिल्ली गया ।", "मैं हिन्दी बोलता हूँ।", "मैं हिन्दी बोलता हूँ ।"),
        ("ฉัน รัก ภาษา ไทย", "ฉันรักไทย", "ฉัน รัก ไทย"),
        ("私 は ラーメン を 食べる 。", "ラーメンを私は食べる。", "ラーメン を 私 は 食べる 。"),
    ],
)
def test_text_is_split_by_the_conventions_of_the_training_words(training_sentence, text, expected):
    assert segment_text([training_sentence], text) == expected
