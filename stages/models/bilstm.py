"""A small bidirectional LSTM over frozen word vectors, frozen ELMo layers or both."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.base import Backbone, LanguageModel
from stages.models.config import ModelConfig
from stages.models.dropout import Dropout
from stages.models.lstm import Lstm, apply_max_pooling, build_reversal_index, count_macs_per_token
from stages.models.packing import PackedSequences, PaddingIndex
from stages.models.padding import pad_input, unpad_input


class BidirectionalLstm(nn.Module):
    """One layer, whose two directions each give half of `hidden_size`."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.forward_lstm = Lstm(input_size, hidden_size // 2)
        self.backward_lstm = Lstm(input_size, hidden_size // 2)

    def forward(self, hidden_states: Tensor, index: PaddingIndex, reversal_index: Tensor) -> Tensor:
        forward_states = unpad_input(self.forward_lstm(pad_input(hidden_states, index))[0], index)
        backward_states = unpad_input(self.backward_lstm(pad_input(hidden_states[reversal_index], index))[0], index)
        return torch.cat([forward_states, backward_states[reversal_index]], dim=1)


class ScalarMix(nn.Module):
    """A softmax-weighted sum of layers, times a scalar (Peters et al. 2018, equation 1)."""

    def __init__(self, num_layers: int) -> None:
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(num_layers))
        self.log_scale = nn.Parameter(torch.zeros(1))

    def forward(self, layers: Tensor) -> Tensor:
        """Map [layers, tokens, size] to [tokens, size]. Each layer is normalized first, because their scales differ."""
        weights = self.scores.softmax(0) * self.log_scale.exp()
        return (functional.layer_norm(layers.float(), layers.shape[2:]) * weights[:, None, None]).sum(0)


class BiLstm(Backbone):
    """`intermediate_size` is the total size of its input."""

    architecture = "BiLstm"
    config_keys = Backbone.config_keys | {"num_elmo_layers": ("mixed_layers",)}

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler)
        self.has_pooler = has_pooler
        self.compute_elmo_layers: Callable[[PackedSequences], Tensor] | None = None
        """A function and not a submodule, so that ELMo stays out of the parameters."""
        if config.num_elmo_layers:
            self.mix = ScalarMix(config.num_elmo_layers)
        self.dropout = Dropout(config.dropout)
        input_sizes = [config.intermediate_size] + [config.hidden_size] * (config.num_layers - 1)
        self.blocks = nn.ModuleList(BidirectionalLstm(size, config.hidden_size) for size in input_sizes)

    def forward(self, sequences: PackedSequences) -> Tensor:
        """With a pooler, each sequence's maximum replaces its one output."""
        features = []
        if sequences.word_vectors is not None:
            features.append(functional.layer_norm(sequences.word_vectors, sequences.word_vectors.shape[1:]))
        if self.compute_elmo_layers:
            features.append(self.mix(self.compute_elmo_layers(sequences)))
        hidden_states = torch.cat(features, dim=1)
        index = sequences.padding_index
        reversal_index = build_reversal_index(sequences)
        for block in self.blocks:
            hidden_states = block(self.dropout(hidden_states), index, reversal_index)
        if self.has_pooler:
            return apply_max_pooling(pad_input(hidden_states, index), index)
        return hidden_states.index_select(0, sequences.output_indices)

    def count_macs(self, sequences: PackedSequences) -> float:
        return len(sequences.input_ids) * count_macs_per_token(self.blocks)


class BiLstmPlaceholderModel(LanguageModel):
    """Names the backbone for the registry. The BiLSTM has no pretraining; its inputs are pretrained."""

    backbone_class = BiLstm
