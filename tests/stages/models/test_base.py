"""What every Transformer family guarantees to the trainer."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from stages.models import attention, dropout
from stages.models.devices import CPU, Device
from stages.models.registry import FAMILIES
from stages.objectives.shards import Shards
from tests.batches import add_filler
from tests.tiny_models import STATIC_FAMILIES, build_language_model
from tests.toy import stored_rows


class HostSyncRecorder(TorchDispatchMode):
    """Records the operators for which the host would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__.rstrip("_") in ("index", "index_put"):
            needs_values = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            needs_values = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags})
        if needs_values:
            self.operators.append(function.overloadpacket.__name__)
        return function(*arguments, **options or {})


def test_the_recorder_detects_host_synchronization():
    values = torch.arange(3)
    with HostSyncRecorder() as recorder:
        values[values[values > 0].nonzero()].sum().item()
    assert recorder.operators == ["index", "nonzero", "_local_scalar_dense"]


@pytest.mark.parametrize("family", STATIC_FAMILIES)
def test_the_forward_and_backward_passes_never_synchronize_with_the_host(monkeypatch, shards_by_family, family):
    shards = shards_by_family[family]
    model = build_language_model(family, dropout=0.1, memory_length=int(32 * FAMILIES[family].memory_ratio))
    batch = CPU.transfer(add_filler(Shards(shards.folder).objective.batch(stored_rows(shards).slice(0, 4))))
    for module in (attention, dropout):  # what a GPU runs; only a CPU draws its masks in NumPy
        monkeypatch.setattr(module, "apply_dropout", torch.nn.functional.dropout)
    for method in ("tolist", "numpy", "cpu"):  # on a CPU these dispatch no operator
        monkeypatch.setattr(torch.Tensor, method, lambda *_, name=method: pytest.fail(f"the step called `{name}`"))
    memory = None
    with HostSyncRecorder() as recorder:
        for _ in range(2):
            with Device(CPU.torch_device, torch.bfloat16).autocast():
                sums, memory = model(batch, memory)
            sum(value for name, value in sums.items() if name.endswith("loss")).backward()
    assert recorder.operators == []
    assert (memory is not None) == bool(FAMILIES[family].memory_ratio)


@pytest.mark.parametrize("family", STATIC_FAMILIES)
def test_count_macs_is_close_to_torchs_flop_counter_on_dense_batches(shards_by_family, family):
    shards = shards_by_family[family]
    rows = stored_rows(shards)
    lengths = np.array([len(tokens) for tokens in rows["tokens"].to_pylist()])
    batch = Shards(shards.folder).objective.batch(rows.filter(lengths == lengths.max()).slice(0, 16))
    assert batch.sequences.padding_index.is_identity
    sizes = {"num_layers": 4, "hidden_size": 96, "intermediate_size": 384}
    model = build_language_model(family, memory_length=int(24 * FAMILIES[family].memory_ratio), **sizes)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(CPU.transfer(batch))
    # `count_macs` leaves out masked scores and unused queries, so it must never overstate the MFU.
    assert 0.93 <= 2 * model.count_macs(batch) / counter.get_total_flops() <= 1
