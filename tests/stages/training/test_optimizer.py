import subprocess
import sys

import pytest
import torch
from torch import nn

from stages.models.devices import CPU
from stages.models.layers import FusedLinear
from stages.training.optimizer import MuonConfig, Optimizer
from stages.training.zero_partitions import ParameterPartition


def build_optimizer(layer, muon, **other_modules):
    """Return an optimizer for a model whose only block is `layer`, with every parameter set to 1."""
    model = nn.ModuleDict({"backbone": nn.ModuleDict({**other_modules, "blocks": nn.ModuleList([layer])})})
    partitions = [
        ParameterPartition(name, parameter.shape, nn.init.ones_(parameter), 0, 0, parameter.numel(), is_sharded=False)
        for name, parameter in model.named_parameters()
    ]
    optimizer = Optimizer(model, muon, weight_decay=0.1, device=CPU)
    optimizer.set_partitions(partitions, is_layerwise=False)
    return optimizer


@pytest.mark.parametrize("projection_names", [("up",), ("query", "key", "value")])
@pytest.mark.parametrize("shape", [(24, 64), (64, 24), (32, 32)])
@pytest.mark.parametrize("momentum", [0.95, 0.85])
def test_muon_equals_torchs_on_each_projection(shape, momentum, projection_names):
    torch.manual_seed(0)
    layer = FusedLinear(shape[1], shape[0], projection_names, bias=False)
    optimizer = build_optimizer(layer, MuonConfig(momentum))
    matrices = [nn.Parameter(torch.ones(shape)) for _ in projection_names]
    reference = torch.optim.Muon(matrices, lr=0.1, weight_decay=0.1, momentum=momentum, adjust_lr_fn="match_rms_adamw")
    for step in range(4):
        for matrix in matrices:
            matrix.grad = torch.randn(shape)
        layer.weight.grad = torch.cat([matrix.grad for matrix in matrices])
        optimizer.set_schedule(step, 0.1)
        optimizer.step()
        reference.step()
    expected = torch.cat(matrices)
    assert (layer.weight - expected).norm() < 0.03 * (expected - 1).norm()  # torch orthogonalizes in bf16


def test_beside_muon_the_other_parameters_follow_adamw_at_its_ratio_of_the_rate():
    embedding = nn.Embedding(8, 4)
    norm = nn.LayerNorm(4, bias=False)
    optimizer = build_optimizer(norm, MuonConfig(adamw_ratio=0.2), token_embedding=embedding)
    expected = nn.Parameter(torch.ones(8, 4))
    reference = torch.optim.AdamW([expected], lr=0.02, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.1)
    for step in range(3):
        expected.grad = torch.randn(8, 4)
        embedding.weight.grad = expected.grad.clone()
        norm.weight.grad = torch.randn(4)
        optimizer.set_schedule(step, 0.1)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(embedding.weight, expected)


def test_a_step_does_not_import_the_compiler_which_takes_seconds(pytestconfig):
    script = """
import sys, torch
from tests.stages.training.test_optimizer import MuonConfig, build_optimizer
layer = torch.nn.Linear(3, 3)
optimizer = build_optimizer(layer, MuonConfig())
layer(torch.ones(3)).sum().backward()
optimizer.set_schedule(0, 0.1)
optimizer.step()
optimizer.zero_grad()
sys.exit(2 * ("torch._dynamo" in sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath).returncode == 0
