import pytest

from stages.models.devices import CPU
from tests.batches import add_filler


@pytest.fixture(params=["exact", "padded"])
def prepare_batch(request):
    """Convert a batch to tensors: with its exact shape, or padded to a static one."""
    return lambda batch: CPU.transfer(add_filler(batch) if request.param == "padded" else batch)


@pytest.fixture
def shards_by_family(toy_masks, toy_orders, toy_stream):
    causal_shards = dict.fromkeys(["transformer-xl", "gpt"], toy_stream)
    return {"bert": toy_masks, "modernbert": toy_masks, "xlnet": toy_orders, **causal_shards}
