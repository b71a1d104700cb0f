"""The task that trains one set of vectors and stores it."""

from dataclasses import dataclass

import numpy as np

from pipeline.folder import Folder
from stages.tokenization.kinds import Pieces
from stages.tokenization.vocabulary import Vocabulary
from stages.vectors.arrays import stand_in_for_unk
from stages.vectors.cooccurrence import Cooccurrences
from stages.vectors.options import VectorOptions
from stages.vectors.picture import WordMap
from stages.vectors.stored import FIRST_WORD, save_vectors, words_of
from stages.vectors.tokens import TokenShards
from stages.vectors.training import History, Model, Training


@dataclass(frozen=True)
class Job:
    options: VectorOptions
    vocabulary: Vocabulary
    tokens: TokenShards
    cells: Cooccurrences | None
    seed: int

    def run(self, output: Folder, training: Training) -> tuple[History, int, WordMap, list[str]]:
        """Return the history, the number of words, their map, and notes on corrupt checkpoints."""
        vocabulary, words = self.vocabulary, words_of(self.vocabulary)
        model = self._model(words)
        history, notes = training.run(model)
        matrix, ngrams = model.finished()

        seen = self.tokens.counts > 0
        matrix[~seen] = 0
        if not seen[vocabulary.unk]:
            matrix[vocabulary.unk] = stand_in_for_unk(matrix[seen])
        if not seen[FIRST_WORD:].all():  # a vocabulary from another corpus: a word that was never trained is unknown
            kept = [*range(FIRST_WORD), *(FIRST_WORD + np.flatnonzero(seen[FIRST_WORD:])).tolist()]
            words, matrix = [words[index] for index in kept], matrix[kept]
            vocabulary = Vocabulary.build("word", vocabulary.tokenizer.normalizer.lowercase, Pieces(words[FIRST_WORD:]))
        save_vectors(output, vocabulary, matrix, ngrams)
        return history, len(words) - FIRST_WORD, WordMap.of(words, matrix), notes

    def _model(self, words: list[str]) -> Model:
        """Numba is imported here, and so only by the worker."""
        from stages.vectors.glove import Glove
        from stages.vectors.word2vec import Word2Vec

        if self.cells:
            return Glove(self.options, self.cells, self.tokens.counts, self.seed)
        return Word2Vec(self.options, self.tokens, words, self.seed)
