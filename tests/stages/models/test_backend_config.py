import pytest
import torch

from stages.models.backend_config import apply_backend, select_backend
from stages.models.config import BackendRequest
from stages.models.devices import CPU, Device
from stages.models.registry import FAMILIES
from stages.models.static_shapes import get_batch_shape
from stages.objectives.shards import Shards
from stages.training.samplers import ContiguousStreamSampler, ShuffledSampler
from tests.batches import build_static_loader, iterate_batches
from tests.tiny_models import STATIC_FAMILIES, build_language_model


@pytest.fixture
def compiled_graphs():
    """Record each graph that `torch.compile` traces, and run it without generating code."""
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=record_graph):
        yield graphs
    torch.compiler.reset()


@pytest.mark.parametrize("family", STATIC_FAMILIES)
def test_blocks_and_loss_compile_once_for_a_shape_with_no_graph_break(compiled_graphs, shards_by_family, family):
    """The memory is empty in the first step, and full from the fourth."""
    shards = Shards(shards_by_family[family].folder)
    source = shards.split("train")
    memory_length = int(60 * FAMILIES[family].memory_ratio)
    sampler = (ContiguousStreamSampler if memory_length else ShuffledSampler)(source, 6, seed=0)
    loader = build_static_loader(source, sampler, 6, shards.objective.length, max_bucket_count=1)
    model = build_language_model(family, num_layers=2, dropout=0.1, memory_length=memory_length)
    device = Device(CPU.torch_device, torch.bfloat16)
    apply_backend(model, select_backend(model, device, BackendRequest("bf16", compile=True), None), has_few_shapes=True)

    memory = None
    shapes = set()
    graph_counts = []
    for batch in iterate_batches(loader, 6):
        with device.autocast():
            sums, memory = model(batch, memory)
        sums["loss"].backward()
        shapes.add(get_batch_shape(batch.sequences))
        graph_counts.append(len(compiled_graphs))
    assert len(shapes) == 1
    # One graph for the loss and one for each block. Only GPT's last block has the same inputs as its first.
    assert graph_counts == [2 if family == "gpt" else 3] * 6
