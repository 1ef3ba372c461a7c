"""The passes over the vocabulary that drawing a token needs: softmax, top-p, and the draw itself.

The usual top-p sorts all 152,000 probabilities. Here a histogram finds the few near the cut-off, and the caller sorts
only those. A token's weight is its probability before dividing by the total, so the likeliest token's weight is 1.
Top-p and min-p both come down to a threshold, `least`, and the draw leaves out the weights below it.
"""

import numpy as np

from vsgl.kernels.cpu.jit import Array, inlined, kernel
from vsgl.kernels.cpu.vector.simd import LANES, Vector, if_greater, lane, load, reduce_sum, splat, store
from vsgl.kernels.cpu.vector.simd_math import exp

BLOCK_SIZE = 16 * LANES  # Weights are added up in blocks of this many, so that a draw has to search only one block.
# Positive floats sort as their bits do, so a weight's top bits can number its bucket in the histogram. This shift keeps
# the exponent and five bits of the mantissa. No weight is above 1, so none has more than 30 bits.
BUCKET_SHIFT = 18
BUCKETS = 1 << (30 - BUCKET_SHIFT)


@inlined
def _weight(logits: Vector, peak: float, scale: float) -> Vector:
    power = (logits - splat(peak)) * splat(scale)
    # `exp` clamps its argument at -80 and never returns zero, but a masked token must have no chance at all.
    return if_greater(power, splat(-80.0), exp(power), splat(0.0))


@kernel
def softmax_weights(logits: Array, peak: float, scale: float) -> Array:
    """exp((logit - peak) * scale) for each logit, followed by zeros up to the end of a block.

    `peak` is the largest logit, and `scale` is 1 / temperature.
    """
    blocks = -(-len(logits) // BLOCK_SIZE)  # This division rounds up.
    weights = np.empty(blocks * BLOCK_SIZE, np.float32)
    tail = len(logits) // LANES * LANES
    for i in range(0, tail, LANES):
        store(weights, i, _weight(load(logits, i), peak, scale))
    for i in range(tail, len(weights)):
        weights[i] = lane(_weight(splat(logits[i]), peak, scale), 0) if i < len(logits) else 0
    return weights


@kernel
def block_totals(weights: Array, least: float) -> Array:
    """The cumulative sum, at the end of each block, of the weights that are at least `least`."""
    totals = np.empty(len(weights) // BLOCK_SIZE)
    total = 0.0
    for block in range(len(totals)):
        zero = splat(0.0)
        sums = zero
        for i in range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE, LANES):
            weight = load(weights, i)
            sums = sums + if_greater(splat(least), weight, zero, weight)
        total += reduce_sum(sums)
        totals[block] = total
    return totals


@kernel
def top_p_boundary(weights: Array, share: float) -> tuple[Array, float]:
    """Find the bucket in which top-p's cut-off lies: where the largest weights add up to `share` of the total.

    Returns that bucket's weights, unsorted, and the mass that they must still supply after the buckets above them.
    """
    bits = weights.view(np.uint32)
    histogram = np.zeros(BUCKETS)
    for i in range(len(weights)):
        histogram[bits[i] >> np.uint32(BUCKET_SHIFT)] += weights[i]

    # Go down from the bucket of the largest weights, until one holds all the mass that is still needed.
    needed = share * histogram.sum()
    occupied = np.nonzero(histogram)[0]
    index = len(occupied) - 1
    while index and histogram[occupied[index]] < needed:
        needed -= histogram[occupied[index]]
        index -= 1

    boundary = np.empty_like(weights)
    count = 0
    bucket = np.uint32(occupied[index])
    for i in range(len(weights)):
        if bits[i] >> np.uint32(BUCKET_SHIFT) == bucket:
            boundary[count] = weights[i]
            count += 1
    return boundary[:count], needed


@kernel
def search(weights: Array, least: float, totals: Array, point: float) -> int:
    """Draw a token: find the index at which the cumulative sum passes `point`. `totals` is from `block_totals`.

    The sum within a block is rounded differently here than it was there, and may fall just short of `point`. The
    answer is then the block's last token that can be drawn, and never one that was left out.
    """
    block = 0
    while totals[block] <= point and totals[block] < totals[-1]:
        block += 1
    total = totals[block - 1] if block else 0.0
    found = 0
    for i in range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE):
        if weights[i] >= np.float32(least) and weights[i] > 0 and total <= point:
            found = i
            total += weights[i]
    return found
