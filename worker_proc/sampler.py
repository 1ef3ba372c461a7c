"""Choosing a token from one row of logits.

Each row is handled alone, and its random number comes from (seed, choice, position, pass) with no generator
state. So the choice depends on nothing but the request.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from vsgl.protocol.messages import Sampling, Score

Floats = NDArray[np.float32]
GREEDY_BELOW = 1e-5  # A temperature this low could only overflow.
HUGE = 1e30  # Adjusted logits stay within this, so that their differences are finite.


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_BELOW


def draw(logits: Floats, sampling: Sampling, *place: int) -> tuple[int, float]:
    """A token, and the chance that it had. `place` tells this draw from the choice's others."""
    if is_greedy(sampling):
        return int(logits.argmax()), 1.0
    ids, weights = candidates(logits, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    totals = weights.cumsum(dtype=np.float64)
    index = totals.searchsorted(uniform(sampling.seed, sampling.choice, *place) * totals[-1], side="right")
    return int(ids[index]), float(weights[index] / totals[-1])


def candidates(
    logits: Floats, temperature: float, top_k: int, top_p: float, min_p: float
) -> tuple[NDArray[np.intp], Floats]:
    """The ids that top-k, top-p and min-p leave, in that order, with weights in proportion to their chances."""
    ids = best_ids(logits, top_k) if 0 < top_k < len(logits) else np.arange(len(logits))
    kept = logits[ids] if len(ids) < len(logits) else logits
    weights: Floats = np.exp((kept - kept.max()) * np.float32(1 / min(temperature, 1e20)))  # The best weighs 1.
    least = min_p
    if top_p < 1:
        total = float(weights.sum(dtype=np.float64))
        # Weights below half the mean of what is cut cannot add up to it, so only the others need sorting.
        heavy = np.sort(weights[weights >= (1 - top_p) * total / len(weights) / 2])[::-1]
        last = int(heavy.cumsum(dtype=np.float64).searchsorted(top_p * total))
        least = max(least, float(heavy[min(last, len(heavy) - 1)]))
    if least:
        keep = np.flatnonzero(weights >= least)
        return ids[keep], weights[keep]
    return ids, weights


def best_ids(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the largest logits, in order of id. A tie for the last place keeps all who share it."""
    return np.flatnonzero(logits >= np.partition(logits, -count)[-count])


def uniform(*key: int) -> float:
    """A number in [0, 1) that looks random and depends only on the key."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def log_total(logits: Floats) -> float:
    """What turns a logit into a logprob."""
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))


def score(logits: Floats, token: int, top: int) -> Score:
    total = log_total(logits)
    best: list[int] = []
    if top:
        ids = best_ids(logits, min(top, len(logits)))
        best = ids[np.argsort(-logits[ids], kind="stable")[:top]].tolist()
    return Score(float(logits[token]) - total, [(other, float(logits[other]) - total) for other in best])
