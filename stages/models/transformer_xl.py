"""Transformer-XL (Dai et al. 2019). It is saved as `transformers`' XLNet with unidirectional attention."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from stages.models.attention_init import CAUSAL_OFFSETS
from stages.models.base import CausalLanguageModel, LossSums
from stages.models.config import ModelConfig
from stages.models.loss import OutputLayer
from stages.models.packing import Batch, PackedSequences
from stages.models.relative_attention import MemoryState, RelativeBackbone


class TransformerXl(RelativeBackbone):
    """A causal decoder with segment recurrence."""

    config_constants: ClassVar[dict[str, Any]] = {"ff_activation": "relu"}
    has_segments = False
    neighbor_offsets = CAUSAL_OFFSETS

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler, "relu")

    def forward(self, sequences: PackedSequences, memory_state: MemoryState | None = None) -> Any:
        """Return [outputs, hidden_size] and, if given a `memory_state`, the new memory too."""
        hidden_states, memory = self.run_content_stream(
            sequences, sequences.position_ids, memory_state or MemoryState()
        )
        return hidden_states if memory_state is None else (hidden_states, memory)

    def build_unused_tensors(self) -> dict[str, Tensor]:
        head_shape = self.config.num_heads, self.config.head_dim
        return super().build_unused_tensors() | {
            f"transformer.layer.{layer_index}.rel_attn.{name}": torch.zeros(shape)
            for layer_index in range(self.config.num_layers)
            for name, shape in (("r_s_bias", head_shape), ("seg_embed", (2, *head_shape)))
        }


class TransformerXlLanguageModel(CausalLanguageModel):
    """Next-token prediction."""

    backbone_class = TransformerXl
    head_name = "LMHeadModel"
    backbone: TransformerXl

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = TransformerXl(config, has_pooler=False)
        self.output = OutputLayer(config)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, Tensor | None]:
        memory_state = MemoryState(memory, batch.extras["reuse_length"], self.backbone.config.memory_length)
        hidden_states, memory = self.backbone(batch.sequences, memory_state)
        return {"loss": self.compute_loss(hidden_states, batch.labels)}, memory

    def predict_next_tokens(self, sequences: PackedSequences, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        memory_state = MemoryState(cache, sequences.padding_index.max_length, max_length=None)
        hidden_states, memory = self.backbone(sequences, memory_state)
        return self.project_to_vocabulary(hidden_states), memory
