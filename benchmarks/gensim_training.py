"""gensim in its `corpus_file` mode, with Clozeline's default options. Prints the seconds that `train` takes.

Its text comes tokenised, and neither its start-up nor its counting of words is timed.
"""

import sys
import time

import joblib
from gensim.models import FastText, Word2Vec

from stages.vectors.options import VectorOptions


def main(text: str, method: str, epochs: str, vectors: str) -> None:
    ours = VectorOptions.model_validate({"method": method})
    options = {
        "sg": method != "cbow",
        "vector_size": ours.width,
        "window": ours.setting("window"),
        "negative": ours.setting("negatives"),
        "sample": ours.setting("subsample"),
        "alpha": ours.setting("learning_rate"),
        "min_count": 1,
        "workers": joblib.cpu_count(),
    }
    if method == "fasttext":
        shortest, longest = ours.setting("ngrams")
        model = FastText(**options, min_n=shortest, max_n=longest, bucket=ours.setting("buckets"))
    else:
        model = Word2Vec(**options)
    model.build_vocab(corpus_file=text)
    start = time.perf_counter()
    model.train(corpus_file=text, total_words=model.corpus_total_words, epochs=int(epochs))
    seconds = time.perf_counter() - start
    model.wv.save_word2vec_format(vectors, binary=True)
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
