"""Prints the real tokens a second that one rank's loader gives from a local disk, with padding to static shapes."""

import sys
import time

from pipeline.folder import Folder
from stages.models.devices import CPU
from stages.models.static_shapes import plan_buckets
from stages.objectives.shards import Shards
from stages.training.loader import Loader
from stages.training.samplers import ContiguousStreamSampler, ShuffledSampler, sample_rows
from stages.training.spec import PRETRAINING_BUCKET_COUNT

STEP_TOKENS = 2**15
STEP_COUNT = 512
"""Two shuffle windows, so that reading and shuffling count in full."""


def measure_speed(directory: str) -> float:
    """Load batches as `pretrain` does for a base-size model of the shards' objective."""
    shards = Shards(Folder.at(directory))
    source = shards.split("train")
    batch_size = STEP_TOKENS // shards.objective.length
    sampler_class = ShuffledSampler if shards.index["objective"] == "mlm" else ContiguousStreamSampler
    buckets = plan_buckets(source.batch(sample_rows(source, 2048)).sequences, batch_size, PRETRAINING_BUCKET_COUNT)
    start = time.perf_counter()
    loader = Loader(source, sampler_class(source, batch_size, seed=0), [(0, batch_size)], CPU, buckets)
    token_count = sum(micro_batch.batch.token_count for _, (micro_batch,) in loader.iterate_steps(0, STEP_COUNT))
    return token_count / (time.perf_counter() - start)


if __name__ == "__main__":
    print(measure_speed(sys.argv[1]))
