"""Prints the tokens a second at which a Transformer-XL scores held-out text, with its memory or a sliding window."""

import sys
from dataclasses import replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.project import seconds_for
from pipeline.folder import Folder
from stages.model_io.artifact import ModelArtifact
from stages.models.backend_config import CPU_BATCH_TOKENS
from stages.models.config import InferenceConfig
from stages.models.devices import Device
from stages.models.packing import Batch, pack_sequences
from stages.objectives.shards import Shards
from stages.training.lm_evaluation import evaluate_blocks

WINDOW_BATCHES = 100


def main(model_path: str, shards_path: str, way: str) -> None:
    model, split = ModelArtifact(Folder.at(model_path)), Shards(Folder.at(shards_path)).split("validation")
    blocks = split.streams[0][:2]
    text = np.concatenate([split.batch(split.read(block, 0)).labels for block in blocks])
    if way == "memory":
        inference = InferenceConfig(use_gpu=False)
        print(len(text) / seconds_for(lambda: evaluate_blocks(model.directory, inference, split, None, blocks)))
        return

    # With memory a token sees, at the first layer alone, this many on average.
    context = model.config.memory_length + model.length // 2
    rows, device, network = (
        CPU_BATCH_TOKENS // context,
        Device.select(False, "auto"),
        model.load_language_model(replace(model.config, memory_length=0)).eval(),
    )
    is_last = np.tile(np.arange(context) == context - 1, (rows, 1))

    def slide() -> None:
        for windows in np.split(sliding_window_view(text, context + 1)[: rows * WINDOW_BATCHES], WINDOW_BATCHES):
            batch = Batch(
                pack_sequences(windows, np.full(rows, context), is_last), windows[:, -1].copy(), {}, {"reuse_length": 1}
            )
            with torch.no_grad(), device.autocast():
                network(device.transfer(batch))

    print(rows * WINDOW_BATCHES / seconds_for(slide))


if __name__ == "__main__":
    main(*sys.argv[1:])
