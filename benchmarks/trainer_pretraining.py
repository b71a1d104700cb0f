"""Prints the held-out loss that `Trainer` reaches on Clozeline's rows and masks in so many minutes, start-up included.

The schedule goes by the clock, so that the rate reaches zero as the time runs out. It has the shape of Clozeline's.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch
import transformers

from benchmarks.precision import IS_BF16
from benchmarks.transformers_training import masked_rows
from pipeline.folder import Folder
from stages.objectives.shards import Shards
from stages.training.samplers import ShuffledSampler, sample_rows

INNER = {"bert": 1024, "modernbert": 736}
"""With these, the two have as many parameters to within 1%."""
HELD_OUT_ROWS, WARMUP, DECAY = 2048, 0.06, 0.4


def _model(family: str, shards: Shards, attention: str) -> Any:
    vocabulary = shards.objective.vocabulary
    options: dict[str, Any] = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    if family == "modernbert":
        options = {"sparse_prediction": True, **{f"{role}_token_id": None for role in ("bos", "eos", "cls", "sep")}}
    size = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": INNER[family]}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=vocabulary.size, pad_token_id=vocabulary.pad, **size, **options
    )
    return transformers.AutoModelForMaskedLM.from_config(config, attn_implementation=attention)


def _inputs(shards: Shards, rows: Any) -> dict[str, torch.Tensor]:
    inputs = masked_rows(shards, rows)
    return {name: inputs[name] for name in ("input_ids", "attention_mask", "labels")}


class _Batches(torch.utils.data.IterableDataset):
    def __init__(self, shards: Shards, rows: int) -> None:
        self.shards, self.rows = shards, rows

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        order = ShuffledSampler(self.shards.split("train"), self.rows, seed=0)
        return (_inputs(self.shards, order.get_rows(step, 0, self.rows)) for step in range(sys.maxsize))


class _Clock(transformers.TrainerCallback):
    def __init__(self, minutes: float) -> None:
        self.start, self.end = 0.0, psutil.Process().create_time() + 60 * minutes

    def rate_share(self, step: int) -> float:
        if step <= 1:  # the first step may compile
            self.start = time.time()
        done = (time.time() - self.start) / (self.end - self.start)
        return max(0.0, min(1.0, done / WARMUP, (1 - done) / DECAY))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = time.time() > self.end


@torch.no_grad()
def _held_out_loss(model: Any, shards: Shards) -> float:
    rows, total, targets = sample_rows(shards.split("validation"), HELD_OUT_ROWS), 0.0, 0
    for start in range(0, len(rows), 64):
        inputs = _inputs(shards, rows.slice(start, 64))
        count = int((inputs["labels"] >= 0).sum())
        total, targets = total + model(**inputs).loss.item() * count, targets + count
    return total / targets


def main(family: str, folder: str, minutes: str, setting: str) -> None:
    rate, rows, attention, *compiled = setting.split()
    torch.manual_seed(0)
    shards, clock = Shards(Folder.at(folder)), _Clock(float(minutes))
    model = _model(family, shards, attention)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0.0), (2, 0.01))
    ]
    optimizer = torch.optim.AdamW(groups, float(rate), (0.9, 0.98), 1e-6, fused=True)
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        use_cpu=True,
        bf16=IS_BF16,
        torch_compile=bool(compiled),
        max_steps=10**6,
        per_device_train_batch_size=1,  # of the ready batches
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate_share)
    batches = _Batches(shards, int(rows))
    trainer = transformers.Trainer(
        model, arguments, lambda one: one[0], batches, callbacks=[clock], optimizers=(optimizer, schedule)
    )
    steps = trainer.train().global_step
    print(f"{model.num_parameters():,} parameters, {steps:,} steps of {rows} rows in {clock.end - clock.start:.0f} s")
    print(_held_out_loss(model.eval(), shards))


if __name__ == "__main__":
    main(*sys.argv[1:])
