"""Expert parallelism: the two ways in which tokens reach the experts of other ranks. Each is a kind of `Routes`.

Expert e lives on the ranks of EP group `e % ep`, each of which has a shard of its width. After attention every rank has
every token, so each runs the router and knows all the routes without being told.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vsgl.kernels.interface import Routes, Values
from vsgl.kernels.routing import ExpertOrder, Routing, choose_experts, take_rows
from vsgl.qwen3.sharding import ProcessGroup


@dataclass(frozen=True)
class AllReduceRoutes:
    """Each rank runs its own experts on the tokens that it already has, and one all-reduce adds up the results."""

    own: Routes
    group: ProcessGroup

    @property
    def counts(self) -> Values:
        return self.own.counts

    def dispatch(self, x: Values) -> Values:
        return self.own.dispatch(x)

    def combine(self, outputs: Values) -> Values:
        return self.group.all_reduce(self.own.combine(outputs))


class AllToAllRoutes:
    """Each rank sends its share of the tokens to their experts, combines what comes back, and all-gathers that."""

    def __init__(self, logits: Tensor, routing: Routing, capacity_factor: float | None, group: ProcessGroup) -> None:
        self.group = group
        self.owners = np.arange(len(logits)) * group.size // len(logits)  # The rank whose share each token is in.
        ep_size = routing.held.step
        ep_group_size = group.size // ep_size
        choices = choose_experts(logits, routing, capacity_factor)

        # Make a copy of each route for every rank of its expert's EP group. It travels from the rank that owns
        # its token to that rank.
        copies = np.arange(len(choices.tokens) * ep_group_size)
        choices = choices[copies // ep_group_size]
        sources = self.owners[choices.tokens]
        targets = choices.experts % ep_size * ep_group_size + copies % ep_group_size
        pairs = sources * group.size + targets
        self.traffic = np.bincount(pairs, minlength=group.size**2).reshape(group.size, group.size)  # [source, target]
        order = np.argsort(pairs, kind="stable")
        self.sent = choices[order[sources[order] == group.rank]]
        received = choices[order[targets[order] == group.rank]]
        self.by_expert = ExpertOrder(received.experts, routing.held)
        self.counts = self.by_expert.counts

    def dispatch(self, x: Tensor) -> Tensor:
        return self.by_expert.sort(self.group.all_to_all(take_rows(x, self.sent.tokens), self.traffic))

    def combine(self, outputs: Tensor) -> Tensor:
        returned = self.group.all_to_all(self.by_expert.unsort(outputs), self.traffic.T)
        return self._all_gather(self.sent.weighted_sum(returned, len(self.owners)))

    def _all_gather(self, x: Tensor) -> Tensor:
        """Each rank sends the tokens that it owns to every rank."""
        group = self.group
        owned = np.bincount(self.owners, minlength=group.size)
        mine = np.tile(np.flatnonzero(self.owners == group.rank), group.size)
        return group.all_to_all(take_rows(x, mine), owned[:, None].repeat(group.size, axis=1))
