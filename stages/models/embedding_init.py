"""Initial token embeddings from co-occurrence counts.

Training sees a rare token a few times in a million, whereas counting reads millions of tokens a second. So the counts
give the embeddings a structure that a short run would never learn (Levy and Goldberg 2014).
"""

import warnings

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

MAX_TOKEN_COUNT = 2**15
"""Only the most frequent tokens get a vector, which bounds the memory. Rarer ones have too few co-occurrences."""
WEIGHT_BY_DISTANCE = {1: 1.0, 2: 0.5}
ITERATION_COUNT = 3
EIGENVALUE_TOLERANCE = 1e-6
"""An eigenvalue below this fraction of the largest is rounding error."""
RANDOM_FRACTION = 0.1
"""The random part of an embedding, so that tokens with the same neighbors still differ."""


def init_token_embedding(embedding: nn.Embedding, token_ids: np.ndarray | None) -> None:
    """Initialize to unit norm, since a small model's learning rate would erase the papers' scale in a few updates."""
    nn.init.normal_(embedding.weight, std=embedding.embedding_dim**-0.5)
    if token_ids is not None:
        frequent_ids, vectors = compute_token_vectors(token_ids, embedding.embedding_dim)
        embedding.weight[frequent_ids] = vectors + RANDOM_FRACTION * embedding.weight[frequent_ids]


def compute_token_vectors(token_ids: np.ndarray, embedding_dim: int) -> tuple[Tensor, Tensor]:
    """Return the most frequent of `token_ids` and a unit vector for each, similar where their neighbors are."""
    counts = np.bincount(token_ids)
    frequent_ids = np.argsort(-counts, kind="stable")[: min(MAX_TOKEN_COUNT, np.count_nonzero(counts))]
    vectors = _compute_leading_factors(_compute_associations(token_ids, counts, frequent_ids), embedding_dim)
    rotation = torch.linalg.qr(torch.randn(embedding_dim, vectors.shape[1])).Q  # equalizes the dimensions' variance
    return torch.from_numpy(frequent_ids), functional.normalize(vectors - vectors.mean(0)) @ rotation.T


def _compute_associations(token_ids: np.ndarray, counts: np.ndarray, frequent_ids: np.ndarray) -> sparse.csr_array:
    """Return [tokens, neighbors at each offset]: log(1 + observed / expected pairs), weighted to frequent tokens."""
    token_ids = token_ids.astype(np.int32)
    frequencies = counts[frequent_ids].astype(np.float32)
    blocks = []
    for distance, weight in WEIGHT_BY_DISTANCE.items():
        coordinates = token_ids[:-distance], token_ids[distance:]
        ones = np.ones(len(coordinates[0]), np.float32)
        pairs = sparse.csr_array((ones, coordinates), (len(counts), len(counts)))[frequent_ids][:, frequent_ids].tocoo()
        products = frequencies[pairs.row] * frequencies[pairs.col]
        pairs.data = weight * np.log1p(pairs.data * len(token_ids) / products) * products**0.25
        blocks += [pairs.tocsr(), pairs.T.tocsr()]
    return sparse.hstack(blocks, format="csr")


def _compute_leading_factors(matrix: sparse.csr_array, rank: int) -> Tensor:
    """Return the left singular vectors times the roots of their values, by subspace iteration (Halko et al. 2011)."""
    tensor = _to_sparse_tensor(matrix)
    transposed = _to_sparse_tensor(matrix.T.tocsr())
    image = tensor @ (transposed @ torch.randn(matrix.shape[0], min(rank, matrix.shape[0])))
    for _ in range(ITERATION_COUNT):
        basis = torch.linalg.qr(image).Q.contiguous()
        image = tensor @ (transposed @ basis)
    eigenvalues, eigenvectors = torch.linalg.eigh((basis.T @ image).double())
    weights = (eigenvalues - EIGENVALUE_TOLERANCE * eigenvalues[-1]).clamp(min=0) ** 0.25
    weights[-1] = 0  # the first factor encodes only a token's frequency
    # Rotated back into `basis`, because rounding could flip the sign of an eigenvector.
    return basis @ (eigenvectors * weights @ eigenvectors.T).float()


def _to_sparse_tensor(matrix: sparse.csr_array) -> Tensor:
    """Convert to torch, whose sparse products are several times as fast as SciPy's."""
    row_offsets, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        return torch.sparse_csr_tensor(row_offsets, columns, values, size=matrix.shape)
