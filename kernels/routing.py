"""Routing tokens to experts: its settings, its counters, and its plain form, which runs on the host.

A route is one token's choice of one expert. Each backend's `route` kernel gives a step's `Routes`, which carry the
tokens to their experts and back. `HostRoutes` is the `torch` backend's, and says what the others compute. It also
serves any backend when the routes must be known on the host.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.protocol.messages import ExpertCounts


class ExpertCounters:
    """Counts the tokens that each expert runs, over all layers of a step. It lies where the routes are made."""

    def __init__(self, experts: int, device: torch.device | str = "cpu") -> None:
        self.load = torch.zeros(experts, dtype=torch.int64, device=device)
        self.dropped = 0
        # A CUDA graph pads its step, so this many of the last tokens belong to no request and must not be counted.
        self.padding = torch.zeros((), dtype=torch.int64, device=device)

    def take(self) -> ExpertCounts:
        """Return the counts, and start again from zero."""
        counts = ExpertCounts(self.load.tolist(), self.dropped)
        if counts.load:  # A dense model has nothing to reset.
            self.load.zero_()
            self.dropped = 0
            self.padding.zero_()
        return counts


@dataclass(frozen=True)
class Routing:
    """How a sparse layer chooses each token's experts, and where it counts them."""

    top_k: int
    normalize: bool  # Whether a token's weights are scaled to add up to one.
    held: range  # The experts that this rank has.
    counters: ExpertCounters


@dataclass(frozen=True)
class Choices:
    """One entry for each route, in order of token."""

    tokens: Indices
    experts: Indices
    weights: NDArray[np.float32]

    def __getitem__(self, which: NDArray[np.bool_] | Indices) -> "Choices":
        return Choices(self.tokens[which], self.experts[which], self.weights[which])

    def weighted_sum(self, outputs: Tensor, token_count: int) -> Tensor:
        """For each token, the weighted sum of its routes' outputs, in their order."""
        weighted = outputs * torch.from_numpy(self.weights).to(outputs)[:, None]
        tokens = torch.from_numpy(self.tokens).to(outputs.device)
        sums = outputs.new_zeros(token_count, outputs.shape[1])
        if outputs.is_cuda:  # Only on a GPU, where `index_add_` adds in any order.
            return sums.index_put_((tokens,), weighted, accumulate=True)
        return sums.index_add_(0, tokens, weighted)


def choose_experts(router_logits: Tensor, routing: Routing, capacity_factor: float | None = None) -> Choices:
    """Take the top k of each token's softmax, and count them.

    With a capacity factor, an expert takes at most that many times its even share of the routes, and drops the last.
    """
    logits = router_logits.float().cpu().numpy()
    tokens, expert_count = logits.shape
    experts = np.argsort(-logits, axis=1, kind="stable")[:, : routing.top_k]
    scores = np.exp(logits - logits.max(axis=1, keepdims=True))
    chosen = np.take_along_axis(scores, experts, axis=1)
    # Unlike `sum`, `cumsum` adds in the same order for any shape of batch, which keeps this batch-invariant.
    totals = (chosen if routing.normalize else scores).cumsum(axis=1)[:, -1:]
    choices = Choices(np.arange(tokens).repeat(routing.top_k), experts.ravel(), (chosen / totals).ravel())
    if capacity_factor:
        capacity = math.ceil(capacity_factor * experts.size / expert_count)
        choices = choices[_earlier_equals(choices.experts) < capacity]
    load = routing.counters.load.numpy()
    load += np.bincount(choices.experts, minlength=expert_count)
    routing.counters.dropped += experts.size - len(choices.experts)
    return choices


def _earlier_equals(values: Indices) -> Indices:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts


class ExpertOrder:
    """The order that groups rows by expert, so that each expert's weights are read once."""

    def __init__(self, experts: Indices, held: range) -> None:
        """Row i is for experts[i], which is one of those held."""
        self.order = np.argsort(experts, kind="stable")
        self.counts = np.bincount(experts // held.step, minlength=len(held))

    def sort(self, x: Tensor) -> Tensor:
        return take_rows(x, self.order)

    def unsort(self, x: Tensor) -> Tensor:
        return take_rows(x, np.argsort(self.order))


class HostRoutes:
    def __init__(self, logits: Tensor, routing: Routing, capacity_factor: float | None = None) -> None:
        held = routing.held
        choices = choose_experts(logits, routing, capacity_factor)
        self.token_count = len(logits)
        self.own = choices[choices.experts % held.step == held.start]
        self.by_expert = ExpertOrder(self.own.experts, held)
        self.counts = self.by_expert.counts

    def dispatch(self, x: Tensor) -> Tensor:
        return take_rows(x, self.own.tokens[self.by_expert.order])

    def combine(self, outputs: Tensor) -> Tensor:
        return self.own.weighted_sum(self.by_expert.unsort(outputs), self.token_count)


def take_rows(x: Tensor, which: Indices) -> Tensor:
    return x.index_select(0, torch.from_numpy(which).to(x.device))
