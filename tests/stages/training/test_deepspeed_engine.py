from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from stages.pretrain import Pretrain
from tests.gloo import GlooWorkers
from tests.harness import run_stage


class FlopCounterByDtype(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.flops = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        output = function(*arguments, **options or {})
        operator = function.overloadpacket
        if count_flops := flop_registry.get(torch.ops.aten.addmm if operator is torch.ops.aten.addmm_ else operator):
            self.flops[str(arguments[0].dtype)] += count_flops(*arguments, **options or {}, out_val=output)
        return output


class FlopCountingPretrain(Pretrain):
    """Its result's counts are the first worker's matrix FLOPs by dtype."""

    def _train(self, *arguments):
        # Without an argument, as DeepSpeed calls it, the function reads only the CUDA flag.
        is_autocast_enabled = torch.is_autocast_enabled
        torch.is_autocast_enabled = lambda device_type="cpu": is_autocast_enabled(device_type)
        with FlopCounterByDtype() as counter:
            result = super()._train(*arguments)
        return replace(result, counts=dict(counter.flops))


def measure_bf16_fraction(directory, shards, zero, precision):
    """AdamW and the paper's initialization have no matrix products, so only the model's are counted."""
    options = {"layers": 1, "width": 32, "steps": 2, "batch_size": 6, "validation_rows": 4, "optimizer": "adamw"}
    resources = {"zero": zero, "compile": False}
    stage = FlopCountingPretrain(
        shards="rows", initialisation="paper", precision=precision, resources=resources, **options
    )
    counts = Counter(run_stage(stage, directory, workers=GlooWorkers(2, gpus=0), rows=shards).result.counts)
    return counts["torch.bfloat16"] / (counts["torch.bfloat16"] + counts["torch.float32"])


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_under_bf16_at_least_95_percent_of_matrix_flops_are_bf16(tmp_path, toy_masks, zero):
    assert measure_bf16_fraction(tmp_path, toy_masks, zero, "bf16") >= 0.95


def test_under_fp32_no_matrix_flops_are_bf16(tmp_path, toy_masks):
    assert measure_bf16_fraction(tmp_path, toy_masks, 0, "fp32") == 0
