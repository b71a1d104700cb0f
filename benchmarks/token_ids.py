"""Compares Clozeline's token ids with those of published tokenizers, on every line of some files.

python -m benchmarks.token_ids --files data/enwiki/*/*.gz data/zh_shopping/*.gz
"""

import argparse
import gzip
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
from transformers import AutoTokenizer

from pipeline.folder import Folder
from stages.corpus.documents import CHUNK_BYTES
from stages.tokenization.encoding import encode
from stages.tokenization.vocabulary import Vocabulary

MODELS = (
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-chinese",
    "dslim/bert-base-NER",
    "answerdotai/ModernBERT-base",
    "openai-community/gpt2",
)


def compare(model: str, files: Sequence[Path], checked: dict[str, str]) -> str:
    theirs = AutoTokenizer.from_pretrained(model, split_special_tokens=True)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = Vocabulary.load(Folder.at(folder))
    if (same := checked.setdefault(ours.digest, model)) != model:
        return f"the same tokenizer as {same}"

    counts, our_seconds, their_seconds = Counter[str](), 0.0, 0.0
    for file in files:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as stream:
            while lines := stream.readlines(CHUNK_BYTES):
                start = time.process_time()
                tokens = encode(ours, pa.array(lines))
                middle = time.process_time()
                expected = theirs.backend_tokenizer.encode_batch_fast(lines, add_special_tokens=False)
                our_seconds, their_seconds = our_seconds + middle - start, their_seconds + time.process_time() - middle
                spans = zip(pairwise(tokens.offsets), expected, strict=True)
                different = sum(tokens.ids[first:last].tolist() != line.ids for (first, last), line in spans)
                counts.update(lines=len(lines), tokens=len(tokens.ids), different=different)
    return (
        f"{counts['different']:,} of {counts['lines']:,} lines differ; {counts['tokens']:,} tokens, "
        f"in {our_seconds:.1f} s of CPU against {their_seconds:.1f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", nargs="+", type=Path, required=True, help="UTF-8 text, perhaps gzipped")
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments, checked = parser.parse_args(), dict[str, str]()
    for name in arguments.models:
        print(f"{name}: {compare(name, arguments.files, checked)}", flush=True)
