"""Choosing a token from one position's logits, with temperature, top-k, top-p and min-p.

Each row is sampled alone, and its random number is a hash of (seed, choice, position), with no generator state. So a
token depends on nothing but its request, whatever else is in the batch and however often the request was resumed.

A draw has these steps. The weights are exp(logits / temperature). All but the `top_k` largest are dropped, then all but
the largest that add up to `top_p` of the total, then those under `min_p` of the best. The token is the one at which the
running total passes a random share of the whole. The CPU kernels do that without sorting the vocabulary.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from vsgl.kernels.cpu.ops.sampling import block_totals, search, softmax_weights, top_p_boundary
from vsgl.protocol.messages import Sampling, TokenLogprobs

Floats = NDArray[np.float32]
GREEDY_BELOW = 1e-5  # Dividing by a lower temperature could overflow, and would give the best token anyway.
HOTTEST = 1e20  # At a higher temperature the scale would be 0 in fp32, and a masked logit times that is NaN.
LOGIT_LIMIT = 1e30  # Adjusted logits stay within this, so that their differences are finite.
# This bias puts a logit below all others. Unlike -inf, it lets the token be chosen if a grammar allows no other.
SUPPRESSION_BIAS = -3 * LOGIT_LIMIT


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_BELOW


def logit_scale(temperature: float) -> float:
    return 1 / min(temperature, HOTTEST)


def sample_token(logits: Floats, sampling: Sampling, *draw: int) -> tuple[int, float]:
    """Return a token and its probability. `draw`, usually the output position, is hashed into the random number."""
    if is_greedy(sampling):
        return int(logits.argmax()), 1.0
    ids, weights, cutoff = candidates(logits, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    totals = block_totals(weights, cutoff)
    point = uniform(sampling.seed, sampling.choice, *draw) * totals[-1]
    index = search(weights, cutoff, totals, point)
    return int(ids[index]), float(weights[index] / totals[-1])


def candidates(
    logits: Floats, temperature: float, top_k: int, top_p: float, min_p: float
) -> tuple[range | NDArray[np.intp], Floats, float]:
    """The ids that top-k leaves, their weights, and the smallest weight that top-p and min-p leave.

    The best token has the weight 1.
    """
    ids = top_k_ids(logits, top_k) if 0 < top_k < len(logits) else range(len(logits))
    kept = logits if isinstance(ids, range) else logits[ids]
    weights = softmax_weights(kept, float(kept.max()), logit_scale(temperature))
    if top_p == 1:
        return ids, weights, float(min_p)
    # Only the few weights near the boundary of top-p have to be sorted.
    boundary, missing_mass = top_p_boundary(weights, float(top_p))
    boundary = np.sort(boundary)[::-1]
    last = int(boundary.cumsum(dtype=np.float64).searchsorted(missing_mass))
    return ids, weights, max(float(min_p), float(boundary[min(last, len(boundary) - 1)]))


def top_k_ids(logits: Floats, k: int) -> NDArray[np.intp]:
    """The ids of the k largest logits, in order of id. If several tie for the last place, all of them are kept."""
    # Cut the logits into k parts, and take the smallest of their maxima. At least k logits reach that floor,
    # and few others do, so only those have to be partitioned.
    floor = logits[: len(logits) // k * k].reshape(k, -1).max(axis=1).min()
    ids = np.flatnonzero(logits >= floor)
    kth_largest = np.partition(logits[ids], -k)[-k]
    return ids[np.flatnonzero(logits[ids] >= kth_largest)]


def uniform(*key: int) -> float:
    """A number in [0, 1) that looks random and depends only on the key."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def log_sum_exp(logits: Floats) -> float:
    """A logit minus this is its logprob."""
    peak = float(logits.max())
    weights = softmax_weights(logits, peak, 1.0)
    return peak + math.log(block_totals(weights, 0.0)[-1])


def token_logprobs(logits: Floats, token: int, top: int) -> TokenLogprobs:
    """The logprob of `token`, and those of the `top` likeliest tokens."""
    normalizer = log_sum_exp(logits)
    best: list[int] = []
    if top:
        ids = top_k_ids(logits, min(top, len(logits)))
        best = ids[np.argsort(-logits[ids], kind="stable")[:top]].tolist()
    alternatives = [(other, float(logits[other]) - normalizer) for other in best]
    return TokenLogprobs(float(logits[token]) - normalizer, alternatives)


def compile_sampler() -> None:
    sample_token(np.zeros(2, np.float32), Sampling(max_tokens=1, tokenizer_size=2, top_p=0.5))
