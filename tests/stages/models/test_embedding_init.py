import math
from collections import Counter

import numpy as np
import pytest
import torch

from stages.models import embedding_init
from stages.models.embedding_init import compute_token_vectors

CLASS_COUNT = 5
CLASS_SIZE = 8


def generate_token_ids(count, seed=0):
    """A token of each class in turn. A token's class is its id // CLASS_SIZE."""
    return (
        np.random.default_rng(seed).integers(CLASS_SIZE, size=(count, CLASS_COUNT))
        + CLASS_SIZE * np.arange(CLASS_COUNT)
    ).ravel()


def compute_cosines(text, embedding_dim):
    ids, vectors = compute_token_vectors(text, embedding_dim)
    vectors = vectors[ids.argsort()]
    return (vectors @ vectors.T).numpy()


def test_the_vectors_are_those_of_a_whole_decomposition():
    text, size = np.random.default_rng(0).zipf(1.5, 4000) % 12, 12
    counts, matrix = Counter(text), np.zeros((size, 4, size))
    for block, offset in enumerate((-2, -1, 1, 2)):
        pairs = Counter(
            (text[index], text[index + offset]) for index in range(len(text)) if 0 <= index + offset < len(text)
        )
        for (token, neighbour), pair_count in pairs.items():
            count_product = counts[token] * counts[neighbour]
            matrix[token, block, neighbour] = (
                math.log(1 + pair_count * len(text) / count_product) * count_product**0.25 / abs(offset)
            )
    left, values, _ = np.linalg.svd(matrix.reshape(size, -1), full_matrices=False)
    expected = (left * values**0.5)[:, 1:]
    expected -= expected.mean(0)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(compute_cosines(text, 16), expected @ expected.T, atol=5e-3)


def test_tokens_with_like_neighbours_are_closest():
    similarities, classes = (
        compute_cosines(generate_token_ids(3000), 8),
        np.arange(CLASS_COUNT * CLASS_SIZE) // CLASS_SIZE,
    )
    is_same = classes[:, None] == classes
    assert similarities[is_same].min() > similarities[~is_same].max() + 0.3


def test_only_the_most_frequent_tokens_get_a_vector(monkeypatch):
    monkeypatch.setattr(embedding_init, "MAX_TOKEN_COUNT", 3)
    ids, vectors = compute_token_vectors(np.repeat([900_000, 4, 7, 2], [9, 1, 5, 3]), 6)
    assert (ids.tolist(), vectors.shape) == ([900_000, 7, 2], (3, 6))


@pytest.mark.parametrize("text", [[3], [3, 4], [5] * 50, [1, 2, 1]])
def test_next_to_no_text_gives_finite_vectors(text):
    ids, vectors = compute_token_vectors(np.array(text, np.uint16), 8)
    assert set(ids.tolist()) == set(text)
    assert torch.isfinite(vectors).all()
