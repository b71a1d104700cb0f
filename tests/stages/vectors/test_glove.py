import tracemalloc
from collections import Counter

import numpy as np
import pytest

from pipeline.folder import Folder
from stages.vectors import cooccurrence
from stages.vectors.arrays import write_array
from stages.vectors.cooccurrence import Cooccurrences
from stages.vectors.glove import FIRST_SQUARES, Glove
from stages.vectors.options import VectorOptions
from stages.vectors.tokens import TokenShards
from tests.harness import InlineWorkers
from tests.stages.vectors.made import WIDTH

END = 5


def counted(path, shards, window):
    """Each shard is a list of documents."""
    folder, sizes = Folder.at(path), []
    for index, documents in enumerate(shards):
        ids = np.concatenate([[*document, END] for document in documents]).astype(np.uint32)
        write_array(folder, f"{index}.npy", ids)
        sizes.append(len(ids))
    return Cooccurrences.count(TokenShards(folder, sizes, None, END), window, folder / "cells", InlineWorkers())


@pytest.mark.parametrize(("budget", "pieces"), [(500, 64), (500, 2), (200, 4), (1 << 23, 64)])
def test_counts_equal_a_naive_count(tmp_path, monkeypatch, budget, pieces):
    monkeypatch.setattr(cooccurrence, "MOST_PIECES", pieces)
    monkeypatch.setattr(cooccurrence, "PAIRS_AT_ONCE", budget)
    chance, words = np.random.default_rng(0), [1, *range(6, 30), 70_000, (1 << 28) - 1]
    shards = [[chance.choice(words, size).tolist() for size in sizes] for sizes in ([400, 1, 2, 90], [1], [3, 200])]
    naive = Counter()
    for document in (document for shard in shards for document in shard):
        for place, word in enumerate(document):
            for other in range(max(0, place - 4), min(len(document), place + 5)):
                if other != place:
                    naive[word, document[other]] += 1 / abs(other - place)

    cells = counted(tmp_path, shards, window=4)
    found = np.concatenate([cells.read(part) for part in range(len(cells.sizes))])
    counts = dict(zip(map(tuple, found["pair"].tolist()), found["count"].tolist(), strict=True))
    assert len(counts) == len(found) == sum(cells.sizes)
    assert counts == pytest.approx({pair: count for pair, count in naive.items() if pair[0] <= pair[1]}, rel=1e-6)


def test_counting_ten_times_the_text_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cooccurrence, "PAIRS_AT_ONCE", 100_000)
    monkeypatch.setattr(cooccurrence, "MOST_PIECES", 5)
    peaks = []
    for count in (2, 20):
        shards = [[np.random.default_rng(seed).integers(6, 5000, 9999)] for seed in range(count)]
        tracemalloc.start()
        cells = counted(tmp_path / str(count), shards, window=10)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert sum(cells.sizes) > 1_500_000
    assert peaks[1] < 1.1 * peaks[0]


def test_a_merging_task_reads_few_runs_however_many_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(cooccurrence, "PAIRS_AT_ONCE", 10)
    monkeypatch.setattr(cooccurrence, "MOST_PIECES", 3)
    opened, open_file = [], Folder.open
    monkeypatch.setattr(Folder, "open", lambda folder, name: opened.append(name) or open_file(folder, name))
    cells = counted(tmp_path, [[range(6, 6 + 269)]], window=1)
    assert (len(cells.sizes), sum(cells.sizes)) == (27, 268)
    assert sum(name.startswith("runs") for name in opened) == 3 * 27 * 3  # passes, tasks, runs


def test_an_epoch_is_adagrad_on_the_weighted_squares(tmp_path):
    cells = counted(tmp_path, [[np.random.default_rng(0).integers(6, 12, 150).tolist()]], window=2)
    counts = np.arange(12)
    model = Glove(VectorOptions(method="glove", width=WIDTH, x_max=12, learning_rate=0.3), cells, counts, seed=0)
    # [role, word, the vector and then its bias]
    values = np.pad(model.rows[:, :2, :WIDTH].transpose(1, 0, 2).astype(np.float64), [(0, 0), (0, 0), (0, 1)])
    squares, loss = np.full_like(values, FIRST_SQUARES), 0
    for (first, second), count in cells.read(0).tolist():
        for i, j in dict.fromkeys([(first, second), (second, first)]):
            word, context = values[0, i].copy(), values[1, j].copy()
            miss = word[:-1] @ context[:-1] + word[-1] + context[-1] - np.log(count)
            weight = min(1, count / 12) ** 0.75
            loss += weight * miss**2 / 2
            for at, other in (((0, i), context), ((1, j), word)):
                slope = weight * miss * np.append(other[:-1], 1)
                squares[at] += slope**2
                values[at] -= 0.3 * slope / np.sqrt(squares[at])

    ((_, step),) = model.steps(0)
    assert step() == (pytest.approx(loss, rel=1e-4), 36)
    sums = values.sum(0)[:, :-1]
    np.testing.assert_allclose(model.finished()[0], sums - counts**0.75 @ sums / sum(counts**0.75), atol=1e-5)
    model.options = model.options.model_copy(update={"centre": False})
    np.testing.assert_allclose(model.finished()[0], sums, atol=1e-5)
