"""Vectors that were made up rather than trained."""

import numpy as np

from pipeline.folder import Folder
from stages.tokenization.kinds import Pieces
from stages.tokenization.vocabulary import Vocabulary
from stages.vectors.stored import FIRST_WORD, save_vectors

WIDTH = 20
"""Kernels are compiled for each width, so the tests keep to one."""


def noise(rows, width, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32)


def vectors_of(folder, words, matrix, lowercase=True, ngrams=None):
    vocabulary = Vocabulary.build("word", lowercase, Pieces(words))
    special = np.zeros((FIRST_WORD, matrix.shape[1]), np.float32)
    special[vocabulary.unk] = 0.25
    return save_vectors(Folder.at(folder), vocabulary, np.concatenate([special, matrix]), ngrams)
