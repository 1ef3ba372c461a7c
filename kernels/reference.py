"""The `torch` backend: each kernel in plain PyTorch, on any device.

Read this file to learn what a kernel computes. The other backends compute the same faster, and are tested against it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vsgl.kernels.batch import Indices
from vsgl.kernels.host_pool import HostPool
from vsgl.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, AttentionSpec, DeltaHeads, Heads
from vsgl.kernels.precision import Precision
from vsgl.kernels.quantized_weight import Weight, widen
from vsgl.kernels.reference_attention import TorchKVCache
from vsgl.kernels.reference_recurrence import TorchStatePool
from vsgl.kernels.routing import ExpertCounters, HostRoutes, Routing
from vsgl.protocol.messages import PAGE_SIZE


@dataclass(frozen=True)
class TorchMatrix:
    weight: Tensor  # [outputs, inputs]

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def rows(self, ids: Indices) -> Tensor:
        return self.weight[torch.from_numpy(ids)]


@dataclass(frozen=True)
class TorchMatrices:
    weights: Tensor  # [count, outputs, inputs]

    def __call__(self, x: Tensor, counts: Indices) -> Tensor:
        y = x.new_empty(len(x), self.weights.shape[1])
        ends = counts.cumsum()
        for expert in counts.nonzero()[0]:
            rows = slice(ends[expert] - counts[expert], ends[expert])
            y[rows] = functional.linear(x[rows], self.weights[expert])
        return y


@dataclass(frozen=True)
class TorchKernels:
    device: torch.device
    precision: Precision
    backend = "torch"

    @property
    def dtype(self) -> torch.dtype:
        """The type of weights and activations."""
        return self.precision.weights or torch.float32

    def run(self, function: Callable[..., Tensor], *arguments: object) -> Tensor:
        return function(*arguments)

    def release_scratch(self) -> None:
        """PyTorch's own allocator decides what to keep."""

    def native(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def matrix(self, weight: Weight, exact: bool = False, few_rows: bool = False) -> TorchMatrix:
        """This backend has no integer kernels, so it widens a quantised weight."""
        return TorchMatrix(widen(weight).to(self.device, self.dtype, copy=True))

    def matrices(self, weights: Iterable[Weight], shape: tuple[int, int, int]) -> TorchMatrices:
        stack = torch.empty(shape, dtype=self.dtype, device=self.device)
        for expert, weight in enumerate(weights):
            stack[expert] = widen(weight)
        return TorchMatrices(stack)

    def kv_cache(self, spec: AttentionSpec, pages: int) -> TorchKVCache:
        heads = spec.heads
        shape = (spec.layers, pages, PAGE_SIZE, 2, heads.kv, heads.dim)
        host = HostPool(shape, spec.kv_dtype) if self.device.type == "cpu" else None
        pool = host.tensor if host else torch.empty(shape, dtype=spec.kv_dtype, device=self.device)
        return TorchKVCache(pool.flatten(1, 2), heads, host, spec.window)

    def state_pool(self, layers: int, slots: int, heads: DeltaHeads) -> TorchStatePool:
        return TorchStatePool(layers, slots, heads, self.device)

    def expert_counters(self, experts: int) -> ExpertCounters:
        return ExpertCounters(experts)

    def route(self, logits: Tensor, routing: Routing) -> HostRoutes:
        return HostRoutes(logits, routing)

    def take_rows(self, x: Tensor, which: Tensor) -> Tensor:
        return x.index_select(0, which)

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        return (x + bias).to(x.dtype)

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        return (x * factors).to(x.dtype)

    def add_expert_biases(self, x: Tensor, counts: Indices | Tensor, biases: Tensor) -> Tensor:
        return (x + _for_each_row(biases, counts, len(x))).to(x.dtype)

    def scale_experts(self, x: Tensor, counts: Indices | Tensor, scales: Tensor) -> Tensor:
        return (x * _for_each_row(scales[:, None], counts, len(x))).to(x.dtype)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x.float() / cap).tanh() * cap + 0 * x  # An infinity must still show.

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    def norm_and_rope(self, qkv: Tensor, heads: Heads, rotation: Tensor, norms: Tensor | None, eps: float) -> Tensor:
        # Each is [tokens, its heads, dim].
        q, k, v = qkv.unflatten(1, (-1, heads.dim)).tensor_split([heads.query, heads.query + heads.kv], dim=1)
        if norms is not None:
            q = self.norm(q, norms[0], eps)
            k = self.norm(k, norms[1], eps)
            v = self.norm(v, norms[2], eps) if len(norms) > 2 else v
        cos, sin = rotation[:, None].chunk(2, dim=-1)  # Each is [tokens, 1, half].
        half = cos.shape[-1]
        # RoPE pairs element i with element i + half.
        low, high, rest = torch.cat([q, k], dim=1).tensor_split([half, 2 * half], dim=-1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
        return torch.cat([rotated.to(v.dtype), v], dim=1).flatten(1)

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.tensor_split(2, dim=-1)
        return functional.silu(gate) * up

    def geglu(self, x: Tensor) -> Tensor:
        gate, up = x.tensor_split(2, dim=-1)
        return self.gelu(gate, tanh=True) * up

    def clamped_swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.tensor_split(2, dim=-1)
        gate = gate.clamp(max=SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)

    def gelu(self, x: Tensor, tanh: bool) -> Tensor:
        return functional.gelu(x, approximate="tanh" if tanh else "none")

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed = self.norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1)
        return (normed * functional.silu(gate.float())).to(gate.dtype)


def _for_each_row(table: Tensor, counts: Indices | Tensor, rows: int) -> Tensor:
    """Each row's entry in a table of [experts, width]. The rows after the last expert's get zeros."""
    ends = torch.as_tensor(counts, device=table.device).cumsum(0)
    experts = torch.searchsorted(ends, torch.arange(rows, device=table.device), right=True)
    return functional.pad(table, (0, 0, 0, 1))[experts]
