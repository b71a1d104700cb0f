"""The tables of docs/sizing.md, calculated from the real networks: `python -m benchmarks.sizing`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from stages.models.config import ModelConfig
from stages.models.registry import FAMILIES
from stages.pretrain import Pretrain
from stages.training.optimizer import is_muon_parameter

GPUS = (8, 32, 64, 256)
ZERO_STAGES = (0, 1, 2, 3)
LENGTH, MICRO_BATCH, BATCH = 512, 8, 2048
MODELS = {
    "BERT-base": (Pretrain(shards="", family="bert", size="base"), 30_522),
    "BERT-large": (Pretrain(shards="", family="bert", size="large"), 30_522),
    "XLNet-large": (Pretrain(shards="", family="xlnet", size="large"), 32_000),
}
SHARD_BYTES_PER_TOKEN = {"mlm": 3.37, "plm": 3.52}
"""Measured, as the page describes."""
CORPUS_TOKENS = {"1 billion": 1e9, "10 billion": 1e10, "100 billion": 1e11}


@dataclass(frozen=True)
class Model:
    """Every size is in bytes."""

    config: ModelConfig
    two_streams: bool
    parameters: int
    under_muon: int

    @classmethod
    def of(cls, stage: Pretrain, vocab_size: int) -> Self:
        config = stage.build_config(vocab_size, LENGTH)
        with torch.device("meta"):
            named = dict(FAMILIES[stage.family or "bert"].language_model_class(config).named_parameters())
        matrices = sum(tensor.numel() for name, tensor in named.items() if is_muon_parameter(name, tensor.shape))
        parameters = sum(tensor.numel() for tensor in named.values())
        return cls(config, stage.family == "xlnet", parameters, 0 if stage.optimizer == "adamw" else matrices)

    @property
    def weights(self) -> int:
        return 4 * self.parameters

    @property
    def moments(self) -> int:
        return 8 * self.parameters - 4 * self.under_muon

    @property
    def checkpoint(self) -> int:
        return self.weights + self.moments

    @property
    def recurrent_memory(self) -> int:
        """Of the whole batch."""
        return 2 * BATCH * self.config.num_layers * self.config.memory_length * self.config.hidden_size

    def state(self, zero: int, gpus: int) -> float:
        """On each GPU."""
        whole_copies, shared_copies = {0: (2, 0), 1: (2, 2), 2: (1, 2), 3: (1, 3)}[zero]
        shared = (shared_copies * self.weights + self.moments) / (gpus if zero else 1)
        return whole_copies * self.weights + shared + self.recurrent_memory / gpus

    def activations(self) -> float:
        """What one row leaves for the backward pass."""
        config = self.config
        targets = LENGTH * (1 / 6 if self.two_streams else 0.15)
        queries, keys = LENGTH + targets * self.two_streams, LENGTH + config.memory_length
        block = queries * (18 * config.hidden_size + 4 * config.intermediate_size) + 4 * keys * config.hidden_size
        if self.two_streams:
            block += (
                4 * queries * config.hidden_size
                + 2 * config.memory_length * config.hidden_size
                + 2 * config.num_heads * queries * keys
            )
        return config.num_layers * block + 2 * targets * config.vocab_size

    def sent(self, zero: int, gpus: int, passes: int) -> float:
        """By each GPU in one step."""
        times = {0: 2, 1: 3, 2: 2 * passes + 1, 3: 2 * passes}[zero]
        return (times * self.weights + (4 * self.under_muon if zero else 0)) * (gpus - 1) / gpus


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def tables() -> list[str]:
    models = {name: Model.of(*arguments) for name, arguments in MODELS.items()}
    cases = [(name, model, gpus) for name, model in models.items() for gpus in GPUS]
    stages = [f"ZeRO-{zero}" for zero in ZERO_STAGES]
    passes = {gpus: BATCH // (MICRO_BATCH * gpus) for gpus in GPUS}

    sizes = [
        [name, f"{model.parameters:,}", f"{model.under_muon:,}"]
        + [gigabytes(size) for size in (model.weights, model.checkpoint, model.recurrent_memory)]
        for name, model in models.items()
    ]
    states = [
        [name, gpus, *(gigabytes(model.state(zero, gpus)) for zero in ZERO_STAGES)] for name, model, gpus in cases
    ]
    activations = [
        [name, gigabytes(model.activations()), gigabytes(MICRO_BATCH * model.activations() + 2 * model.parameters)]
        for name, model in models.items()
    ]
    traffic = [
        [name, gpus, passes[gpus], *(gigabytes(model.sent(zero, gpus, passes[gpus])) for zero in ZERO_STAGES)]
        for name, model, gpus in cases
    ]
    shards = [
        [f"`{objective}`", rate, *(f"{rate * tokens / 1e9:,.1f}" for tokens in CORPUS_TOKENS.values())]
        for objective, rate in SHARD_BYTES_PER_TOKEN.items()
    ]
    return [
        table(["Model", "Parameters, P", "Under Muon, M", "Weights", "Checkpoint", "Recurrent memory"], sizes),
        table(["Model", "GPUs", *stages], states),
        table(["Model", "A row", f"A pass of {MICRO_BATCH} rows"], activations),
        table(["Model", "GPUs", "Passes", *stages], traffic),
        table(["Objective", "Bytes a token", *(f"{name} tokens" for name in CORPUS_TOKENS)], shards),
    ]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
