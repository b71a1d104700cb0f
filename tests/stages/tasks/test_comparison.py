import numpy as np
import pytest
from scipy import stats

from stages.tasks.comparison import Scores


def accuracy_of(*runs, keys=None):
    terms = [np.column_stack([right, np.ones(len(right))]) for right in runs]
    keys = np.arange(len(runs[0])) if keys is None else keys
    return Scores(terms, keys, lambda sums: {"accuracy": sums[0] / sums[1]}, ["accuracy"])


@pytest.mark.parametrize(("right", "rows"), [(81, 100), (20, 20), (9000, 10_000)])
def test_the_interval_of_one_seed_is_about_wilsons_and_never_narrower(right, rows):
    keys = np.random.default_rng(0).permutation(rows)
    low, high = accuracy_of(np.arange(rows) < right, keys=keys).intervals()["accuracy"]
    wilson = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert low <= wilson.low < wilson.high <= high
    assert high - low < 1.15 * (wilson.high - wilson.low)


def test_copies_of_the_examples_do_not_narrow_the_interval():
    right = np.arange(100) < 70
    copied = accuracy_of(right.repeat(10), keys=np.arange(100).repeat(10)).intervals()["accuracy"]
    assert copied == pytest.approx(accuracy_of(right).intervals()["accuracy"], abs=0.015)


def test_the_interval_of_a_few_passages_is_about_students_and_one_passage_has_none():
    def interval(means):
        terms = np.column_stack([np.repeat(means, 10), np.ones(10 * len(means))])
        return Scores([terms], np.arange(len(means)).repeat(10), lambda sums: {"f1": sums[0] / sums[1]}).intervals()

    means = [0.4, 0.47, 0.5, 0.53, 0.6]
    assert interval(means)["f1"] == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval(), abs=0.01)
    assert interval([1.0] * 5)["f1"][0] < 0.6
    assert interval([0.5]) == {}


def test_models_that_agree_on_a_few_rows_are_not_shown_to_be_equal():
    same = accuracy_of(np.arange(20) < 15)
    most = stats.binomtest(0, 20, alternative="less").proportion_ci().high
    assert same.against(same, "accuracy").interval == pytest.approx((-most, most), abs=0.015)


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (15, 5), (30, 28), (0, 0)])
def test_one_seed_gives_mcnemars_exact_test(wins, losses):
    own, other = np.repeat([[1, 0, 1, 0], [0, 1, 1, 0]], [wins, losses, 150, 30], axis=1)
    difference = accuracy_of(own).against(accuracy_of(other), "accuracy")
    assert difference.gain == pytest.approx((wins - losses) / len(own))
    assert difference.p_value == pytest.approx(stats.binomtest(wins, wins + losses).pvalue if wins else 1, abs=0.015)


def trained(chance, skill, seeds=3):
    """Runs on 300 examples of fixed difficulty, each with luck of its own."""
    difficulty = np.linspace(-2, 2, 300)
    return [skill + 0.3 * chance.normal() + 0.2 * chance.normal(size=300) > difficulty for _ in range(seeds)]


def test_the_luck_of_training_is_not_taken_for_a_gain_and_a_real_gain_is_found(monkeypatch):
    monkeypatch.setattr("stages.tasks.comparison.DRAWS", 400)
    chance = np.random.default_rng(0)

    def share_significant(gain, seeds):
        pairs = ((trained(chance, gain, seeds), trained(chance, 0, seeds)) for _ in range(100))
        return np.mean([accuracy_of(*a).against(accuracy_of(*b), "accuracy").p_value < 0.05 for a, b in pairs])

    assert share_significant(0, seeds=3) <= 0.08
    assert share_significant(0, seeds=1) > 0.4
    assert share_significant(1.5, seeds=3) > 0.8


def test_the_words_say_which_way_and_how_surely():
    good, bad, near = (accuracy_of(np.arange(200) < right) for right in (180, 150, 179))
    assert (
        bad.against(good, "accuracy")
        .in_words("new", "old", "accuracy", bad, good)
        .startswith("`new` is worse than `old`: accuracy 0.750 against 0.900, -15.0 points")
    )
    assert "no more than chance" in good.against(near, "accuracy").in_words("new", "old", "accuracy", good, near)
