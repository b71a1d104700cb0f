"""An LSTM layer on PyTorch's fused kernel, and the sequence operations that the recurrent models share."""

import torch
from torch import Tensor, nn

from stages.models.attention import MASK_VALUE
from stages.models.devices import disable_autocast, to_autocast_dtype
from stages.models.dropout import Dropout
from stages.models.packing import PackedSequences, PaddingIndex
from stages.models.padding import get_sequence_indices


class Lstm(nn.Module):
    """An LSTM for right-padded input. Packed input or a recurrent projection would miss the CPU's fused kernel."""

    def __init__(self, input_size: int, hidden_size: int, weight_dropout: float = 0.0) -> None:
        super().__init__()
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.input_weight = nn.Parameter(torch.zeros(4 * hidden_size, input_size))
        self.state_weight = nn.Parameter(torch.zeros(4 * hidden_size, hidden_size))
        self.bias = nn.Parameter(torch.zeros(4 * hidden_size))
        self.weight_dropout = Dropout(weight_dropout)

    def forward(self, inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map [sequences, length, input_size] to the outputs and the final state, [sequences, 2 x hidden_size]."""
        inputs = to_autocast_dtype(inputs)
        state = inputs.new_zeros(len(inputs), 2 * self.hidden_size) if state is None else state.to(inputs.dtype)
        hidden_and_cell = [half[None].contiguous() for half in state.chunk(2, dim=1)]
        # One dropout mask serves every time step, so the fused kernel still applies (Merity et al. 2018, section 2).
        weights = [self.input_weight, self.weight_dropout(self.state_weight), self.bias, torch.zeros_like(self.bias)]
        weights = [to_autocast_dtype(weight) for weight in weights]
        with disable_autocast(inputs):  # autocast would run cuDNN's kernel in fp16, not bf16
            outputs, *final_state = torch.lstm(
                inputs,
                hidden_and_cell,
                weights,
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=torch.is_grad_enabled(),
                bidirectional=False,
                batch_first=True,
            )
        return outputs, torch.cat(final_state, dim=2)[0].detach().to(outputs.dtype)

    @torch.no_grad()
    def initialize_weights(self) -> None:
        for weight in (self.input_weight, self.state_weight):
            weight.normal_(std=weight.shape[1] ** -0.5 / 2)
        self.bias.zero_()
        self.bias[self.hidden_size : 2 * self.hidden_size] = 1  # the forget gate starts open


def count_macs_per_token(layers: nn.Module) -> int:
    """Count the multiply-accumulates of the LSTMs and the linear layers in `layers`."""
    lstms = [module for module in layers.modules() if isinstance(module, Lstm)]
    linears = [module for module in layers.modules() if isinstance(module, nn.Linear)]
    lstm_macs = sum(4 * lstm.hidden_size * (lstm.input_size + lstm.hidden_size) for lstm in lstms)
    return lstm_macs + sum(linear.in_features * linear.out_features for linear in linears)


def build_reversal_index(sequences: PackedSequences, fixed_count: int = 0) -> Tensor:
    """Build the index that reverses each sequence after its first `fixed_count` tokens. It is its own inverse."""
    index = sequences.padding_index
    lengths = index.valid_mask.sum(1)[get_sequence_indices(index)]
    shifts = (lengths + fixed_count - 1 - 2 * sequences.position_ids) * (sequences.position_ids >= fixed_count)
    return torch.arange(len(shifts), device=shifts.device) + shifts


def apply_max_pooling(padded_states: Tensor, index: PaddingIndex) -> Tensor:
    """Return the maximum over each sequence's tokens."""
    return torch.where(index.valid_mask[..., None], padded_states, MASK_VALUE).max(1).values


def reset_finished_states(states: Tensor, index: PaddingIndex, full_length: int) -> Tensor:
    """Zero the state of each short sequence: it ended a stretch of text, and its LSTM ran on through padding."""
    return states * (index.valid_mask.sum(1, keepdim=True) == full_length)
