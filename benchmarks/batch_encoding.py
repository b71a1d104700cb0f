"""Prints the seconds that `tokenizers` takes on all cores to encode a stored corpus, so many documents to a call."""

import sys
from functools import partial

import pyarrow.compute as pc
from tokenizers import Tokenizer

from benchmarks.project import seconds_for
from pipeline.folder import Folder
from stages.corpus.documents import SPLITS, Corpus


def main(corpus: str, vocabulary: str, documents: str) -> None:
    chunks = [chunk for split in SPLITS for chunk in Corpus(Folder.at(corpus)).chunks(split)]
    texts = [text for chunk in chunks for text in pc.binary_join(chunk.read()["sentences"], " ").to_pylist()]
    encode = partial(Tokenizer.from_file(f"{vocabulary}/tokenizer.json").encode_batch_fast, add_special_tokens=False)
    size = int(documents)
    print(sum(seconds_for(partial(encode, texts[start : start + size])) for start in range(0, len(texts), size)))


if __name__ == "__main__":
    main(*sys.argv[1:])
