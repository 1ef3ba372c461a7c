"""The sparse layer that the `cpu` and `triton` backends run by default, in which a kernel routes the tokens.

It computes the same as `AllReduceMoe` in `moe.py`, which routes them in Python. Here Python never waits for the routes
and no shape depends on them, so a step plan or a CUDA graph can hold the layer.
"""

from dataclasses import dataclass

import torch

from vsgl.kernels.interface import Routing, Values
from vsgl.protocol.messages import ExpertCounts
from vsgl.qwen3.moe import Experts, Router
from vsgl.qwen3.sharding import ProcessGroup


class DeviceExpertCounters:
    def __init__(self, experts: int, device: torch.device) -> None:
        self.load = torch.zeros(experts, dtype=torch.int64, device=device)
        # A graph pads its step, so this many of the last tokens belong to no request and must not be counted.
        self.padding = torch.zeros((), dtype=torch.int64, device=device)

    def take(self) -> ExpertCounts:
        counts = ExpertCounts(self.load.tolist())
        self.load.zero_()
        self.padding.zero_()
        return counts


@dataclass(frozen=True)
class DeviceMoe:
    router: Router
    experts: Experts
    group: ProcessGroup
    counters: DeviceExpertCounters

    def __call__(self, x: Values) -> Values:
        router = self.router
        route = self.experts.kernels.route
        assert route
        routing = Routing(router.top_k, router.normalize, self.experts.ids, self.counters.load, self.counters.padding)
        routes = route(router.gate(x), routing)
        outputs = self.experts.grouped(routes.dispatch(x), routes.counts)
        return self.group.all_reduce(routes.combine(outputs))
