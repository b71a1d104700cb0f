"""Prints how quickly `transformers`' Marian trains on Clozeline's pairs, or how quickly either translates a file.

The peer gets batches of like lengths, so that it pads little, and pays for no loader, logging or trainer.
"""

import gzip
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from pipeline.folder import Folder
from stages.objectives.shards import Shards
from stages.tasks.answering import answer
from stages.tokenization.spans import from_lists

BATCH_TOKENS, WARM_STEPS, STEPS = 24 * 128, 3, 30


def train(folder: str, shards: str, setting: str) -> float:
    """Source and target tokens a second."""
    (precision, attention), split = setting.split(), Shards(Folder.at(shards)).split("train")
    model = transformers.MarianMTModel.from_pretrained(folder, attn_implementation=attention)
    tokens = from_lists(pa.concat_tables(split.read(block, 0) for block in split.streams[0])["tokens"])[0].astype(int)
    sides = torch.from_numpy(tokens).tensor_split(
        (np.flatnonzero(tokens == model.config.eos_token_id)[:-1] + 1).tolist()
    )
    pairs = sorted(zip(sides[::2], sides[1::2], strict=True), key=lambda pair: (len(pair[1]), len(pair[0])))
    batch_of = np.cumsum([len(source) + len(target) for source, target in pairs]) // BATCH_TOKENS
    batches = []
    for number in np.random.default_rng(0).permutation(batch_of[-1])[: WARM_STEPS + STEPS]:
        firsts, seconds = zip(*(pairs[at] for at in np.flatnonzero(batch_of == number)), strict=True)
        batches.append((pad_sequence(list(firsts), True), pad_sequence(list(seconds), True, -100)))

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    for step, (sources, labels) in enumerate(batches):
        if step == WARM_STEPS:
            start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            inputs = model.prepare_decoder_input_ids_from_labels(labels)
            logits = model(sources, sources > 0, decoder_input_ids=inputs, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return sum(int((side > 0).sum()) for batch in batches[WARM_STEPS:] for side in batch) / (
        time.perf_counter() - start
    )


def _peer(folder: str, setting: str) -> Callable[[list[str]], list[str]]:
    precision, attention, sentences = setting.split()
    dtype, size = torch.bfloat16 if precision == "bf16" else torch.float32, int(sentences)
    model = transformers.MarianMTModel.from_pretrained(folder, attn_implementation=attention, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    search = {"num_beams": 4, "length_penalty": 0.6, "early_stopping": True}

    def translated(texts: list[str]) -> list[str]:
        encoded, done = sorted(tokenizer(texts)["input_ids"], key=len), []
        for first in range(0, len(encoded), size):
            inputs = tokenizer.pad({"input_ids": encoded[first : first + size]}, return_tensors="pt")
            found = model.generate(**inputs, **search, max_new_tokens=2 * inputs["input_ids"].shape[1] + 10)
            done += tokenizer.batch_decode(found, skip_special_tokens=True)
        return done

    return translated


def _ours(folder: str, texts: list[str]) -> list[str]:
    return [each.line for each in answer(Folder.at(folder), texts, {})]


def translate(folder: str, file: str, setting: str) -> float:
    """Sentences a second, from text to text with a beam of 4. Loading and a first, short call are not counted."""
    texts = gzip.decompress(Path(file).read_bytes()).decode().splitlines()
    translated = partial(_ours, folder) if setting == "ours" else _peer(folder, setting)
    translated(texts[:2])
    start = time.perf_counter()
    return len(translated(texts)) / (time.perf_counter() - start)


if __name__ == "__main__":
    print((train if sys.argv[1] == "train" else translate)(*sys.argv[2:]))
