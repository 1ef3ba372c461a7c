"""The kernel interface: the few operations that the model is made of.

The model calls `Kernels` and knows no backend. There are three: `reference.py` is plain PyTorch, `cpu/` is numba, and
`triton/` is for CUDA. A backend stores weights and the KV cache in whatever layout suits its kernels, so the model
holds them only as the opaque `Matrix`, `Matrices`, `KVCache` and `StatePool`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from vsgl.kernels.batch import Batch, Indices
from vsgl.kernels.precision import Precision
from vsgl.kernels.quantized_weight import Weight
from vsgl.kernels.routing import ExpertCounters, Routing

# Activations: a tensor, or inside `Kernels.run` whatever the backend puts in its place. The model may only hand these
# to kernels, add them, and ask for their length. A kernel returns the kind that it was given.
Values = Any

CONV_HISTORY = 3  # Gated DeltaNet's convolution reads a token and this many before it.
L2_EPS = 1e-6  # Gated DeltaNet adds this to the squared length of a query or a key, before it divides by the length.
# gpt-oss's SwiGLU clamps its inputs to this limit, and has a sigmoid that is this much steeper than SiLU's.
SWIGLU_LIMIT = 7.0
SWIGLU_ALPHA = 1.702
# An error about a result that is not finite ends with this.
OVERFLOW_ADVICE = "if K, V or an activation has passed float16's largest value, 65,504, serve with --dtype float32"


def through_torch(function: Callable[[Tensor], Tensor]) -> Callable[[Values], Values]:
    """Wrap a function of tensors so that, like a kernel, it takes any values. It must keep their shape."""
    return lambda x: function(x) if isinstance(x, Tensor) else x.on_host(function)


class Heads(NamedTuple):
    """The numbers of attention heads, and their width.

    A token's fused QKV holds `query` query heads, then `kv` key heads, then `kv` value heads, of `dim` values each.
    In a layer that reads the K and V of an earlier one, it holds only the queries.
    """

    query: int
    kv: int
    dim: int

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.query // self.kv

    @property
    def query_width(self) -> int:
        return self.query * self.dim

    @property
    def qkv_width(self) -> int:
        return (self.query + 2 * self.kv) * self.dim


@dataclass(frozen=True)
class AttentionSpec:
    """The attention of the layers that share a KV cache. A backend picks its layout and kernels by this."""

    layers: int
    heads: Heads
    kv_dtype: torch.dtype
    window: int | None = None  # A token sees only this many positions, its own included.
    is_plain: bool = True  # Whether it has no window and no sinks, and every layer has its own K and V.

    @property
    def unit_bytes(self) -> int:
        """In a cache of integers, each head of a token's K or V also has an fp32 that says what a unit is worth."""
        return 0 if self.kv_dtype.is_floating_point else torch.float32.itemsize

    @property
    def head_bytes(self) -> int:
        """The memory that one token's K and V take, for one KV head in all the layers."""
        return self.layers * 2 * (self.heads.dim * self.kv_dtype.itemsize + self.unit_bytes)


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a Gated DeltaNet layer.

    A token's fused QKV holds `key` query heads, then `key` key heads, then `value` value heads. Those are its channels.
    """

    key_of: tuple[int, ...]  # For each value head, the query and key head that it uses.
    key_dim: int
    value_dim: int

    @property
    def key(self) -> int:
        return max(self.key_of) + 1

    @property
    def value(self) -> int:
        return len(self.key_of)

    @property
    def channels(self) -> int:
        return 2 * self.key * self.key_dim + self.value * self.value_dim

    @property
    def state_floats(self) -> int:
        """The size of one layer's state: the convolution's history, and a matrix for each value head."""
        return CONV_HISTORY * self.channels + self.value * self.key_dim * self.value_dim


class Matrix(Protocol):
    """A linear layer's weight of [outputs, inputs], in its backend's own layout."""

    def __call__(self, x: Values) -> Values:
        """Multiply by the transposed weight: [tokens, inputs] -> [tokens, outputs]."""

    def rows(self, ids: Indices) -> Tensor:
        """Look up rows of the weight, as an embedding does: [len(ids), inputs]."""


class Matrices(Protocol):
    """Weights of one shape, one for each expert. Calling them is a grouped GEMM."""

    def __call__(self, x: Values, counts: Values) -> Values:
        """Multiply the first counts[0] rows by the first matrix, the next counts[1] by the second, and so on."""


class Routes(Protocol):
    """The routes of a step's tokens to their experts, and back. `routing.py` has their plain form."""

    @property
    def counts(self) -> Values:
        """How many routes lead to each of this rank's experts."""

    def dispatch(self, x: Values) -> Values:
        """Copy the token of each route to this rank, in order of expert: [routes, hidden].

        A backend whose shapes must not depend on the routes puts those to other ranks after them. The result is only
        for `Matrices`, so a backend may leave the copying to them.
        """

    def combine(self, outputs: Values) -> Values:
        """For each token, the weighted sum of the outputs of its routes to this rank: [tokens, hidden]."""


class Attend(Protocol):
    def __call__(self, layer: int, qkv: Values, outputs: Values | None = None, sinks: Values | None = None) -> Values:
        """Store the tokens' K and V in the cache, then attend over the cache: [tokens, query heads * dim].

        If only some of the batch's tokens are outputs, `outputs` may be their indices. Then only those tokens attend.
        A `qkv` that has only queries stores nothing, and has a row only for each token that attends.
        `sinks` has an fp32 score for each query head, which takes part in the softmax and has no V.
        """


class KVCache(Protocol):
    """A pool of pages of K and V, and paged attention over them. The scheduler decides who uses which page.

    A K or V that is not finite, or is too large for the cache's type, is never clamped. It spoils its slot: the result
    is not finite for exactly the tokens that see that slot, until the slot is written again. So a request fails if and
    only if its own tokens overflow, whichever request computed its pages or had them before.
    """

    def plan(self, batch: Batch) -> Attend:
        """Prepare, once a step, the indices and buffers that every layer's attention needs."""

    def release(self, pages: Sequence[int]) -> None:
        """Give these pages' memory back to the system, where the device allows it. They can be written again later."""

    def view(self, page: int, /) -> Tensor:
        """All that a page holds, in place and in the backend's own layout, for the disk cache to save and restore."""


class Recurrence(Protocol):
    """The two kernels of Gated DeltaNet that carry a state from each of a row's tokens to the next."""

    def convolve(self, layer: int, qkv: Values, weights: Values) -> Values:
        """Convolve each channel over time with `weights` [taps, channels], and apply SiLU.

        Each key is then scaled to a length of 1, and each query to 1 / sqrt(key dim). The result is only for
        `delta_rule`, so a backend may order its numbers as it likes.
        """

    def delta_rule(self, layer: int, qkv: Values, ba: Values, decay: Values) -> Values:
        """Update each value head's matrix S, and read it with the query: [tokens, value heads * value dim].

        `ba` is [tokens, 2 * value heads]. beta is sigmoid(b), and alpha is exp(decay[0] * softplus(a + decay[1])).
        For each token in turn, S = alpha S, then S = S + beta k (v - k S), and the output is q S.
        """


class StatePool(Protocol):
    """Slots that each hold the recurrent state of all layers, in fp32. The scheduler decides who uses which slot."""

    def plan(self, batch: Batch) -> Recurrence:
        """Prepare, once a step, the indices that every recurrent layer needs."""

    def release(self, slots: Sequence[int]) -> None:
        """This is `KVCache.release`, for slots."""

    def view(self, slot: int, /) -> Tensor:
        """This is `KVCache.view`, for a slot."""


class Kernels(Protocol):
    """What a backend implements."""

    @property
    def backend(self) -> str:
        """The backend's name, as `--backend` has it."""

    @property
    def precision(self) -> Precision:
        """The number types of the weights, the KV cache and the activations."""

    @property
    def device(self) -> torch.device:
        """The device that holds the weights and the KV cache."""

    @property
    def dtype(self) -> torch.dtype:
        """The type of the activations that pass between kernels."""

    def run(self, function: Callable[..., Values], *arguments: Any) -> Tensor:
        """Call a function that is made of kernels. A backend may record it once, and then replay the recording."""

    def release_scratch(self) -> None:
        """Free the memory for activations that `run` has kept for its next call."""

    def native(self, tensor: Tensor) -> Values:
        """Move a tensor to the backend's device, in the form that its kernels take most cheaply."""

    def matrix(self, weight: Weight, exact: bool = False, few_rows: bool = False) -> Matrix:
        """Store a weight of [outputs, inputs]. The inputs to an `exact` one, which is a tensor, are not rounded.

        `few_rows` says that it will rarely multiply many, as an LM head does not even in a prefill.
        """

    def matrices(self, weights: Iterable[Weight], shape: tuple[int, int, int]) -> Matrices:
        """Store the experts' weights, reading one at a time so that the originals are never all in memory.

        `shape` is (count, outputs, inputs), any of which may be zero.
        """

    def kv_cache(self, spec: AttentionSpec, pages: int) -> KVCache:
        """Make a pool whose memory is not touched until its pages are written."""

    def state_pool(self, layers: int, slots: int, heads: DeltaHeads) -> StatePool:
        """Make a pool whose memory is not touched until its slots are written."""

    def expert_counters(self, experts: int) -> ExpertCounters:
        """Make counters that `route` can add to."""

    def route(self, logits: Values, routing: Routing) -> Routes:
        """Choose each token's experts from the router's logits of [tokens, experts], and count them."""

    def take_rows(self, x: Values, which: Values) -> Values:
        """The rows of x at these int64 indices, which the caller has made sure of."""

    def add_bias(self, x: Values, bias: Values) -> Values:
        """Add an fp32 vector to each token. It may overwrite x."""

    def multiply(self, x: Values, factors: Values) -> Values:
        """Multiply by fp32 factors that have the shape of x, or by one of the shape [1]. It may overwrite x."""

    def add_expert_biases(self, x: Values, counts: Values, biases: Values) -> Values:
        """Add to each row of a grouped GEMM's result its expert's fp32 vector. It may overwrite x."""

    def scale_experts(self, x: Values, counts: Values, scales: Values) -> Values:
        """Multiply each such row by its expert's fp32 factor. It may overwrite x."""

    def soft_cap(self, x: Values, cap: float) -> Values:
        """cap * tanh(x / cap). It may overwrite x."""

    def norm(self, x: Values, weight: Values, eps: float) -> Values:
        """RMSNorm over the last axis. The weight is fp32."""

    def layer_norm(self, x: Values, weight: Values, bias: Values, eps: float) -> Values:
        """LayerNorm over the last axis. The weight and the bias are fp32."""

    def norm_and_rope(self, qkv: Values, heads: Heads, rotation: Values, norms: Values | None, eps: float) -> Values:
        """RMSNorm each query and key head with `norms` [2, dim], if given, then apply RoPE. It may overwrite `qkv`.

        `rotation` is [tokens, rotary dim] in fp32: the cosines, then the sines. The rest of a head is not turned.
        If `norms` has a third row, each value head is normalised too.
        """

    def swiglu(self, x: Values) -> Values:
        """silu(gate) * up, where x holds the gate and then up: [tokens, 2 * width] -> [tokens, width]."""

    def geglu(self, x: Values) -> Values:
        """This is `swiglu` with GELU's approximation by tanh in place of SiLU."""

    def clamped_swiglu(self, x: Values) -> Values:
        """gate * sigmoid(alpha * gate) * (up + 1), with the gate clamped from above and up from both sides."""

    def gelu(self, x: Values, tanh: bool) -> Values:
        """GELU, or its approximation by `tanh`. It may overwrite x."""

    def sigmoid_gate(self, x: Values, gate: Values) -> Values:
        """x * sigmoid(gate), where the gate has the shape of x, or one column."""

    def gated_norm(self, x: Values, gate: Values, weight: Values, eps: float) -> Values:
        """RMSNorm each head of x, which is as wide as the weight, then multiply by silu(gate)."""
