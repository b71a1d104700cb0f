"""The updates. Threads run them on the same tables without locks (Hogwild: Niu, Recht, Ré and Wright 2011).

They allocate nothing and call no NumPy function, which keeps compilation short.
"""

import numpy as np

from stages.vectors.simd import Table, inverse_root, kernel, load, prefetch, store, total, zeros

AHEAD = 2
"""How many words before their use rows are fetched."""
CELLS_AHEAD = 4
MOST_AT_ONCE, FAR = 10, 1009
"""A target that took the steps of a whole wide window at once would overshoot. So a window goes in groups, and
each after the first borrows the negatives of a word far away."""

REACH, STEPS = 8, 1024
_MARGINS = (np.arange(STEPS) + 0.5) * (2 * REACH / STEPS) - REACH
CURVES = np.stack([1 / (1 + np.exp(_MARGINS)), np.log1p(np.exp(-_MARGINS))], 1).astype(np.float32)
"""The logistic loss's slope and value, by margin from -REACH to REACH."""

_WEYL, _MIX, _HALF, _LOW = map(np.uint64, (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 32, 0xFFFFFFFF))


@kernel
def pick(seed: np.uint64, limits: np.ndarray, aliases: np.ndarray, picks: np.ndarray) -> None:
    """Fill `picks` from an alias table (Walker 1977): a random slot gives itself below its limit, else its alias."""
    for place in range(len(picks)):
        seed += _WEYL
        bits = (seed ^ seed >> _HALF) * _MIX
        bits = (bits ^ bits >> _HALF) * _MIX
        slot = (bits >> _HALF) * np.uint64(len(limits)) >> _HALF
        alias = np.uint64(aliases[slot])
        picks[place] = slot if (bits ^ bits >> _HALF) & _LOW < limits[slot] else alias


@kernel
def word2vec(
    ids: np.ndarray,
    end: int,
    reaches: np.ndarray,
    negatives: np.ndarray,
    bag_offsets: np.ndarray,
    bags: np.ndarray,
    inputs: Table,
    outputs: Table,
    held: Table,
    places: np.ndarray,
    gains: np.ndarray,
    window: int,
    cbow: bool,
    first_rate: float,
    last_rate: float,
) -> tuple[float, int]:
    """Skip-gram, CBOW and fastText over `ids`. Gives the summed loss, and the number of predictions.

    The words within `reaches[i]` of word i, short of an `end` token, predict it against `negatives[i]`. As they share
    those, the step is a product of [context, width] and [targets, width] (Ji, Satish, Li and Dubey 2016).

    A word's input is the mean of its own row and its bag's. That is worked out once, as the word enters the window,
    and trained in `held`; the change goes back to those rows as it leaves. `held` is three rings, each a power of two
    longer than the span of a window: the inputs, what they were on entry, and their latest errors.
    `ids` has `2 * window + AHEAD` end tokens on either side.
    """
    ring = len(held[0]) // 3
    wrap, entered, errors = ring - 1, ring, 2 * ring
    context, targets = places[0], places[1]
    loss, predictions = 0.0, 0
    for centre in range(window, len(ids) - window - AHEAD):
        coming = ids[centre + window + AHEAD]
        prefetch(inputs, coming)
        for at in range(bag_offsets[coming], bag_offsets[coming + 1]):
            prefetch(inputs, bags[at])
        prefetch(outputs, ids[centre + AHEAD])
        for at in range(negatives.shape[1]):
            prefetch(outputs, negatives[centre + AHEAD, at])

        word = ids[centre + window]
        row = load(inputs, word)
        for at in range(bag_offsets[word], bag_offsets[word + 1]):
            row = row + load(inputs, bags[at])
        row = 1 / (1 + bag_offsets[word + 1] - bag_offsets[word]) * row
        store(held, centre + window & wrap, row)
        store(held, entered + (centre + window & wrap), row)

        size = 0
        if ids[centre] != end:
            for side in range(-1, 2, 2):
                for distance in range(1, reaches[centre] + 1):
                    if ids[centre + side * distance] == end:
                        break
                    context[size] = centre + side * distance & wrap
                    size += 1
        if size:
            first, last = 0, size
            if cbow:  # the mean predicts in the context's stead, from the slot that the next word will take
                row = zeros(held)
                for at in range(size):
                    row = row + load(held, context[at])
                first, last, context[size] = size, size + 1, centre + window + 1 & wrap
                store(held, context[size], 1 / size * row)

            rate = np.float32(first_rate + (last_rate - first_rate) * centre / len(ids))
            predictions += last - first
            for start in range(first, last, MOST_AT_ONCE):
                group = range(start, min(start + MOST_AT_ONCE, last))
                drawn = centre if start == first else (centre + start * FAR) % len(ids)
                targets[0], count = ids[centre], 1
                for at in range(negatives.shape[1]):
                    targets[count] = negatives[drawn, at]
                    count += negatives[drawn, at] != ids[centre]
                for at in group:
                    row, error, sign, part = load(held, context[at]), zeros(held), np.float32(1), np.float32(0)
                    for target in range(count):
                        output = load(outputs, targets[target])
                        step = (sign * total(row * output) + np.float32(REACH)) * np.float32(STEPS / 2 / REACH)
                        step = step if step > np.float32(0) else np.float32(0)  # which also keeps NaN inside the table
                        index = np.uint32(step if step < np.float32(STEPS - 1) else np.float32(STEPS - 1))
                        gain = gains[at, target] = sign * rate * CURVES[index, 0]
                        part += CURVES[index, 1]
                        error, sign = error + gain * output, np.float32(-1)
                    store(held, errors + at, error)
                    loss += float(part)
                for target in range(count):
                    output = load(outputs, targets[target])
                    for at in group:
                        output = output + gains[at, target] * load(held, context[at])
                    store(outputs, targets[target], output)
            for at in range(size):
                store(held, context[at], load(held, context[at]) + load(held, errors + (size if cbow else at)))

        word, slot = ids[centre - window], centre - window & wrap
        if word != end:
            row = load(held, slot) - load(held, entered + slot)
            store(inputs, word, load(inputs, word) + row)
            for at in range(bag_offsets[word], bag_offsets[word + 1]):
                store(inputs, bags[at], load(inputs, bags[at]) + row)
    return loss, predictions


@kernel
def glove(
    pairs: np.ndarray, logs: np.ndarray, weights: np.ndarray, table: Table, free: Table, rate: float
) -> tuple[float, int]:
    """AdaGrad on both orders of each pair (Pennington, Socher and Manning 2014). Gives the summed loss and its terms.

    Word i has four rows from 4 * i: as a word and as a context, then the sums of their squared gradients. The biases
    are inside them, each facing a constant 1, where the mask `free` is zero.
    """
    loss, terms = 0.0, 0
    for cell in range(len(pairs)):
        if cell + CELLS_AHEAD < len(pairs):
            for at in range(8):
                prefetch(table, 4 * pairs[cell + CELLS_AHEAD, at >> 2] + (at & 3))
        for order in range(1 + (pairs[cell, 0] != pairs[cell, 1])):
            word, context = 4 * pairs[cell, order], 4 * pairs[cell, 1 - order] + 1
            word_row, context_row = load(table, word), load(table, context)
            miss = total(word_row * context_row) - logs[cell]
            gain = weights[cell] * miss
            loss, terms = loss + 0.5 * gain * miss, terms + 1

            slope = gain * load(free, 0) * context_row
            squares = load(table, word + 2) + slope * slope
            store(table, word, word_row - rate * slope * inverse_root(squares))
            store(table, word + 2, squares)
            slope = gain * load(free, 1) * word_row
            squares = load(table, context + 2) + slope * slope
            store(table, context, context_row - rate * slope * inverse_root(squares))
            store(table, context + 2, squares)
    return loss, terms
