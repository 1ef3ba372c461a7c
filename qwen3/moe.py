"""Qwen3-MoE's sparse layer: a router sends each token to a few experts, and their outputs are added up.

With expert parallelism, expert e lives on the ranks of EP group `e % ep`, each of which has a shard of its width.
After attention every rank has every token, so each runs the router and knows all the routes without being told.

The layers here route on the host, as the `torch` backend, all-to-all dispatch and a capacity factor need. Otherwise
the layer is that of `device_moe.py`.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.kernels.interface import Kernels, Matrices, Matrix, Values
from vsgl.protocol.messages import ExpertCounts
from vsgl.qwen3.sharding import ProcessGroup


@dataclass(frozen=True)
class Routes:
    """One entry for each token and each expert that it goes to."""

    tokens: Indices
    experts: Indices
    weights: NDArray[np.float32]

    def __getitem__(self, which: NDArray[np.bool_] | Indices) -> "Routes":
        return Routes(self.tokens[which], self.experts[which], self.weights[which])


class ExpertCounters:
    """Counts the tokens that each expert runs, over all layers of a step."""

    def __init__(self, experts: int) -> None:
        self.load = np.zeros(experts, np.int64)
        self.dropped = 0

    def take(self) -> ExpertCounts:
        """Return the counts, and start again from zero."""
        counts = ExpertCounts(self.load.tolist(), self.dropped)
        self.load[:] = 0
        self.dropped = 0
        return counts


@dataclass(frozen=True)
class Router:
    gate: Matrix
    top_k: int
    normalize: bool
    capacity_factor: float | None

    def __call__(self, x: Tensor, counters: ExpertCounters) -> Routes:
        logits = self.gate(x).float().cpu().numpy()  # [tokens, experts]
        experts = np.argsort(-logits, axis=1, kind="stable")[:, : self.top_k]
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        chosen = np.take_along_axis(scores, experts, axis=1)
        # Unlike `sum`, `cumsum` adds in the same order for any shape of batch, which keeps this batch-invariant.
        totals = (chosen if self.normalize else scores).cumsum(axis=1)[:, -1:]
        routes = Routes(np.arange(len(x)).repeat(self.top_k), experts.ravel(), (chosen / totals).ravel())
        if self.capacity_factor:
            capacity = math.ceil(self.capacity_factor * experts.size / logits.shape[1])
            routes = routes[_earlier_equals(routes.experts) < capacity]
        counters.load += np.bincount(routes.experts, minlength=logits.shape[1])
        counters.dropped += experts.size - len(routes.experts)
        return routes


def _earlier_equals(values: Indices) -> Indices:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts


@dataclass(frozen=True)
class Experts:
    """This rank's experts. Tokens are grouped by expert, so that each expert's weights are read once."""

    kernels: Kernels
    ids: range
    gate_up_proj: Matrices
    down_proj: Matrices

    @property
    def ep_size(self) -> int:
        return self.ids.step

    def holds(self, experts: Indices) -> NDArray[np.bool_]:
        return np.equal(experts % self.ep_size, self.ids.start)

    def __call__(self, x: Tensor, experts: Indices) -> Tensor:
        """Run row i of x through the expert experts[i]."""
        order = np.argsort(experts, kind="stable")
        counts = np.bincount(experts // self.ep_size, minlength=len(self.ids))
        outputs = self.grouped(_rows(x, order), counts)
        return _rows(outputs, np.argsort(order))

    def grouped(self, x: Values, counts: Values) -> Values:
        """The first counts[0] rows go through this rank's first expert, the next counts[1] through its second, etc."""
        return self.down_proj(self.kernels.swiglu(self.gate_up_proj(x, counts)), counts)


@dataclass(frozen=True)
class AllReduceMoe:
    """Each rank runs its own experts on the tokens that it already has, and one all-reduce adds up the results."""

    router: Router
    experts: Experts
    group: ProcessGroup
    counters: ExpertCounters

    def __call__(self, x: Tensor) -> Tensor:
        routes = self.router(x, self.counters)
        mine = routes[self.experts.holds(routes.experts)]
        outputs = self.experts(_rows(x, mine.tokens), mine.experts)
        return self.group.all_reduce(_combine(x, mine, outputs))


@dataclass(frozen=True)
class AllToAllMoe:
    """Each rank sends its share of the tokens to their experts, combines what comes back, and all-gathers that."""

    router: Router
    experts: Experts
    group: ProcessGroup
    counters: ExpertCounters

    def __call__(self, x: Tensor) -> Tensor:
        group = self.group
        ep_size = self.experts.ep_size
        ep_group_size = group.size // ep_size
        routes = self.router(x, self.counters)

        # Make a copy of each route for every rank of its expert's EP group. It travels from the rank that owns
        # its token to that rank.
        copies = np.arange(len(routes.tokens) * ep_group_size)
        routes = routes[copies // ep_group_size]
        owners = np.arange(len(x)) * group.size // len(x)
        sources = owners[routes.tokens]
        targets = routes.experts % ep_size * ep_group_size + copies % ep_group_size
        pairs = sources * group.size + targets
        counts = np.bincount(pairs, minlength=group.size**2).reshape(group.size, group.size)
        order = np.argsort(pairs, kind="stable")
        sent = routes[order[sources[order] == group.rank]]
        received = routes[order[targets[order] == group.rank]]

        # Dispatch the tokens, run the experts, and combine their outputs on the ranks that own the tokens.
        inputs = group.all_to_all(_rows(x, sent.tokens), counts)
        outputs = self.experts(inputs, received.experts)
        combined = _combine(x, sent, group.all_to_all(outputs, counts.T))

        # Gather: each rank sends the tokens that it owns to every rank.
        owned = np.bincount(owners, minlength=group.size)
        mine = np.tile(np.flatnonzero(owners == group.rank), group.size)
        return group.all_to_all(_rows(combined, mine), owned[:, None].repeat(group.size, axis=1))


DISPATCHES: dict[str, type[AllReduceMoe | AllToAllMoe]] = {"all-reduce": AllReduceMoe, "all-to-all": AllToAllMoe}


def _rows(x: Tensor, which: Indices) -> Tensor:
    return x.index_select(0, torch.from_numpy(which).to(x.device))


def _combine(like: Tensor, routes: Routes, outputs: Tensor) -> Tensor:
    """For each token, the weighted sum of its routes' outputs, in their order."""
    weights = torch.from_numpy(routes.weights).to(outputs)
    tokens = torch.from_numpy(routes.tokens).to(like.device)
    if like.is_cuda:  # Only on a GPU, where `index_add_` adds in any order.
        return torch.zeros_like(like).index_put_((tokens,), outputs * weights[:, None], accumulate=True)
    return torch.zeros_like(like).index_add_(0, tokens, outputs * weights[:, None])
