"""The output layer and its cross-entropy, computed a chunk of targets at a time so that few logits exist at once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.attention import MASK_VALUE
from stages.models.config import ModelConfig
from stages.models.devices import disable_autocast, get_autocast_dtype
from stages.models.packing import IGNORE_INDEX

CPU_CHUNK_TARGETS = 512
GPU_CHUNK_LOGITS = 2**28
GPU_VOCAB_ALIGNMENT = 64
"""The fastest matrix products need a multiple of this."""


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits exist. The backward pass scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, needs_gradients: bool
    ) -> tuple[Tensor, Tensor]:
        vocab_size = len(weight)
        weight, bias = _cast_and_align(weight, bias, hidden_states.dtype)
        chunk_size = CPU_CHUNK_TARGETS if weight.is_cpu else GPU_CHUNK_LOGITS // len(weight)
        chunk_count = max(1, (len(labels) + chunk_size - 1) // chunk_size)
        losses = []
        grad_hidden_states = []
        grad_weight: Any = None
        grad_bias: Any = None
        for states, chunk_labels in zip(hidden_states.chunk(chunk_count), labels.chunk(chunk_count), strict=True):
            label_index = chunk_labels.clamp(min=0)[:, None]
            is_target = (chunk_labels != IGNORE_INDEX)[:, None]
            log_probabilities = _compute_log_probabilities(functional.linear(states, weight, bias))
            losses.append(-(log_probabilities.gather(1, label_index) * is_target).flatten())
            if not needs_gradients:
                continue
            grad_logits = _compute_grad_logits(log_probabilities, label_index).to(states.dtype)
            # The mask goes on the narrow operands, which saves a pass over the logits.
            grad_hidden_states.append((grad_logits @ weight) * is_target)
            grad_weight = _accumulate_product(grad_weight, grad_logits.T, states * is_target)
            if bias is not None:
                grad_bias = _accumulate_product(grad_bias, is_target.T.to(states.dtype), grad_logits)
        if needs_gradients:
            grad_bias = None if grad_bias is None else grad_bias[0, :vocab_size]
            ctx.save_for_backward(torch.cat(grad_hidden_states), grad_weight[:vocab_size], grad_bias)
        token_losses = torch.cat(losses)
        ctx.mark_non_differentiable(token_losses)
        return token_losses.sum(), token_losses

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden_states, grad_weight, grad_bias = ctx.saved_tensors
        grad_bias = grad_bias * grad_loss if ctx.needs_input_grad[2] else None
        return grad_hidden_states * grad_loss, grad_weight * grad_loss, grad_bias, None, None


def _cast_and_align(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if bias is None and dtype != weight.dtype:
        # GPT-2's logits all lie near -100, where bf16 has a resolution of 0.5. Softmax ignores a common offset.
        weight = weight - weight.mean(0)
    padding = 0 if weight.is_cpu else -len(weight) % GPU_VOCAB_ALIGNMENT
    if padding:
        bias = functional.pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, padding), value=MASK_VALUE)
        weight = functional.pad(weight, (0, 0, 0, padding))
    return weight.to(dtype), None if bias is None else bias.to(dtype)


def _compute_log_probabilities(logits: Tensor) -> Tensor:
    if logits.dtype == torch.float32 and not torch.compiler.is_compiling():
        return torch.log_softmax(logits, 1, out=logits)  # in place, while each row is in the cache
    return logits.log_softmax(1, torch.float32)


def _compute_grad_logits(log_probabilities: Tensor, label_index: Tensor) -> Tensor:
    """Return the probabilities minus the one-hot labels."""
    if torch.compiler.is_compiling():  # a comparison fuses with the softmax, and a scatter does not
        token_ids = torch.arange(log_probabilities.shape[1], device=label_index.device)
        return log_probabilities.exp() - (token_ids == label_index).float()
    return log_probabilities.exp_().scatter_add_(1, label_index, torch.full_like(label_index, -1, dtype=torch.float32))


def _accumulate_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


def compute_cross_entropy(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy of `labels` under a linear layer, and each label's, which has no gradient."""
    hidden_states = hidden_states.to(get_autocast_dtype(hidden_states))
    with disable_autocast(hidden_states):
        return _LinearCrossEntropy.apply(hidden_states, weight, bias, labels, torch.is_grad_enabled())


class OutputLayer(nn.Module):
    """The projection to the vocabulary. Its weight is tied to the token embedding, so the caller passes it."""

    def __init__(self, config: ModelConfig, bias: bool = True) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(config.vocab_size)) if bias else None

    def forward(self, hidden_states: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """Return the summed cross-entropy of `labels`."""
        return compute_cross_entropy(hidden_states, weight, self.bias, labels)[0]

    def compute_logits(self, hidden_states: Tensor, weight: Tensor) -> Tensor:
        """Return [outputs, vocab_size] in fp32, because bf16 would tie the most probable tokens."""
        with disable_autocast(hidden_states):
            return functional.linear(hidden_states.float(), weight, self.bias)
