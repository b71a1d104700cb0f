"""The contenders from `transformers`: bare loops, which pay for no loader, logging or `Trainer`."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.gpu.clozeline_runs import read_sentences
from benchmarks.gpu.processes import GpuLock, Metrics, retry_until_memory_is_free
from benchmarks.gpu.workspace import Workspace
from benchmarks.transformers_training import PEERS, bert, count_tokens, run_step
from stages.models.registry import FAMILIES, SIZES
from stages.objectives.shards import Shards
from stages.pretrain import Pretrain
from stages.training.samplers import ShuffledSampler, sample_rows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TIMED_SECONDS = 2
MICRO_BATCH_TOKENS = {"bert": 2**15, "modernbert": 2**15, "xlnet": 2**14}
"""What fits beside the other contenders on a GPU of 80 GB."""
DISTINCT_BATCH_COUNT = 4
FINE_TUNING_BATCH_COUNT = 40
FINE_TUNING_BATCH_SIZE = 32
PREDICTION_BATCH_SIZE = 1024
RACE_BATCH_SIZE = 128
RACE_LEARNING_RATES = (2e-4, 5e-4, 1.2e-3)
RACE_TRIAL_FRACTION = 0.125
"""Of the race's time, for trying each learning rate."""

Step = Callable[[], int]
"""Does some work, and returns how many tokens or texts that was."""


def _to_device(batch: Any) -> dict[str, torch.Tensor]:
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def _read_clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _warm_up(steps: Sequence[Step]) -> None:
    torch._functorch.config.force_non_lazy_backward_lowering = True  # so that no activations wait for the compiler
    for step in steps:
        retry_until_memory_is_free(step)


def _measure_rate(steps: Sequence[Step]) -> float:
    steps[0]()
    start = _read_clock()
    count = 0
    while time.perf_counter() - start < TIMED_SECONDS:
        count += sum(step() for step in steps)
    return count / (_read_clock() - start)


def _measure_eager_and_compiled(steps: Sequence[Step], lock: GpuLock, include_eager: bool) -> Metrics:
    _warm_up([*steps, *steps])
    lock.acquire()
    metrics = {"compiled": _measure_rate(steps)}
    if include_eager:
        with torch.compiler.set_stance("force_eager"):
            metrics["eager"] = _measure_rate(steps)
    return metrics


def _build_step(model: Any, optimizer: torch.optim.Optimizer, batches: list[dict[str, Any]], token_count: int) -> Step:
    def step() -> int:
        run_step(model, optimizer, batches, use_bf16=DEVICE == "cuda")
        return token_count

    return step


def _build_model(workspace: Workspace, peer: str, shards: Shards, *attention: str) -> Any:
    with torch.device(DEVICE):
        return PEERS[peer][0](shards, *FAMILIES[peer.partition("-")[0]].sizes[workspace.size], *attention).train()


def measure_pretraining(
    workspace: Workspace, peer: str, shards_name: str, attention: str | None, lock: GpuLock
) -> Metrics:
    """Measure the tokens a second, on the rows that Clozeline trains on."""
    shards = Shards(workspace.get_artifact(shards_name).folder)
    model = _build_model(workspace, peer, shards, *filter(None, [attention]))
    model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    batch_size = workspace.step_tokens // shards.objective.length
    micro_batch_size = MICRO_BATCH_TOKENS[peer.partition("-")[0]] // shards.objective.length
    sampler = ShuffledSampler(shards.split("train"), batch_size, seed=0)
    steps = []
    for step in range(DISTINCT_BATCH_COUNT):
        rows = sampler.get_rows(step, 0, batch_size)
        parts = [rows.slice(start, micro_batch_size) for start in range(0, batch_size, micro_batch_size)]
        batches = [_to_device(PEERS[peer][1](shards, part)) for part in parts]
        steps.append(_build_step(model, optimizer, batches, count_tokens(rows)))
    return _measure_eager_and_compiled(steps, lock, include_eager=attention != "flex_attention")


def _build_classifier(workspace: Workspace) -> tuple[Any, Any]:
    shards = Shards(workspace.get_artifact("pairs-128").folder)
    with torch.device("meta"):
        config = bert(shards, *SIZES[workspace.size], "sdpa").config
    config.update({"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1})
    with torch.device(DEVICE):
        model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="sdpa")
    return model, transformers.AutoTokenizer.from_pretrained(shards.folder.path)


def measure_fine_tuning(workspace: Workspace, use_cuda_graphs: bool, lock: GpuLock) -> Metrics:
    """Measure the tokens a second with dynamic padding or, for CUDA graphs, with all batches padded to one length."""
    model, tokenizer = _build_classifier(workspace)
    model.train().compile(**{"mode": "reduce-overhead"} if use_cuda_graphs else {"dynamic": True})
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True)
    rows = read_sentences(workspace)
    indices = np.random.default_rng(0).integers(len(rows), size=(FINE_TUNING_BATCH_COUNT, FINE_TUNING_BATCH_SIZE))
    max_length = max(map(len, tokenizer(rows["text"].take(indices.ravel()).to_pylist())["input_ids"]))
    padding = {"padding": "max_length", "max_length": max_length} if use_cuda_graphs else {"padding": True}
    steps = []
    for batch_indices in indices:
        batch = tokenizer(rows["text"].take(batch_indices).to_pylist(), return_tensors="pt", **padding)
        batch["labels"] = torch.tensor([int(label) for label in rows["label"].take(batch_indices).to_pylist()])
        steps.append(_build_step(model, optimizer, [_to_device(batch)], int(batch["attention_mask"].sum())))
    return _measure_eager_and_compiled(steps, lock, include_eager=not use_cuda_graphs)


def measure_prediction(workspace: Workspace, lock: GpuLock) -> Metrics:
    """Measure the texts a second from strings to probabilities, in bf16, in large batches sorted by length."""
    model, tokenizer = _build_classifier(workspace)
    model.eval().to(torch.bfloat16 if DEVICE == "cuda" else torch.float32).compile(dynamic=True)
    texts = read_sentences(workspace)["text"].to_pylist()

    @torch.no_grad()
    def predict() -> int:
        token_ids = tokenizer(texts, return_attention_mask=False, return_token_type_ids=False)["input_ids"]
        token_ids.sort(key=len)
        logits = []
        for batch in batched(token_ids, PREDICTION_BATCH_SIZE, strict=False):
            inputs = tokenizer.pad({"input_ids": list(batch)}, return_tensors="pt")
            logits.append(model(**_to_device(inputs)).logits)
        return len(torch.cat(logits).float().softmax(1).tolist())

    _warm_up([predict])
    lock.acquire()
    metrics = {}
    for name in ("compiled", "eager"):
        with torch.compiler.set_stance("force_eager" if name == "eager" else "default"):
            start = _read_clock()
            metrics[name] = predict() / (_read_clock() - start)
    return metrics


def measure_race(workspace: Workspace, shards_name: str, seconds: float, lock: GpuLock) -> Metrics:
    """Pretrain ModernBERT for `seconds` at the best learning rate of a few short trials, on Clozeline's schedule."""
    shards = Shards(workspace.get_artifact(shards_name).folder)
    collate = partial(PEERS["modernbert"][1], shards)
    sampler = ShuffledSampler(shards.split("train"), RACE_BATCH_SIZE, seed=0)
    schedule = Pretrain(shards=shards_name)
    validation_rows = sample_rows(shards.split("validation"), schedule.validation_rows)
    model = _build_model(workspace, "modernbert", shards, "sdpa")
    initial_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.compile()

    def train(learning_rate: float, duration: float, min_steps: int = 0) -> int:
        model.train().load_state_dict(initial_weights)
        groups = [
            {"params": [weight for weight in model.parameters() if weight.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((1, 0.0), (2, schedule.weight_decay))
        ]
        optimizer = torch.optim.AdamW(groups, learning_rate, (0.9, 0.98), 1e-6, fused=True)
        start = _read_clock()
        step = 0
        while (elapsed := time.perf_counter() - start) < duration or step < min_steps:
            multiplier = schedule.get_lr_multiplier(int(1000 * min(1, elapsed / duration)), 1000)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * multiplier
            batch = _to_device(collate(sampler.get_rows(step, 0, RACE_BATCH_SIZE)))
            run_step(model, optimizer, [batch], use_bf16=DEVICE == "cuda")
            step += 1
        return step

    @torch.no_grad()
    def compute_loss() -> float:
        starts = range(0, len(validation_rows), RACE_BATCH_SIZE)
        batches = [_to_device(collate(validation_rows.slice(start, RACE_BATCH_SIZE))) for start in starts]
        with torch.compiler.set_stance("force_eager"), torch.autocast(DEVICE, torch.bfloat16, DEVICE == "cuda"):
            losses = [model.eval()(**batch).loss.item() for batch in batches]
        return float(np.average(losses, weights=[int((batch["labels"] >= 0).sum()) for batch in batches]))

    _warm_up([partial(train, RACE_LEARNING_RATES[0], 1, min_steps=20)])
    lock.acquire()
    trial_losses = {}
    for learning_rate in RACE_LEARNING_RATES:
        train(learning_rate, RACE_TRIAL_FRACTION * seconds)
        trial_losses[learning_rate] = compute_loss()
    print(f"The peer's trial losses: {trial_losses}")
    learning_rate = min(trial_losses, key=trial_losses.__getitem__)
    train(learning_rate, seconds)
    return {"loss": compute_loss(), "learning_rate": learning_rate}
