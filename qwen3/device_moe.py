"""`AllReduceMoe` with its routes kept on the device. No shape depends on them, so a CUDA graph can hold it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vsgl.protocol.messages import ExpertUse
from vsgl.qwen3.moe import Experts, Router
from vsgl.qwen3.sharding import Group


class DeviceTally:
    def __init__(self, experts: int, device: torch.device) -> None:
        self.load = torch.zeros(experts, dtype=torch.int64, device=device)
        self.padding = torch.zeros((), dtype=torch.int64, device=device)  # How many last tokens belong to no request.

    def count(self, experts: Tensor) -> None:  # [tokens, top k]
        real = torch.arange(len(experts), device=experts.device) < len(experts) - self.padding
        self.load.index_add_(0, experts.flatten(), real[:, None].expand_as(experts).flatten().long())

    def take(self) -> ExpertUse:
        use = ExpertUse(self.load.tolist())
        self.load.zero_()
        self.padding.zero_()
        return use


@dataclass(frozen=True)
class DeviceMoe:
    router: Router
    experts: Experts
    group: Group
    tally: DeviceTally

    def __call__(self, x: Tensor) -> Tensor:
        router, ids, top_k = self.router, self.experts.ids, self.router.top_k
        weights, experts = router.gate(x).float().softmax(-1).topk(top_k)
        if router.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        self.tally.count(experts)
        # Routes to other ranks' experts are sorted to the end, where they give zeros.
        local = torch.where(self.experts.holds(experts), experts // self.experts.teams, len(ids)).flatten()
        order = local.argsort(stable=True)
        counts = local.new_zeros(len(ids) + 1).index_add_(0, local, torch.ones_like(local))[:-1]
        outputs = self.experts.grouped(x[order // top_k], counts)
        outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, (-1, top_k))
        combined: Tensor = (outputs * weights[:, :, None]).sum(1)
        return self.group.all_reduce(combined.to(x.dtype))
