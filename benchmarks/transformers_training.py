"""Prints the tokens a second at which `transformers` trains a model on rows from Clozeline's shards.

The peer pays for no loader, logging or trainer, and its first steps are not counted.
"""

import sys
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers

from pipeline.folder import Folder
from stages.models.registry import FAMILIES, SIZES
from stages.objectives.plm import Permutation
from stages.objectives.shards import Shards
from stages.tokenization.spans import from_lists, padded
from stages.training.samplers import ShuffledSampler

WARMUP_STEPS = 2
TIMED_STEPS = {"mini": 6, "base": 2}


def bert(shards: Shards, layers: int, width: int, attention: str) -> Any:
    config = transformers.AutoConfig.for_model(
        "bert",
        vocab_size=shards.objective.vocabulary.size,
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    return transformers.AutoModelForPreTraining.from_config(config, attn_implementation=attention)


def build_modernbert(shards: Shards, num_layers: int, hidden_size: int, attention: str) -> Any:
    """Build a ModernBERT that computes logits only at the targets."""
    vocabulary = shards.objective.vocabulary
    config = transformers.AutoConfig.for_model(
        "modernbert",
        vocab_size=vocabulary.size,
        num_hidden_layers=num_layers,
        hidden_size=hidden_size,
        num_attention_heads=hidden_size // 64,
        intermediate_size=FAMILIES["modernbert"].compute_intermediate_size(hidden_size),
        sparse_prediction=True,
        pad_token_id=vocabulary.pad,
        **{f"{role}_token_id": None for role in ("bos", "eos", "cls", "sep")},
    )
    return transformers.AutoModelForMaskedLM.from_config(config, attn_implementation=attention)


def xlnet(shards: Shards, layers: int, width: int) -> Any:
    size = {"n_layer": layers, "d_model": width, "n_head": width // 64, "d_inner": 4 * width}
    config = transformers.AutoConfig.for_model(
        "xlnet", dropout=0, mem_len=None, vocab_size=shards.objective.vocabulary.size, **size
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def masked_rows(shards: Shards, rows: pa.Table) -> dict[str, Any]:
    tokens, lengths = padded(rows["tokens"])
    position, counts = from_lists(rows["targets"])
    targets, columns = (np.repeat(np.arange(len(rows)), counts), position), np.arange(tokens.shape[1])
    labels = np.full(tokens.shape, -100)
    labels[targets], tokens[targets] = tokens[targets], from_lists(rows["replacements"])[0]
    arrays = {
        "input_ids": tokens,
        "attention_mask": columns < lengths[:, None],
        "token_type_ids": columns >= rows["first_length"].to_numpy()[:, None],
        "labels": labels,
        "next_sentence_label": np.array([not is_next for is_next in rows["is_next"].to_pylist()]),
    }
    return {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}


def collate_packed_rows(shards: Shards, rows: pa.Table) -> dict[str, Any]:
    """Collate rows that have no segments and no next-sentence label."""
    inputs = masked_rows(shards, rows)
    return {name: inputs[name] for name in ("input_ids", "attention_mask", "labels")}


@cache
def _collator(folder: str) -> Any:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.DataCollatorForPermutationLanguageModeling(tokenizer)


def collated_rows(shards: Shards, rows: pa.Table) -> dict[str, Any]:
    return _collator(shards.folder.path)(rows["tokens"].to_pylist())


def target_rows(shards: Shards, rows: pa.Table) -> dict[str, Any]:
    """As a careful user would feed it, and with no segments, which spares it a term that Clozeline computes."""
    assert isinstance(shards.objective, Permutation)
    tokens = torch.from_numpy(padded(rows["tokens"])[0].astype(np.int64))
    ranks, is_target = map(torch.from_numpy, shards.objective.ranks(rows))
    positions = is_target.nonzero()[:, 1].view(len(rows), -1)
    return {
        "input_ids": tokens,
        "perm_mask": (ranks[:, None] > ranks[:, :, None] - is_target[:, :, None].long()).float(),
        "target_mapping": torch.eye(tokens.shape[1])[positions],
        "labels": tokens.gather(1, positions),
    }


PEERS: dict[str, Any] = {
    "bert": (bert, masked_rows),
    "modernbert": (build_modernbert, collate_packed_rows),
    "xlnet-collator": (xlnet, collated_rows),
    "xlnet-targets": (xlnet, target_rows),
}


def run_step(model: Any, optimizer: torch.optim.Optimizer, batches: Sequence[dict[str, Any]], use_bf16: bool) -> None:
    """Take one optimizer step on the accumulated gradient of `batches`."""
    for batch in batches:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=use_bf16):
            loss = model(**batch).loss
        (loss / len(batches)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def count_tokens(rows: pa.Table) -> int:
    """Count the real tokens of stored rows."""
    return len(from_lists(rows["tokens"])[0])


def measure_speed(peer: str, directory: str, size: str, batch_size: int, setting: str) -> float:
    """Return the real tokens a second on the CPU."""
    precision, *attention = setting.removesuffix(" compiled").split()
    shards = Shards(Folder.at(directory))
    build_model, collate = PEERS[peer]
    sampler = ShuffledSampler(shards.split("train"), batch_size, seed=0)
    tables = [sampler.get_rows(step, 0, batch_size) for step in range(WARMUP_STEPS + TIMED_STEPS[size])]
    batches = [collate(shards, rows) for rows in tables]
    model = build_model(shards, *SIZES[size], *attention).train()
    if setting.endswith("compiled"):
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step, batch in enumerate(batches):
        if step == WARMUP_STEPS:
            start = time.perf_counter()
        run_step(model, optimizer, [batch], precision == "bf16")
    return sum(map(count_tokens, tables[WARMUP_STEPS:])) / (time.perf_counter() - start)


if __name__ == "__main__":
    peer, directory, size, batch_size, setting = sys.argv[1:]
    print(measure_speed(peer, directory, size, int(batch_size), setting))
