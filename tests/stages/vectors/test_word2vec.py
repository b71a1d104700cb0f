import numpy as np
import pytest
from gensim import models

from benchmarks.vectors import lines_of
from pipeline.folder import Folder
from stages.vectors.arrays import write_array
from stages.vectors.options import VectorOptions
from stages.vectors.tokens import TokenShards
from stages.vectors.word2vec import Word2Vec
from tests.stages.vectors.made import WIDTH

END, WORDS = 0, np.array([f"w{number}" for number in range(3000)], object)


def epoch_of(folder, documents, **options):
    """The ids, and the number of predictions that an epoch makes."""
    ids = np.concatenate([[*document, END] for document in documents]).astype(np.uint32)
    write_array(Folder.at(folder), "0.npy", ids)
    tokens = TokenShards(Folder.at(folder), [len(ids)], np.bincount(ids[ids != END], minlength=len(WORDS)), END)
    model = Word2Vec(VectorOptions(width=WIDTH, **options), tokens, WORDS, seed=0)
    return ids, sum(step()[1] for _, step in model.steps(0))


@pytest.mark.parametrize(("method", "predictions_a_word"), [("cbow", 1), ("skipgram", 6)])
def test_an_epoch_trains_as_many_words_as_gensim_does_in_the_benchmark(tmp_path, method, predictions_a_word):
    """A window that reaches 1 to 5 words on each side holds 6 on average."""
    shares = 1 / np.arange(1, len(WORDS))
    documents = np.random.default_rng(0).choice(range(1, len(WORDS)), (8, 9500), p=shares / shares.sum())
    ids, predictions = epoch_of(tmp_path, documents, method=method)
    (tmp_path / "text").write_text("".join(lines_of(ids, WORDS, END)))
    theirs = models.Word2Vec(vector_size=2, window=1, negative=1, min_count=1, workers=1)
    theirs.build_vocab(corpus_file=str(tmp_path / "text"))
    trained, _ = theirs.train(corpus_file=str(tmp_path / "text"), total_words=documents.size, epochs=1)
    assert predictions == pytest.approx(predictions_a_word * trained, rel=0.015)
