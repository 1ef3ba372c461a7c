"""Loading one rank's part of an MLP, or of a mixture of experts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vsgl.checkpoint.spec import Activation, MlpSpec, MoeSpec
from vsgl.kernels.interface import Kernels
from vsgl.kernels.quantized_weight import Weight
from vsgl.qwen3.loader.shards import Shards
from vsgl.qwen3.model import MLP, Module, RMSNorm, Sequential, WithSharedExpert
from vsgl.qwen3.moe import Adjusted, Experts, Router
from vsgl.qwen3.sharding import partition
from vsgl.runtime.config import EngineConfig


def load_mlp(shards: Shards, spec: MlpSpec, name: str) -> MLP:
    shard = partition(spec.width, shards.group.rank, shards.group.size)
    gate_up_proj = shards.column_parallel(*((f"{name}.{part}_proj", spec.width, shard) for part in ("gate", "up")))
    down_proj = shards.row_parallel(f"{name}.down_proj", spec.width, shard)
    return MLP(gate_up_proj, _activation(shards.kernels, spec.activation), down_proj)


def _activation(kernels: Kernels, name: Activation) -> Module:
    return {"swiglu": kernels.swiglu, "geglu": kernels.geglu, "clamped_swiglu": kernels.clamped_swiglu}[name]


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

    def load_with_norms(self, spec: MoeSpec, layer: str) -> Module:
        """Gemma 4's layer, whose input is the residual stream itself."""
        assert spec.shared_expert
        shards = self.shards
        kernels = self.kernels
        name = f"{layer}.mlp"
        before, after = (f"{layer}.{side}_feedforward_layernorm" for side in ("pre", "post"))
        shared = Sequential(
            (shards.norm(before), load_mlp(shards, spec.shared_expert, name), shards.norm(f"{after}_1"))
        )
        weight = self.weights.read(f"{name}.gate.scale", [self.hidden]).float() / math.sqrt(self.hidden)
        gate = Sequential((RMSNorm(kernels, kernels.native(weight), shards.spec.rms_norm_eps), self._gate(spec, name)))
        experts = self._experts(spec, f"{name}.experts")
        scales = kernels.native(self._of_held(f"{name}.experts.scale", [spec.experts]))
        experts = replace(experts, down_proj=Adjusted(experts.down_proj, kernels.scale_experts, scales))
        norm = shards.norm(f"{before}_2")
        routed = self.router.sparse_layer(gate, experts, spec.experts_per_token, spec.normalizes_weights, norm)
        return WithSharedExpert(kernels, Sequential((routed, shards.norm(f"{after}_2"))), shared, gate=None)

    def _routed(self, spec: MoeSpec, name: str) -> Module:
        experts = self._experts(spec, f"{name}.experts")
        return self.router.sparse_layer(
            self._gate(spec, name), experts, spec.experts_per_token, spec.normalizes_weights
        )

    def _gate(self, spec: MoeSpec, name: str) -> Module:
        """The gate is never quantised. It is small, and an error in it would send a token to other experts."""
        matrix = self.kernels.matrix(self.weights.read(f"{name}.gate.weight", [spec.experts, self.hidden]), exact=True)
        return self.shards.with_bias(matrix, f"{name}.gate", spec.experts) if spec.has_biases else matrix

    def _of_held(self, name: str, shape: list[int]) -> Tensor:
        """This rank's experts' part of a tensor that has a small entry for each expert."""
        return self.weights.read(name, shape)[list(self.router.held)].float()

    def _with_biases(self, experts: Experts, spec: MoeSpec, name: str, shard: range) -> Experts:
        """The ranks that share an expert add up their outputs, so only the first adds the bias of those."""
        halves = [self._of_held(f"{name}.{part}_proj.bias", [spec.experts, spec.width]) for part in ("gate", "up")]
        gate_up = torch.cat([half[:, shard.start : shard.stop] for half in halves], dim=1)
        down = self._of_held(f"{name}.down_proj.bias", [spec.experts, self.hidden]) * (not self.router.rank_in_ep_group)
        add = self.kernels.add_expert_biases
        return replace(
            experts,
            gate_up_proj=Adjusted(experts.gate_up_proj, add, self.kernels.native(gate_up)),
            down_proj=Adjusted(experts.down_proj, add, self.kernels.native(down)),
        )

    def _experts(self, spec: MoeSpec, name: str) -> Experts:
        """This rank's EP group has every `ep`-th expert, and this rank has a shard of each one's width."""
        ids = self.router.held
        shard = partition(spec.width, self.router.rank_in_ep_group, self.router.ep_group_size)
        if not ids:  # There are more EP groups than experts. Other ranks read the tensors, and account for them.
            self.weights.skip(f"{name}.")
        if f"{name}.gate_up_proj" in self.weights and not spec.has_biases:  # gpt-oss has another layout by this name.
            gate_ups, downs = self._fused_experts(spec, name, ids, shard)
        else:
            # Another EP group's experts are read, and accounted for, by that group's ranks.
            self.weights.skip(*(f"{name}.{expert}." for expert in range(spec.experts) if expert not in ids))
            gate_ups = (_gate_up(self.shards, f"{name}.{expert}", spec.width, shard) for expert in ids)
            downs = (self.shards.inputs(f"{name}.{expert}.down_proj", spec.width, shard) for expert in ids)
        gate_up_proj = self.kernels.matrices(gate_ups, (len(ids), 2 * len(shard), self.hidden))
        down_proj = self.kernels.matrices(downs, (len(ids), self.hidden, len(shard)))
        experts = Experts(gate_up_proj, _activation(self.kernels, spec.activation), down_proj)
        return self._with_biases(experts, spec, name, shard) if spec.has_biases else experts

    def _fused_experts(
        self, spec: MoeSpec, name: str, ids: range, shard: range
    ) -> tuple[Iterator[Weight], Iterator[Weight]]:
        """Read the layout in which two tensors hold all of a layer's experts."""
        hidden = self.hidden
        up_shard = range(spec.width + shard.start, spec.width + shard.stop)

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
