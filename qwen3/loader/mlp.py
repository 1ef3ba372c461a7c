"""Loading one rank's part of an MLP, or of a mixture of experts."""

from collections.abc import Iterator
from functools import partial

from vsgl.checkpoint.spec import MlpSpec, MoeSpec
from vsgl.kernels.quantized_weight import Weight
from vsgl.qwen3.loader.shards import Shards
from vsgl.qwen3.model import MLP, Module, WithSharedExpert
from vsgl.qwen3.moe import Experts, Router
from vsgl.qwen3.sharding import partition
from vsgl.runtime.config import EngineConfig


def load_mlp(shards: Shards, spec: MlpSpec, name: str) -> MLP:
    shard = partition(spec.width, shards.group.rank, shards.group.size)
    gate_up_proj = shards.column_parallel(*((f"{name}.{part}_proj", spec.width, shard) for part in ("gate", "up")))
    return MLP(shards.kernels, gate_up_proj, shards.row_parallel(f"{name}.down_proj", spec.width, shard))


class MoeLoader:
    """It loads all of a model's sparse layers, since they share one router."""

    def __init__(self, shards: Shards, config: EngineConfig) -> None:
        self.shards = shards
        self.weights = shards.weights
        self.kernels = shards.kernels
        self.hidden = shards.spec.hidden_size
        self.router = Router(shards.kernels, shards.group, config, shards.spec.num_experts)

    def load(self, spec: MoeSpec, name: str) -> Module:
        if not spec.shared_expert:
            return self._routed(spec, name)
        gate = self.weights.read(f"{name}.shared_expert_gate.weight", [1, self.hidden])
        shared_expert = load_mlp(self.shards, spec.shared_expert, f"{name}.shared_expert")
        routed = self._routed(spec, name)
        gate_proj = self.shards.adapted(
            self.kernels.matrix(gate, exact=True), (f"{name}.shared_expert_gate", 1, range(1))
        )
        return WithSharedExpert(self.kernels, routed, shared_expert, gate_proj)

    def _routed(self, spec: MoeSpec, name: str) -> Module:
        experts = self._experts(spec, f"{name}.experts")
        gate = self.weights.read(f"{name}.gate.weight", [spec.experts, self.hidden])
        # The gate is never quantised. It is small, and an error in it would send a token to other experts.
        matrix = self.kernels.matrix(gate, exact=True)
        return self.router.sparse_layer(matrix, experts, spec.experts_per_token, spec.normalizes_weights)

    def _experts(self, spec: MoeSpec, name: str) -> Experts:
        """This rank's EP group has every `ep`-th expert, and this rank has a shard of each one's width."""
        ids = self.router.held
        shard = partition(spec.width, self.router.rank_in_ep_group, self.router.ep_group_size)
        if f"{name}.gate_up_proj" in self.weights:
            gate_ups, downs = self._fused_experts(spec, name, ids, shard)
        else:
            # Another EP group's experts are read, and accounted for, by that group's ranks.
            self.weights.skip(*(f"{name}.{expert}." for expert in range(spec.experts) if expert not in ids))
            gate_ups = (_gate_up(self.shards, f"{name}.{expert}", spec.width, shard) for expert in ids)
            downs = (self.shards.inputs(f"{name}.{expert}.down_proj", spec.width, shard) for expert in ids)
        gate_up_proj = self.kernels.matrices(gate_ups, (len(ids), 2 * len(shard), self.hidden))
        down_proj = self.kernels.matrices(downs, (len(ids), self.hidden, len(shard)))
        return Experts(self.kernels, gate_up_proj, down_proj)

    def _fused_experts(
        self, spec: MoeSpec, name: str, ids: range, shard: range
    ) -> tuple[Iterator[Weight], Iterator[Weight]]:
        """Read the layout in which two tensors hold all of a layer's experts."""
        hidden = self.hidden
        up_shard = range(spec.width + shard.start, spec.width + shard.stop)
        if not ids:  # There are more EP groups than experts. Other ranks read these tensors, and account for them.
            self.weights.skip(f"{name}.gate_up_proj", f"{name}.down_proj")

        def gate_up(expert: int) -> Weight:
            read = partial(self.weights.matrix, f"{name}.gate_up_proj", [spec.experts, 2 * spec.width, hidden], expert)
            return read(shard, range(hidden)), read(up_shard, range(hidden))

        def down(expert: int) -> Weight:
            shape = [spec.experts, hidden, spec.width]
            return self.weights.matrix(f"{name}.down_proj", shape, expert, range(hidden), shard)

        return map(gate_up, ids), map(down, ids)


def _gate_up(shards: Shards, name: str, width: int, shard: range) -> Weight:
    gate = shards.outputs(f"{name}.gate_proj", width, shard)
    up = shards.outputs(f"{name}.up_proj", width, shard)
    return gate, up
