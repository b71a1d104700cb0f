"""Replays a whole training step as one CUDA graph, where kernel launches would otherwise bound its speed.

`torch.compile`'s own graphs cover only what it compiles, which leaves out DeepSpeed and the optimizer, and they cost a
compilation that a short fine-tuning run never amortizes.
"""

import gc
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stages.models.devices import map_leaves


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input_tensors: list[Tensor]
    output: Any


class GraphedFunction:
    """Calls `function` normally the first time for each input shape, captures it the second time, and then replays it.

    `function` takes nested named tuples and dictionaries, and must not read from the GPU or depend on changing Python
    state. Its result is valid until the next call.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._stream = torch.cuda.Stream()
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._captures: dict[Hashable, _Capture | None] = {}

    def __call__(self, inputs: Any) -> Any:
        leaves = _list_leaves(inputs)
        signature = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if signature not in self._captures:
            self._captures[signature] = None
            return self._warm_up(inputs)
        capture = self._captures[signature] or self._capture(inputs)
        self._captures[signature] = capture
        torch._foreach_copy_(capture.input_tensors, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
        capture.graph.replay()
        return capture.output

    def _warm_up(self, inputs: Any) -> Any:
        """Compile kernels and allocate workspaces, on the stream of the capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self, inputs: Any) -> _Capture:
        static_inputs = map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, inputs)
        gc.collect()  # freeing an earlier run's graph during a capture would invalidate the capture
        graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on copying batches to the GPU.
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
            output = self._function(static_inputs)
        return _Capture(graph, [leaf for leaf in _list_leaves(static_inputs) if isinstance(leaf, Tensor)], output)


def _list_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves
