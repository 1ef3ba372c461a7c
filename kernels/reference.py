"""The `torch` backend: each kernel in plain PyTorch, on any device.

Read this file to learn what a kernel computes. The other backends compute the same faster, and are tested against it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from vsgl.kernels.batch import Batch, Indices
from vsgl.kernels.host_pool import HostPool
from vsgl.kernels.interface import Attend, AttentionSpec, DeltaHeads, Heads
from vsgl.kernels.precision import Precision
from vsgl.kernels.quantized_weight import Weight, widen
from vsgl.kernels.reference_recurrence import TorchStatePool
from vsgl.kernels.routing import ExpertCounters, HostRoutes, Routing
from vsgl.protocol.messages import PAGE_SIZE

# Attention takes a long row in spans of at least this many tokens, since one call would need memory in proportion to
# the square of the row's length. From this size up, PyTorch's CPU kernel gives a token the same bits in any span.
SPAN_TOKENS = 768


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
class TorchKVCache:
    """Paged attention at its simplest: gather a row's K and V from their slots, then call PyTorch's attention."""

    pool: Tensor  # [layers, slots, K or V, kv heads, dim]
    heads: Heads
    host: HostPool | None  # The memory behind `pool`, on a CPU.

    def release(self, pages: Sequence[int]) -> None:
        if self.host:  # Unless on a GPU, whose pool keeps its memory.
            self.host.release(pages)

    def view(self, page: int) -> Tensor:
        return self.pool[:, page * PAGE_SIZE : (page + 1) * PAGE_SIZE]

    def plan(self, batch: Batch) -> Attend:
        heads = self.heads
        device = self.pool.device
        new_slots = torch.from_numpy(batch.slots).to(device)
        attend_all = self._plan_queries(batch)
        attend_outputs = attend_all if batch.outputs_all else self._plan_queries(batch.of_outputs())

        def attend(layer: int, qkv: Tensor, outputs: Tensor | None = None) -> Tensor:
            q, kv = qkv.unflatten(1, (-1, heads.dim)).split([heads.query, 2 * heads.kv], dim=1)
            kv = kv.unflatten(1, (2, heads.kv))  # [tokens, K or V, kv heads, dim]
            stored = kv.to(self.pool.dtype, copy=True)  # A value that is too large for the cache becomes infinite.
            # PyTorch's softmax may pass over a score that is not finite. Adding zero times K spoils V as well.
            stored[:, 1].add_(stored[:, 0], alpha=0)
            self.pool[layer, new_slots] = stored
            return attend_all(layer, q) if outputs is None else attend_outputs(layer, q[outputs])

        return attend

    def _plan_queries(self, batch: Batch) -> Callable[[int, Tensor], Tensor]:
        """The result takes a layer and the batch's queries, once their K and V are in the cache."""
        device = self.pool.device
        visible = torch.from_numpy(batch.visible).to(device)
        rows = []
        for row, (start, end) in enumerate(pairwise(batch.bounds.tolist())):
            block_table = torch.from_numpy(batch.pages[batch.page_bounds[row] : batch.page_bounds[row + 1]])
            slots = block_table[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)  # [pages, PAGE_SIZE]
            slots = slots.flatten()[: batch.visible[end - 1]]  # [positions]
            cuts = [start, *range(start + SPAN_TOKENS, end - SPAN_TOKENS + 1, SPAN_TOKENS), end]
            spans = [slice(first, last) for first, last in pairwise(cuts)]
            rows.append((slots.to(device), slice(start, end), spans))

        def attend(layer: int, q: Tensor) -> Tensor:
            # A query that is not finite must show too, so zero times this is added to each token's output.
            checks = q.sum((1, 2), dtype=torch.float32)
            outputs = []
            for slots, tokens, spans in rows:
                cached = self.pool[layer, slots].to(q.dtype)  # [positions, K or V, kv heads, dim]
                if (seen_by_all := batch.visible[tokens.start]) < len(slots):
                    checks[tokens].masked_fill_(_clear_spoilt(cached, seen_by_all, visible[tokens]), torch.nan)
                for span in spans:
                    sees_all = batch.visible[span.start] == len(slots)  # This is always so in decode.
                    mask = None if sees_all else torch.arange(len(slots), device=device) < visible[span, None]
                    outputs.append(_attention(q[span], cached, mask))
            return torch.cat(outputs).add_(checks[:, None], alpha=0)

        return attend


def _clear_spoilt(kv: Tensor, seen_by_all: int, visible: Tensor) -> Tensor:
    """Zero what is not finite in the positions that only some of a row's tokens see, and say which tokens saw any.

    PyTorch's attention would carry such a value through its mask, to the tokens before it.
    """
    late = kv[seen_by_all:]
    is_sound = late[:, 1].sum((1, 2), dtype=torch.float32).isfinite()  # A spoilt slot always shows in its V.
    late.nan_to_num_(0, 0, 0)
    return visible > seen_by_all + is_sound.cumprod(0).sum()


def _attention(q: Tensor, kv: Tensor, mask: Tensor | None) -> Tensor:
    """Grouped-query attention: [tokens, query heads, dim] -> [tokens, query heads * dim].

    `kv` is [positions, K or V, kv heads, dim], and `mask` is [tokens, positions].
    """
    if mask is not None:
        # Of CUDA's fused kernels, only cuDNN's takes both a mask and grouped heads. So give each query head a copy.
        kv = kv.repeat_interleave(q.shape[1] // kv.shape[2], dim=2)
    k, v = kv.permute(1, 2, 0, 3)[:, None]  # Each is [1, heads, positions, dim].
    queries = q[None].transpose(1, 2)  # [1, query heads, tokens, dim]
    output = functional.scaled_dot_product_attention(queries, k, v, mask, enable_gqa=mask is None)
    return output[0].transpose(0, 1).flatten(1)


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
        return TorchKVCache(pool.flatten(1, 2), heads, host)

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

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    def norm_and_rope(self, qkv: Tensor, heads: Heads, rotation: Tensor, norms: Tensor | None, eps: float) -> Tensor:
        # Each is [tokens, its heads, dim].
        q, k, v = qkv.unflatten(1, (-1, heads.dim)).split([heads.query, heads.kv, heads.kv], dim=1)
        if norms is not None:
            q = self.norm(q, norms[0], eps)
            k = self.norm(k, norms[1], eps)
        cos, sin = rotation[:, None].chunk(2, dim=-1)  # Each is [tokens, 1, half].
        half = cos.shape[-1]
        # RoPE pairs element i with element i + half.
        low, high, rest = torch.cat([q, k], dim=1).tensor_split([half, 2 * half], dim=-1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
        return torch.cat([rotated.to(v.dtype), v], dim=1).flatten(1)

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.tensor_split(2, dim=-1)
        return functional.silu(gate) * up

    def gelu(self, x: Tensor, tanh: bool) -> Tensor:
        return functional.gelu(x, approximate="tanh" if tanh else "none")

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed = self.norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1)
        return (normed * functional.silu(gate.float())).to(gate.dtype)
