"""The kernels against the papers' updates, written out in NumPy. One width of table, so that each compiles once."""

import numpy as np
import pytest

from stages.vectors import kernels
from stages.vectors.simd import new_table
from stages.vectors.word2vec import alias_table
from tests.stages.vectors.made import WIDTH, noise

END, WINDOW, WORDS = 0, 3, 40


def table_of(matrix):
    table = new_table(*matrix.shape)
    table[0][:, : matrix.shape[1]] = matrix
    assert table[0].ctypes.data % 64 == 0
    return table


def reference(ids, reaches, negatives, bags, inputs, outputs, cbow, rate):
    loss = 0
    for centre in np.flatnonzero(ids != END):
        span = range(centre - reaches[centre], centre + reaches[centre] + 1)
        context = [ids[at] for at in span if at != centre and END not in ids[min(at, centre) : max(at, centre) + 1]]
        if not context:
            continue
        targets = [ids[centre], *(word for word in negatives[centre] if word != ids[centre])]
        hidden = np.array([inputs[[word, *bags[word]]].mean(0) for word in context])
        hidden = hidden.mean(0, keepdims=True) if cbow else hidden
        signs = np.where(np.arange(len(targets)), -1, 1)
        margins = hidden @ outputs[targets].T * signs
        loss += np.log1p(np.exp(-margins)).sum()
        gains = rate * signs / (1 + np.exp(margins))
        errors = np.broadcast_to(gains @ outputs[targets], (len(context), WIDTH))
        np.add.at(outputs, targets, gains.T @ hidden)
        for word, error in zip(context, errors, strict=True):
            inputs[[word, *bags[word]]] += error
    return loss


@pytest.mark.parametrize("method", ["skipgram", "cbow", "fasttext"])
def test_word2vec_makes_the_papers_updates_within_documents(method):
    chance = np.random.default_rng(0)
    text = np.insert(chance.permutation(np.arange(1, WORDS)), [12, 13, 15], END)
    ids = np.pad(text, 2 * WINDOW + kernels.AHEAD).astype(np.uint32)
    reaches = chance.integers(1, WINDOW + 1, len(ids), np.int16)
    negatives = chance.integers(1, WORDS, (len(ids), 5), np.uint32)
    negatives[20, 1] = ids[20]
    size = 2 * (method == "fasttext")
    bags = np.arange(WORDS, (1 + size) * WORDS, dtype=np.uint32).reshape(WORDS, size)
    before = noise((1 + size) * WORDS, WIDTH) / 2, noise(WORDS, WIDTH, seed=1) / 2

    tables = [table_of(matrix) for matrix in before]
    scratch = new_table(24, WIDTH), np.empty((2, 16), np.uint32), np.empty((8, 6), np.float32)
    model = size * np.arange(WORDS + 1), bags.ravel(), *tables
    loss, _ = kernels.word2vec(ids, END, reaches, negatives, *model, *scratch, WINDOW, method == "cbow", 0.1, 0.1)

    expected = [matrix.astype(np.float64) for matrix in before]
    assert loss == pytest.approx(reference(ids, reaches, negatives, bags, *expected, method == "cbow", 0.1), rel=2e-3)
    for (found, _), wanted, start in zip(tables, expected, before, strict=True):
        assert np.abs(found[:, :WIDTH] - wanted).max() < 0.01 * np.abs(wanted - start).max()
        assert not found[:, WIDTH:].any()


def test_negatives_are_drawn_as_often_as_their_weights_say():
    weights = np.array([0, 5, 0, 100, 1, 30, 30, 0.5, 0])
    picks = np.empty(1_000_000, np.uint32)
    kernels.pick(np.uint64(7), *alias_table(weights), picks)
    expected = weights / weights.sum() * len(picks)
    assert (np.abs(np.bincount(picks, minlength=len(weights)) - expected) <= 4 * np.sqrt(expected)).all()
    assert abs(np.corrcoef(picks[1:], picks[:-1])[0, 1]) < 0.005
