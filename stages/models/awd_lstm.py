"""The AWD-LSTM (Merity et al. 2018), as ULMFiT uses it (Howard and Ruder 2018)."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from stages.models.base import Backbone, CausalLanguageModel, LossSums
from stages.models.config import ModelConfig
from stages.models.dropout import Dropout
from stages.models.loss import OutputLayer
from stages.models.lstm import Lstm, apply_max_pooling, count_macs_per_token, reset_finished_states
from stages.models.packing import Batch, PackedSequences
from stages.models.padding import pad_input, unpad_input

# Every regularizer is this multiple of `dropout`. At 0.4 they have the papers' values.
EMBEDDING_DROPOUT_RATIO = 0.125
HIDDEN_DROPOUT_RATIO = 0.75
WEIGHT_DROPOUT_RATIO = 1.25
ACTIVATION_PENALTY_RATIO = 5.0
TEMPORAL_PENALTY_RATIO = 2.5


class LockedDropout(Dropout):
    """Dropout for [sequences, length, hidden_size] with the same mask at every time step."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not self.probability:
            return hidden_states
        return hidden_states * super().forward(torch.ones_like(hidden_states[:, :1]))


class ConcatPooler(nn.Linear):
    """Standardizes with statistics that are computed once, because batch norm would depend on the batch's split.

    The features need centering: the maxima are all near 0.8, and differ by a tenth of that.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__(3 * hidden_size, hidden_size)
        self.norm_weight = nn.Parameter(torch.ones(3 * hidden_size))
        self.norm_bias = nn.Parameter(torch.zeros(3 * hidden_size))

    def fit_statistics(self, features: Tensor) -> None:
        """Set the scale and the bias that standardize `features`."""
        variances, means = torch.var_mean(features, dim=0, correction=0)
        self.norm_weight.copy_((variances + 1e-4).rsqrt())
        self.norm_bias.copy_(-means * self.norm_weight)

    def forward(self, features: Tensor) -> Tensor:
        standardized = features * self.norm_weight + self.norm_bias
        return super().forward(nn.functional.layer_norm(standardized, standardized.shape[1:])).relu()


class AwdLstm(Backbone):
    """The embedding and the last layer have `hidden_size`, and the other layers `intermediate_size`."""

    architecture = "AwdLstm"

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler)
        self.has_pooler = has_pooler
        self.token_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embedding_dropout = Dropout(EMBEDDING_DROPOUT_RATIO * config.dropout)
        self.dropout = LockedDropout(config.dropout)
        self.hidden_dropout = LockedDropout(HIDDEN_DROPOUT_RATIO * config.dropout)
        self.sizes = [config.hidden_size, *[config.intermediate_size] * (config.num_layers - 1), config.hidden_size]
        weight_dropout = min(0.9, WEIGHT_DROPOUT_RATIO * config.dropout)
        self.blocks = nn.ModuleList(Lstm(*sizes, weight_dropout) for sizes in pairwise(self.sizes))
        if has_pooler:
            self.pooler = ConcatPooler(config.hidden_size)

    def initialize_weights(self) -> None:
        nn.init.uniform_(self.token_embedding.weight, -0.2, 0.2)

    def run_layers(self, sequences: PackedSequences, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return [sequences, max_length, hidden_size], and the final states of all layers, concatenated."""
        embeddings = self.token_embedding(sequences.input_ids)
        if self.embedding_dropout.probability:  # drops every occurrence of a token
            keep_mask = self.embedding_dropout(embeddings.new_ones(self.config.vocab_size, 1))
            embeddings = embeddings * keep_mask[sequences.input_ids]
        hidden_states = pad_input(embeddings, sequences.padding_index)
        states = [None] * len(self.blocks) if state is None else state.split([2 * size for size in self.sizes[1:]], 1)
        final_states: list[Tensor] = []
        for block, layer_state in zip(self.blocks, states, strict=True):
            dropout = self.hidden_dropout if final_states else self.dropout
            hidden_states, final_state = block(dropout(hidden_states), layer_state)
            final_states.append(final_state)
        return hidden_states, torch.cat(final_states, dim=1)

    def forward(self, sequences: PackedSequences) -> Tensor:
        """With a pooler, each output is concatenated with its sequence's maximum and mean (ULMFiT, section 3.3)."""
        index = sequences.padding_index
        hidden_states, _ = self.run_layers(sequences)
        outputs = unpad_input(hidden_states, index).index_select(0, sequences.output_indices)
        if not self.has_pooler:
            return outputs
        valid_mask = index.valid_mask[..., None]
        means = (hidden_states * valid_mask).sum(1) / valid_mask.sum(1)
        return torch.cat([outputs, apply_max_pooling(hidden_states, index), means], dim=1)

    def pool_output(self, hidden_states: Tensor) -> Tensor:
        return self.pooler(hidden_states)

    @torch.no_grad()
    def calibrate_pooler(self, sequences: PackedSequences) -> None:
        if self.has_pooler:
            self.pooler.fit_statistics(self.eval()(sequences))

    def count_macs(self, sequences: PackedSequences) -> float:
        return len(sequences.input_ids) * count_macs_per_token(self.blocks)


class AwdLstmLanguageModel(CausalLanguageModel):
    """Next-token prediction, with activation regularization."""

    backbone_class = AwdLstm
    head_name = "LMHeadModel"
    backbone: AwdLstm

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = AwdLstm(config, has_pooler=False)
        self.output = OutputLayer(config)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, Tensor | None]:
        index = batch.sequences.padding_index
        hidden_states, memory = self.backbone.run_layers(batch.sequences, memory)
        outputs = unpad_input(self.backbone.dropout(hidden_states), index)
        sums = {"loss": self.compute_loss(outputs, batch.labels)}
        if dropout := self.backbone.dropout.probability:  # section 4.6
            activation_penalty = outputs.float().square().mean(1).sum()
            temporal_penalty = (hidden_states.float().diff(dim=1).square().mean(2) * index.valid_mask[:, 1:]).sum()
            penalty = ACTIVATION_PENALTY_RATIO * activation_penalty + TEMPORAL_PENALTY_RATIO * temporal_penalty
            sums["penalty"] = dropout * penalty
        if not self.backbone.config.memory_length:
            return sums, None
        return sums, reset_finished_states(memory, index, batch.extras["reuse_length"])

    def predict_next_tokens(self, sequences: PackedSequences, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden_states, cache = self.backbone.run_layers(sequences, cache)
        outputs = unpad_input(hidden_states, sequences.padding_index)[sequences.output_indices]
        return self.project_to_vocabulary(outputs), cache

    @torch.no_grad()
    def replace_vocabulary(self, old_ids: Tensor) -> None:
        """`old_ids` has each new token's former id, or -1 for a token that starts at the mean."""
        assert self.output.bias is not None
        embedding, bias = (
            torch.cat([table, table.mean(0, keepdim=True)])[old_ids]
            for table in (self.backbone.token_embedding.weight, self.output.bias)
        )
        self.backbone.token_embedding = nn.Embedding.from_pretrained(embedding, freeze=False)
        self.output.bias = nn.Parameter(bias)
        self.backbone.config = replace(self.backbone.config, vocab_size=len(old_ids))
