"""`Trainer` on SST-2. Prints the real tokens a second at which it fine-tunes, or its predictions."""

import gzip
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.precision import DTYPE, IS_BF16

WARM_STEPS, STEPS = 4, 12


def _trainer(folder: str, attention: str, dtype: torch.dtype, rows: Any = None, **options: Any) -> Any:
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    quiet: dict[str, Any] = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return transformers.Trainer(
        load(folder, attn_implementation=attention, dtype=dtype),
        transformers.TrainingArguments(tempfile.gettempdir(), use_cpu=True, **quiet, **options),
        transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(folder)),
        rows,
    )


def train(folder: str, file: str, batching: str, setting: str) -> float:
    attention, *compiled = setting.split()
    lines = gzip.decompress(Path(file).read_bytes()).decode().splitlines()[1:]
    labels, texts = zip(*(line.split("\t") for line in lines), strict=True)
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(list(texts))["input_ids"]
    rows: Any = [{"input_ids": ids, "label": int(label)} for ids, label in zip(encoded, labels, strict=True)]
    options: dict[str, Any] = {"max_steps": WARM_STEPS + STEPS, "per_device_train_batch_size": 32, "bf16": IS_BF16}
    trainer = _trainer(folder, attention, torch.float32, rows, optim="adamw_torch_fused", **options)
    if compiled:  # the hook below stays outside it
        trainer.model.bert.compile(dynamic=True)
    if batching == "grouped":
        # Its own sampler gives the longest batches first, so a few steps would not stand for an epoch.
        order = torch.tensor(list(transformers.trainer_pt_utils.LengthGroupedSampler(32, rows)))
        batches = order[: len(order) // 32 * 32].view(-1, 32)
        chosen = batches[50 + (torch.arange(STEPS) * 50 + 25) // STEPS].flatten().tolist()  # from all over one group
        trainer._get_train_sampler = lambda *_: batches[:WARM_STEPS].flatten().tolist() + chosen + [0] * 32
    steps: list[tuple[float, int]] = []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: steps.append((time.perf_counter(), int(inputs["attention_mask"].sum()))), with_kwargs=True
    )
    trainer.train()
    return sum(tokens for _, tokens in steps[WARM_STEPS:]) / (time.perf_counter() - steps[WARM_STEPS][0])


def predict(folder: str, file: str, batching: str, setting: str) -> list[int]:
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(Path(file).read_text().splitlines())["input_ids"]
    rows = [{"input_ids": ids} for ids in (sorted(encoded, key=len) if batching == "grouped" else encoded)]
    attention, batch_size = setting.split()
    trainer = _trainer(folder, attention, DTYPE, per_device_eval_batch_size=int(batch_size))
    return trainer.predict(rows).predictions.argmax(1).tolist()


if __name__ == "__main__":
    print((train if sys.argv[1] == "train" else predict)(*sys.argv[2:]))
