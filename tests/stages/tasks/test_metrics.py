"""Each task's metrics beside scikit-learn, SciPy, seqeval and torchmetrics' copy of SQuAD's script."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings, strategies
from scipy import stats
from seqeval.metrics.sequence_labeling import get_entities, precision_recall_fscore_support
from sklearn import metrics as reference
from torchmetrics.functional.text import squad

from stages.tasks.classification import Classification
from stages.tasks.entities import Entities, spell_entities, with_beginnings
from stages.tasks.regression import Regression
from stages.tasks.squad import is_chinese, score_answer
from stages.tasks.tagging import Tagging, word_spans
from stages.tasks.task import Setup, extended


def measured(task, decoded):
    sums = np.asarray(task.terms(task.judge(decoded)).sum(0))
    return {name: float(value) for name, value in task.metrics(sums).items()}


@pytest.mark.parametrize("labels", [["no", "yes"], list("abcde")])
def test_classification(labels):
    chance, task = np.random.default_rng(0), Classification(None, labels, 8, Setup("bert"))
    gold = chance.integers(min(4, len(labels)), size=200)
    logits = (chance.normal(size=(200, len(labels))) + np.eye(len(labels))[gold]).astype(np.float32)
    examples, predicted = pa.table({"label": np.array(labels)[gold]}), logits.argmax(1)
    assert measured(task, extended(examples, **task.decode(examples, None, logits))) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(gold, predicted),
            "f1": reference.f1_score(gold, predicted, average="binary" if len(labels) == 2 else "macro"),
            "matthews": reference.matthews_corrcoef(gold, predicted),
            "loss": np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(200), gold]),
        },
        abs=1e-6,
    )


def test_regression_with_ties_and_with_a_constant_prediction():
    chance, task = np.random.default_rng(0), Regression(None, ["score"], 8, Setup("bert"))
    gold = 1e6 + chance.integers(5, size=50).astype(float)
    predicted = gold + chance.normal(size=50)
    assert measured(task, pa.table({"label": gold, "predicted": predicted})) == pytest.approx(
        {
            "pearson": stats.pearsonr(gold, predicted)[0],
            "spearman": stats.spearmanr(gold, predicted)[0],
            "rmse": reference.root_mean_squared_error(gold, predicted),
        }
    )
    assert measured(task, pa.table({"label": gold, "predicted": np.full(50, 0.1)}))["spearman"] == 0


TAGS = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "creative-work"))]
SENTENCES = strategies.lists(
    strategies.lists(strategies.tuples(*[strategies.sampled_from(TAGS)] * 2), min_size=1), min_size=1
)


@settings(deadline=None, max_examples=60)
@given(SENTENCES)
@example([[("I-PER", "B-PER")], [("I-PER", "I-PER"), ("B-PER", "I-PER")]])
def test_entity_scores_equal_seqevals_in_any_mix_of_schemes(sentences):
    gold, predicted = ([[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1))
    found = measured(Tagging(None, TAGS, 8, Setup("bert")), pa.table({"label": gold, "predicted": predicted}))
    *expected, support = precision_recall_fscore_support(gold, predicted, average="micro", zero_division=0)
    assert [found[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert len(Entities.of(pa.array(gold)).starts) == support
    assert get_entities(with_beginnings(pa.array(gold)).to_pylist()) == get_entities(gold)


def test_iob1_becomes_bio_and_parts_of_speech_are_not_entities():
    tags = pa.array([["I-PER", "I-PER", "B-PER", "O", "I-LOC"], ["I-LOC"]])
    assert with_beginnings(tags).to_pylist() == [["B-PER", "I-PER", "B-PER", "O", "B-LOC"], ["B-LOC"]]
    assert not spell_entities(["NN", "IN", "-LRB-", "INTJ", "S"])
    assert spell_entities(["B", "M", "E", "S"])


@pytest.mark.parametrize(
    ("text", "by_word", "words"),
    [
        ("John's U.S. firm didn't pay 1,000.5.", False, "John 's U.S. firm did n't pay 1,000.5 ."),
        ("Jose\u0301 (well-known)", False, "Jose\u0301 ( well-known )"),
        ("我在北京用iPhone。", False, "我 在 北 京 用 iPhone 。"),
        ("我在北京。", True, "我 在 北京 。"),
    ],
)
def test_raw_text_is_cut_into_words_as_treebanks_cut_it(text, by_word, words):
    assert [text[start:stop] for start, stop in word_spans(text, by_word)] == words.split()


ANSWER = strategies.lists(strategies.sampled_from(["The", "a", "cat", "Cat,", "an-t", "“x”", "大元", "."]), max_size=4)


@settings(deadline=None)
@given(ANSWER.map(" ".join), strategies.lists(ANSWER.map(" ".join), max_size=3))
def test_answers_are_scored_as_squad_scores_them(predicted, answers):
    # Version 2.0 of the script leaves out answers that normalise to nothing, and stands "" in for none.
    golds = [answer for answer in answers if set(answer.split()) - {"The", "a", "."}] or [""]
    expected = squad({"id": "0", "prediction_text": predicted}, {"id": "0", "answers": {"text": golds}})
    found = score_answer(predicted, answers, chinese=False)
    assert found == pytest.approx((expected["exact_match"].item() / 100, expected["f1"].item() / 100))


def test_a_chinese_answer_gets_credit_by_character():
    assert is_chinese("黑豹队的防守只丢了 308 分，在 NFL 排名第六。")
    assert not is_chinese("The Yuan dynasty (元朝), officially the Great Yuan.")
    assert score_answer("北京大学。", ["北京大学"], chinese=True) == (1, 1)
    assert score_answer("在北京", ["北京大学", "上海"], chinese=True) == pytest.approx((0, 4 / 7))


@settings(deadline=None, max_examples=30)
@given(SENTENCES)
def test_suffix_tags_score_as_seqeval_scores_them(sentences):
    suffix_tags = {tag: tag if tag == "O" else f"{tag[2:]}-{tag[0]}" for tag in TAGS}
    gold, predicted = ([[suffix_tags[pair[side]] for pair in sentence] for sentence in sentences] for side in (0, 1))
    task = Tagging(None, list(suffix_tags.values()), 8, Setup("bert"))
    actual = measured(task, pa.table({"label": gold, "predicted": predicted}))
    *expected, _ = precision_recall_fscore_support(gold, predicted, average="micro", zero_division=0, suffix=True)
    assert [actual[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)


def test_suffix_iob1_becomes_bio_and_plain_tags_with_suffixes_are_not_entities():
    tags = pa.array([["INST-I", "INST-I", "O", "LOC-I"]])
    assert with_beginnings(tags).to_pylist() == [["INST-B", "INST-I", "O", "LOC-B"]]
    assert not spell_entities(["NN-S", "VERB-I", "DET"])
