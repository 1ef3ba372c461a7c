"""Choosing a token from one row of logits.

Each row is handled alone, and its random number comes from (seed, choice, position) with no generator
state. So the choice depends on nothing but the request.
"""

import hashlib
from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vsgl.protocol.messages import Score, Submit
from vsgl.worker_proc.constraint import Constraint

Floats = NDArray[np.float32]
GREEDY_BELOW = 1e-5  # A temperature this low could only overflow.
HUGE = 1e30  # Adjusted logits stay within this, so that their differences are finite.


class Sampler:
    """One request's sampling state, all of which follows from its `Submit`."""

    def __init__(self, submit: Submit, checkpoint: Path = Path()) -> None:
        self.sampling, self.checkpoint = submit.sampling, checkpoint
        self.output = list(submit.output)
        self.counts = Counter(submit.output)
        self.seen = {*submit.prompt, *submit.output} if self.sampling.repetition_penalty != 1 else set()

    @cached_property
    def constraint(self) -> Constraint | None:
        """Made when first needed, so only on the rank that samples."""
        return Constraint(self.checkpoint, self.sampling.grammar) if self.sampling.grammar else None

    def choose(self, logits: Floats) -> int:
        sampling = self.sampling
        logits = self._adjust(logits)[: sampling.vocab_size]
        if self.constraint:
            logits = np.where(self.constraint.allowed(self.output)[: len(logits)], logits, -np.inf)
        if sampling.temperature < GREEDY_BELOW:
            token = int(logits.argmax())
        else:
            ids, weights = candidates(logits, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
            totals = weights.cumsum(dtype=np.float64)
            point = uniform(sampling.seed, sampling.choice, len(self.output)) * totals[-1]
            token = int(ids[totals.searchsorted(point, side="right")])
        self.output.append(token)
        self.counts[token] += 1
        self.seen.add(token)
        return token

    def _adjust(self, logits: Floats) -> Floats:
        sampling, logits = self.sampling, logits.copy()
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if sampling.repetition_penalty != 1:
            ids, penalty = np.fromiter(self.seen, np.int64), np.clip(sampling.repetition_penalty, 1 / HUGE, HUGE)
            seen = logits[ids].astype(np.float64)
            logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-HUGE, HUGE)
        if sampling.frequency_penalty or sampling.presence_penalty:
            ids, counts = np.fromiter(self.counts, np.int64), np.fromiter(self.counts.values(), np.float32)
            logits[ids] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        if len(self.output) < sampling.min_tokens:
            logits[sampling.stop_ids] = -2 * HUGE
        return logits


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


def score(logits: Floats, token: int, top: int) -> Score:
    peak = logits.max()
    log_total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    best: list[int] = []
    if top:
        ids = best_ids(logits, min(top, len(logits)))
        best = ids[np.argsort(-logits[ids], kind="stable")[:top]].tolist()
    return Score(float(logits[token]) - log_total, [(other, float(logits[other]) - log_total) for other in best])
