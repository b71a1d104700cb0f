import re
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.sizing import LENGTH, MODELS, ZERO_STAGES, Model, tables
from stages.models.devices import Device
from stages.models.packing import Batch, pack_sequences
from stages.models.registry import FAMILIES
from stages.pretrain import Pretrain
from stages.training.deepspeed_engine import Engine
from stages.training.forward_runner import MetricAccumulator
from stages.training.loader import MicroBatch
from stages.training.optimizer import MuonConfig
from tests.gloo import GlooWorkers
from tests.infra.deployment import ROOT

VOCABULARY, WORKERS, PASSES = 2000, 2, 3


def test_the_page_has_the_calculated_tables():
    page = (ROOT / "docs/sizing.md").read_text()
    calculated = page.partition("## Formulas")[0]
    assert [table.strip() for table in re.findall(r"(?:^\|.*\n)+", calculated, re.MULTILINE)] == tables()


@pytest.mark.parametrize(
    ("name", "architecture", "options"),
    [
        ("BERT-base", "BertForPreTraining", {}),
        (
            "BERT-large",
            "BertForPreTraining",
            {"num_hidden_layers": 24, "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096},
        ),
        ("XLNet-large", "XLNetLMHeadModel", {}),
    ],
)
def test_the_models_are_the_published_sizes(name, architecture, options):
    network = getattr(transformers, architecture)
    with torch.device("meta"):
        reference = network(network.config_class(**options))
    assert Model.of(*MODELS[name]).parameters == reference.num_parameters()


class RingTraffic(TorchDispatchMode):
    """Adds up what a ring would send for each collective."""

    sent = 0.0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "c10d":
            if "allreduce" in str(function):
                whole = 2 * sum(tensor.nbytes for tensor in arguments[0])
            else:  # an all-gather, a reduce-scatter or a broadcast
                whole = max(tensor.nbytes for tensor in tree_leaves(arguments) if torch.is_tensor(tensor))
            self.sent += whole * (WORKERS - 1) / WORKERS
        return function(*arguments, **options or {})


def sent_and_saved(stage):
    network = FAMILIES["bert"].language_model_class(stage.build_config(VOCABULARY, LENGTH))
    device = Device.select(use_gpu=False, precision="bf16")
    rows = pack_sequences(np.ones((1, 4), int), np.array([4]), np.array([[True, True, False, False]]))
    extras = {"nsp_labels": np.array([0])}
    batch = device.transfer(Batch(rows, np.array([1]), {"loss": 1, "nsp_loss": 1}, extras, np.array([1])))
    engine = Engine(
        network, stage, MuonConfig() if stage.optimizer == "muon" else None, device, PASSES, use_cuda_graphs=False
    )
    for step in range(3):  # ZeRO-3 learns the order of the parameters in the first
        engine.optimizer.set_schedule(step, 1e-4)
        with RingTraffic() as traffic:
            engine.update([MicroBatch(batch, 0, 1)] * PASSES, step, 0, MetricAccumulator())
    states = [engine.gather_weights(), *engine.gather_optimizer_state().values()]
    return traffic.sent, sum(tensor.nbytes for state in states for tensor in state.values())


@pytest.mark.parametrize("zero", ZERO_STAGES)
def test_traffic_and_checkpoint_size_are_those_of_real_training(zero):
    # Wide enough for ZeRO-3 to split the matrices, as it does those of a large model.
    stage = Pretrain(shards="rows", layers=1, width=320, optimizer="muon", resources={"zero": zero})
    sent, saved = GlooWorkers(WORKERS).together(partial(sent_and_saved, stage))
    model = Model.of(stage, VOCABULARY)
    assert sent == pytest.approx(model.sent(zero, WORKERS, PASSES), rel=0.01)
    assert saved == model.checkpoint
