"""ELMo (Peters et al. 2018): a character CNN under a forward and a backward language model."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.base import Backbone, LanguageModel, LossSums
from stages.models.config import ModelConfig
from stages.models.devices import to_autocast_dtype
from stages.models.dropout import Dropout
from stages.models.loss import compute_cross_entropy
from stages.models.lstm import Lstm, build_reversal_index, count_macs_per_token, reset_finished_states
from stages.models.packing import Batch, CharacterIds, PackedSequences
from stages.models.padding import get_sequence_indices, pad_input, unpad_input

BYTE_EMBEDDING_DIM = 16
FILTER_RATIOS = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 16, 7: 32}
"""By kernel size, the relative number of filters. They total `intermediate_size` / 2; the paper has 32 times these."""
CLUSTER_CUTOFFS = (2_000, 10_000, 50_000)


class Highway(nn.Linear):
    """A highway layer, whose gate initially favors its input."""

    def __init__(self, size: int) -> None:
        super().__init__(size, 2 * size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        transformed, gate = super().forward(hidden_states).chunk(2, dim=1)
        return torch.lerp(hidden_states, transformed.relu(), (gate - 1).sigmoid())


class CharacterCnn(nn.Module):
    """The word encoder of Kim et al. (2016), applied to the bytes of each distinct word."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        ratio_total = sum(FILTER_RATIOS.values())
        counts = {
            size: max(2, ratio * config.intermediate_size // (2 * ratio_total)) for size, ratio in FILTER_RATIOS.items()
        }
        filter_count = sum(counts.values())
        self.byte_embedding = nn.Embedding(256, BYTE_EMBEDDING_DIM)
        self.filters = nn.ModuleList(nn.Linear(size * BYTE_EMBEDDING_DIM, count) for size, count in counts.items())
        self.highways = nn.Sequential(Highway(filter_count), Highway(filter_count))
        self.projection = nn.Linear(filter_count, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.norm_epsilon)

    def forward(self, character_ids: CharacterIds) -> Tensor:
        """Return [tokens, hidden_size]."""
        embeddings = to_autocast_dtype(self.byte_embedding(character_ids.words)).flatten(1)
        features = [
            layer(embeddings.unfold(1, size * BYTE_EMBEDDING_DIM, BYTE_EMBEDDING_DIM)).max(1).values
            for size, layer in zip(FILTER_RATIOS, self.filters, strict=True)
        ]
        word_states = self.norm(self.projection(self.highways(torch.cat(features, dim=1).relu())))
        return word_states.index_select(0, character_ids.word_indices)


class ProjectedLstm(nn.Module):
    """An LSTM of `intermediate_size`, projected to `hidden_size`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = Dropout(config.dropout)
        self.lstm = Lstm(config.hidden_size, config.intermediate_size)
        self.projection = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, hidden_states: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden_states, state = self.lstm(self.dropout(hidden_states), state)
        return self.projection(hidden_states), state


class Elmo(Backbone):
    """Each of `blocks` holds a forward and a backward layer."""

    architecture = "Elmo"

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler)
        self.characters = CharacterCnn(config)
        self.blocks = nn.ModuleList(
            nn.ModuleList(ProjectedLstm(config) for _ in range(2)) for _ in range(config.num_layers)
        )

    def initialize_weights(self) -> None:
        nn.init.normal_(self.characters.byte_embedding.weight, std=0.5)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=module.in_features**-0.5)

    def run_direction(
        self, hidden_states: Tensor, is_backward: bool, state: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Return each layer's output for padded input in reading order, and the final [sequences, layers, state]."""
        outputs: list[Tensor] = []
        final_states = []
        for layer_index, directions in enumerate(self.blocks):
            layer = directions[is_backward]  # type: ignore[index]
            output, final_state = layer(hidden_states, None if state is None else state[:, layer_index])
            hidden_states = output + hidden_states if outputs else output
            outputs.append(hidden_states)
            final_states.append(final_state)
        return outputs, torch.stack(final_states, dim=1)

    @torch.no_grad()
    def compute_layer_outputs(self, sequences: PackedSequences) -> Tensor:
        """Return [layers + 1, tokens, 2 x hidden_size]. Both directions read a sequence's first token first."""
        self.to(sequences.input_ids.device)
        index = sequences.padding_index
        embeddings = self.characters(sequences.character_ids)
        orders = {
            False: torch.arange(len(embeddings), device=embeddings.device),
            True: build_reversal_index(sequences, fixed_count=1),
        }
        halves = []
        for is_backward, order in orders.items():
            outputs, _ = self.run_direction(pad_input(embeddings[order], index), is_backward)
            halves.append(torch.stack([embeddings, *(unpad_input(output, index)[order] for output in outputs)]))
        return torch.cat(halves, dim=2)

    def count_macs(self, sequences: PackedSequences) -> float:
        """Count one direction's layers. The character CNN is left out."""
        return len(sequences.input_ids) * count_macs_per_token(self.blocks) / 2


class SoftmaxLayer(nn.Linear):
    """A linear layer with its cross-entropy."""

    def forward(self, hidden_states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return compute_cross_entropy(hidden_states, self.weight, self.bias, labels)


class AdaptiveSoftmax(nn.Module):
    """Rarer words are in narrower clusters (Grave et al. 2017). It sums to 1, so the training loss is exact."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.cutoffs = [*(cutoff for cutoff in CLUSTER_CUTOFFS if cutoff < config.vocab_size), config.vocab_size]
        sizes = [max(8, config.hidden_size >> index) for index in range(1, len(self.cutoffs))]
        self.head = SoftmaxLayer(config.hidden_size, self.cutoffs[0] + len(sizes))
        self.tail_projections = nn.ModuleList(nn.Linear(config.hidden_size, size, bias=False) for size in sizes)
        self.tails = nn.ModuleList(
            SoftmaxLayer(size, self.cutoffs[index + 1] - self.cutoffs[index]) for index, size in enumerate(sizes)
        )

    def forward(self, hidden_states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed cross-entropy of `labels`, and each label's, which has no gradient."""
        clusters = torch.bucketize(labels, labels.new_tensor(self.cutoffs), right=True) - 1
        loss, token_losses = self.head(hidden_states, torch.where(clusters < 0, labels, self.cutoffs[0] + clusters))
        for cluster, (projection, tail) in enumerate(zip(self.tail_projections, self.tails, strict=True)):
            (indices,) = torch.nonzero(clusters == cluster, as_tuple=True)  # if empty, it still joins the backward pass
            tail_loss, tail_losses = tail(projection(hidden_states[indices]), labels[indices] - self.cutoffs[cluster])
            loss = loss + tail_loss
            token_losses = token_losses.index_add(0, indices, tail_losses)
        return loss, token_losses

    def init_biases(self, log_frequencies: Tensor) -> None:
        """Set the biases so that the initial distribution is the unigram model."""
        frequent, *clusters = log_frequencies.tensor_split(self.cutoffs[:-1])
        cluster_totals = [cluster.logsumexp(0, keepdim=True) for cluster in clusters]
        self.head.bias.copy_(torch.cat([frequent, *cluster_totals]) - frequent.max())
        for tail, cluster in zip(self.tails, clusters, strict=True):
            tail.get_parameter("bias").copy_(cluster - cluster.max())


class ElmoLanguageModel(LanguageModel):
    """A sequence passes through only its own direction's LSTMs. Both share the CNN and the softmax (section 3.1)."""

    backbone_class = Elmo
    head_name = "LMHeadModel"
    backbone: Elmo

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = Elmo(config, has_pooler=False)
        self.softmax = AdaptiveSoftmax(config)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, Tensor | None]:
        index = batch.sequences.padding_index
        hidden_states, memory = self.compute_hidden_states(batch, memory)
        loss, token_losses = self.softmax(hidden_states, batch.labels)
        is_backward = batch.extras["is_backward"][get_sequence_indices(index)]
        sums = {"loss": loss}
        for name, mask in (("forward_loss", ~is_backward), ("backward_loss", is_backward)):
            sums[name] = (token_losses * mask).sum()
            sums[f"{name}/count"] = mask.sum()
        if not self.backbone.config.memory_length:
            return sums, None
        return sums, reset_finished_states(memory.flatten(1), index, batch.extras["reuse_length"]).view_as(memory)

    def compute_hidden_states(self, batch: Batch, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the softmax's input, [tokens, hidden_size], and the final [sequences, layers, state]."""
        index = batch.sequences.padding_index
        embeddings = pad_input(self.backbone.characters(batch.sequences.character_ids), index)
        outputs = []
        final_states = []
        order = []
        for is_backward in (False, True):
            (indices,) = torch.nonzero(batch.extras["is_backward"] == is_backward, as_tuple=True)
            inputs = indices if len(indices) else indices.new_zeros(1)  # every parameter must join every backward pass
            state = None if memory is None else memory[inputs]
            layer_outputs, final_state = self.backbone.run_direction(embeddings[inputs], is_backward, state)
            outputs.append(layer_outputs[-1][: len(indices)])
            final_states.append(final_state[: len(indices)])
            order.append(indices)
        inverse_order = torch.cat(order).argsort()
        hidden_states = unpad_input(torch.cat(outputs)[inverse_order], index)
        hidden_states = functional.dropout(hidden_states, self.backbone.config.dropout, self.training)
        return hidden_states, torch.cat(final_states)[inverse_order]

    def count_macs(self, batch: Batch) -> float:
        """The softmax's tail clusters are left out."""
        return self.backbone.count_macs(batch.sequences) + len(batch.labels) * count_macs_per_token(self.softmax.head)

    @torch.no_grad()
    def init_from_corpus_statistics(self, log_frequencies: Tensor, token_ids: np.ndarray | None) -> None:
        self.softmax.init_biases(log_frequencies)
