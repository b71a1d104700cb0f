"""XLNet (Yang et al. 2019): two-stream attention under a factorization order."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from stages.models.attention_init import BIDIRECTIONAL_OFFSETS
from stages.models.base import LossSums, MaskedLanguageModel
from stages.models.config import ModelConfig
from stages.models.loss import OutputLayer
from stages.models.packing import Batch, PackedSequences
from stages.models.padding import concatenate_indices
from stages.models.relative_attention import MemoryState, Queries, RelativeBackbone


class QueryStreamInputs(NamedTuple):
    """What two-stream attention needs besides the sequences."""

    query_embedding: Tensor  # [1, 1, hidden_size]
    memory_state: MemoryState
    is_backward: Tensor | None  # [sequences]


class Xlnet(RelativeBackbone):
    """A bidirectional encoder with relative positions and segments."""

    config_constants: ClassVar[dict[str, Any]] = {"ff_activation": "gelu", "bi_data": False, "reuse_len": None}
    has_segments = True
    neighbor_offsets = BIDIRECTIONAL_OFFSETS

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler, "gelu")

    def forward(self, sequences: PackedSequences, inputs: QueryStreamInputs | None = None) -> Any:
        """Return the content stream at the outputs; or, given `inputs`, the query stream there and the new memory.

        The content stream attends to tokens of no higher `permutation_ranks`, and the query stream to those of lower.
        """
        if inputs is None:
            return self.run_content_stream(sequences, torch.zeros_like(sequences.input_ids), MemoryState())[0]

        # Section 2.3. The streams share all weights, so the query stream is appended to the content stream.
        ranks = sequences.permutation_ranks
        targets = sequences.output_indices
        token_count = len(ranks)
        content_values = sequences.position_ids, sequences.segment_ids, ranks
        query_values = sequences.position_ids[targets], sequences.segment_ids[targets], ranks[targets] - 1
        both_streams = Queries(
            None,
            concatenate_indices(sequences.padding_index, sequences.output_padding_index),
            *(torch.cat(pair) for pair in zip(content_values, query_values, strict=True)),
        )
        query_indices = torch.arange(token_count, token_count + len(targets), device=ranks.device)
        query_stream = Queries(query_indices, sequences.output_padding_index, *query_values)
        query_embeddings = inputs.query_embedding[0].expand(len(targets), -1)
        embeddings = torch.cat([self.token_embedding(sequences.input_ids), query_embeddings])
        return self.run_blocks(
            embeddings, sequences, ranks, both_streams, query_stream, inputs.memory_state, inputs.is_backward
        )


class XlnetLanguageModel(MaskedLanguageModel):
    """Permutation language modeling."""

    backbone_class = Xlnet
    head_name = "LMHeadModel"
    backbone: Xlnet

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = Xlnet(config, has_pooler=False)
        self.query_embedding = nn.Parameter(torch.zeros(1, 1, config.hidden_size))
        self.output = OutputLayer(config)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, Tensor | None]:
        hidden_states, memory = self.run_query_stream(batch, memory)
        return {"loss": self.compute_loss(hidden_states, batch.labels)}, memory

    def run_query_stream(self, batch: Batch, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return [targets, hidden_size] and the new memory."""
        memory_state = MemoryState(memory, batch.extras["reuse_length"], self.backbone.config.memory_length)
        inputs = QueryStreamInputs(self.query_embedding, memory_state, batch.extras.get("is_backward"))
        return self.backbone(batch.sequences, inputs)

    def predict_masked_tokens(self, sequences: PackedSequences) -> Tensor:
        ranks = torch.zeros_like(sequences.input_ids).index_fill_(0, sequences.output_indices, 1)
        inputs = QueryStreamInputs(self.query_embedding, MemoryState(), None)
        hidden_states, _ = self.backbone(sequences._replace(permutation_ranks=ranks), inputs)
        return self.project_to_vocabulary(hidden_states)
