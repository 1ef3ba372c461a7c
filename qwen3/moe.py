"""Qwen3-MoE's sparse layer: a router sends each token to a few experts, and their outputs are added up.

There is one layer, and it only calls `Routes`. The `Router` chooses what is behind them: the backend's own kernel,
which a step plan or a CUDA graph can hold, or routes on the host where the settings need those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from vsgl.kernels.interface import Kernels, Matrices, Routes, Values, through_torch
from vsgl.kernels.routing import ExpertCounters, HostRoutes, Routing
from vsgl.qwen3.expert_parallel import AllReduceRoutes, AllToAllRoutes
from vsgl.qwen3.model import Module
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.runtime.config import EngineConfig


@dataclass(frozen=True)
class Experts:
    """This rank's experts. Each is an MLP, and they run together as two grouped GEMMs."""

    gate_up_proj: Matrices
    activation: Module
    down_proj: Matrices

    def __call__(self, x: Values, counts: Values) -> Values:
        """The first counts[0] rows go through the first expert, the next counts[1] through the second, and so on."""
        return self.down_proj(self.activation(self.gate_up_proj(x, counts)), counts)


@dataclass(frozen=True)
class Adjusted:
    """A grouped GEMM, and then each expert's bias or factor."""

    matrices: Matrices
    adjust: Callable[[Values, Values, Values], Values]
    table: Values

    def __call__(self, x: Values, counts: Values) -> Values:
        return self.adjust(self.matrices(x, counts), counts, self.table)


@dataclass(frozen=True)
class SparseMoe:
    gate: Module
    route: Callable[[Values], Routes]
    experts: Experts
    norm: Module  # Gemma 4's experts have another norm than its router.

    def __call__(self, x: Values) -> Values:
        routes = self.route(self.gate(x))  # The gate gives [tokens, experts].
        outputs = self.experts(routes.dispatch(self.norm(x)), routes.counts)  # [routes, hidden]
        return routes.combine(outputs)


def needs_host_routes(config: EngineConfig) -> bool:
    """With all-to-all dispatch or a capacity factor, the routes decide the shapes, so Python must wait for them."""
    return config.ep_dispatch == "all-to-all" or bool(config.expert_capacity_factor)


class Router:
    """How this rank routes tokens. All of a model's sparse layers share one, and count their routes in it."""

    def __init__(self, kernels: Kernels, group: ProcessGroup, config: EngineConfig, experts: int) -> None:
        self.kernels = kernels
        self.group = group
        self.config = config
        self.on_host = needs_host_routes(config)
        self.counters = kernels.expert_counters(experts) if experts and not self.on_host else ExpertCounters(experts)
        self.ep_group_size = group.size // config.ep
        ep_group, self.rank_in_ep_group = divmod(group.rank, self.ep_group_size)
        self.held = range(ep_group, experts, config.ep)  # This rank has a shard of the width of each of these.

    def sparse_layer(
        self, gate: Module, experts: Experts, top_k: int, normalize: bool, norm: Module = lambda x: x
    ) -> Module:
        routing = Routing(top_k, normalize, self.held, self.counters)
        layer = SparseMoe(gate, partial(self._route, routing), experts, norm)
        return through_torch(layer) if self.on_host else layer

    def _route(self, routing: Routing, logits: Values) -> Routes:
        capacity_factor = self.config.expert_capacity_factor
        if self.config.ep_dispatch == "all-to-all":
            return AllToAllRoutes(logits, routing, capacity_factor, self.group)
        if capacity_factor:
            return AllReduceRoutes(HostRoutes(logits, routing, capacity_factor), self.group)
        return AllReduceRoutes(self.kernels.route(logits, routing), self.group)
