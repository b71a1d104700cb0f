"""Beam search over a batch of sentences, from a cache of keys and values."""

import torch
from torch import Tensor

from stages.models.packing import PackedSequences
from stages.models.transformer import TranslationModel
from stages.tasks.translation import compute_output_limit

TOP_K_GROUP_COUNT = 128


def select_top_k(logits: Tensor, count: int, banned_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log probabilities and ids of each row's best `count` tokens that are not banned."""
    log_probabilities = logits.log_softmax(1, torch.float32).index_fill_(1, banned_ids, -torch.inf)
    vocab_size = logits.shape[1]
    grouped_size = vocab_size // TOP_K_GROUP_COUNT * TOP_K_GROUP_COUNT
    token_ids = torch.arange(vocab_size, device=logits.device).expand_as(logits)
    if grouped_size and count < TOP_K_GROUP_COUNT:
        # `amax` is much faster than `topk`. The best ids are in the groups, by remainder, with the best maxima.
        groups = log_probabilities[:, :grouped_size].unflatten(1, (-1, TOP_K_GROUP_COUNT)).amax(1).topk(count).indices
        candidates = groups[..., None] + token_ids[0, :grouped_size:TOP_K_GROUP_COUNT]
        token_ids = torch.cat([candidates.flatten(1), token_ids[:, grouped_size:]], dim=1)
    best, indices = log_probabilities.gather(1, token_ids).topk(count)
    return best, token_ids.gather(1, indices)


@torch.no_grad()
def search(
    network: TranslationModel, source: PackedSequences, beam: int, length_penalty: float, end: int, banned: Tensor
) -> list[Tensor]:
    """Each sentence's best translation, without its `end`. A sentence is done once `beam` hypotheses have ended.

    A translation with as many tokens as `compute_output_limit` allows is incomplete.
    A score is the log probability over ((5 + length) / 6) ** `length_penalty` (Wu et al. 2016, section 7).
    """
    decoding = network.start_decoding(source, beam)
    limits = compute_output_limit(source.padding_index.valid_mask.sum(1))
    count, device = len(limits), limits.device
    alive, ended = torch.arange(count, device=device), torch.zeros_like(limits)
    tokens = torch.full((count, beam, 1), end, device=device)
    scores = torch.full((count, beam), -torch.inf, device=device).index_fill_(1, alive[:1], 0)
    best_scores = torch.full((count,), -torch.inf, device=device)
    best = torch.full((count, int(limits.max())), end, device=device)

    def divisor(length: Tensor | int) -> Tensor | float:
        return ((5 + length) / 6) ** length_penalty

    while len(alive):
        length, rows = tokens.shape[2], torch.arange(len(alive), device=device)
        logits = network.decode(tokens[:, :, -1], decoding).flatten(0, 1)
        # Only a hypothesis's best few can make the beam, even if one of them ends it.
        gains, choices = (each.unflatten(0, (-1, beam)) for each in select_top_k(logits, beam + 1, banned))
        totals, places = (scores[..., None] + gains).flatten(1).topk(2 * beam)
        parents, choices = places // (beam + 1), choices.flatten(1).gather(1, places)

        is_end, is_last = choices == end, length >= limits[alive]
        ends = (is_end | is_last[:, None])[:, :beam]
        top, place = torch.where(ends, totals[:, :beam] / divisor(length), -torch.inf).max(1)
        better = top > best_scores[alive]
        whole = torch.cat([tokens[rows, parents[rows, place], 1:], choices[rows, place, None]], dim=1)
        best_scores[alive[better]], best[alive[better], :length] = top[better], whole[better]
        ended[alive] += ends.sum(1)

        scores, place = totals.masked_fill(is_end, -torch.inf).topk(beam)
        parents, choices = parents.gather(1, place), choices.gather(1, place)
        can_win = scores[:, 0] / divisor(limits[alive]) > best_scores[alive]
        going = rows[can_win & (ended[alive] < beam) & ~is_last]
        tokens = torch.cat([tokens[rows[:, None], parents], choices[..., None]], dim=2)[going]
        decoding.select((rows[:, None] * beam + parents)[going].flatten(), going if len(going) < len(alive) else None)
        alive, scores = alive[going], scores[going]
    return [row[row != end] for row in best.cpu()]
