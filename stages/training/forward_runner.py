"""Runs a rank's micro-batches, carrying their recurrent memory and accumulating their metrics."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stages.models.base import LossSums
from stages.models.packing import Batch
from stages.training.loader import Loader, MicroBatch

Forward = Callable[[Batch, Tensor | None], tuple[LossSums, Tensor | None]]


@dataclass
class MetricAccumulator:
    """Running sums, and the number of terms in each. The sums stay on the device until they are read."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> None:
        """Add one batch's sums and counts."""
        for name, value in sums.items():
            total = self.sums.get(name)
            self.sums[name] = value.to(torch.float64, copy=True) if total is None else total.add_(value)
        self.counts.update(counts)

    def to_cpu(self) -> MetricAccumulator:
        """Return a copy on the CPU, which waits for the device."""
        return MetricAccumulator({name: value.cpu() for name, value in self.sums.items()}, self.counts)

    def reduce_across_ranks(self, process_group: dist.ProcessGroup | None) -> MetricAccumulator:
        """Return the total of all ranks, on the CPU. It is a collective."""
        if dist.get_world_size() == 1:
            return self.to_cpu()
        accumulators: list = [None] * dist.get_world_size()
        dist.all_gather_object(accumulators, self.to_cpu(), process_group)
        total = MetricAccumulator()
        for accumulator in accumulators:
            total.add(accumulator.sums, accumulator.counts)
        return total

    def compute_means(self) -> dict[str, float]:
        """Divide each sum by its count. A count that depends on the predictions is itself a sum, `NAME/count`."""
        counts = dict(self.counts)
        for name, value in self.sums.items():
            if name.endswith("/count"):
                counts[name.removesuffix("/count")] = max(1, int(value))
        return {name: float(value) / counts[name] for name, value in self.sums.items() if counts.get(name)}


@dataclass
class ForwardRunner:
    """Gives each micro-batch the memory that the same rows of the previous step left."""

    memories: dict[int, Tensor] = field(default_factory=dict)
    """By the micro-batch's first row."""

    def run(self, forward: Forward, micro_batch: MicroBatch, metrics: MetricAccumulator) -> None:
        """Call `forward` on `micro_batch`. A placeholder leaves no memory and no metrics."""
        row_count = micro_batch.row_count
        memory = self.memories.get(micro_batch.first_row) if row_count else None
        sums, memory = forward(micro_batch.batch, None if memory is None else memory[:row_count])
        if row_count:
            metrics.add(sums, {**micro_batch.batch.counts, "rows": row_count})
            if memory is not None:
                self.memories[micro_batch.first_row] = memory


@torch.no_grad()
def evaluate_steps(model: nn.Module, loader: Loader, step_count: int) -> MetricAccumulator:
    """Return this rank's metrics over the first `step_count` steps of `loader`. The caller sets the precision."""
    model.eval()
    runner = ForwardRunner()
    metrics = MetricAccumulator()
    for _, micro_batches in loader.iterate_steps(0, step_count):
        for micro_batch in micro_batches:
            runner.run(model, micro_batch, metrics)
    return metrics
