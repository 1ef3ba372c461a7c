"""The kernel interface: the few operations that the model is made of.

The model calls `Kernels` and knows no backend. There are three: `reference.py` is plain PyTorch, `cpu/` is numba, and
`triton/` is for CUDA. A backend stores weights and the KV cache in whatever layout suits its kernels, so the model
holds them only as the opaque `Matrix`, `Matrices` and `KVCache`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from vsgl.kernels.batch import Batch, Indices
from vsgl.kernels.quantized_weight import Weight

# Activations: a tensor, or inside `Kernels.run` whatever the backend puts in its place. The model may only hand these
# to kernels, add them, and ask for their length. A kernel returns the kind that it was given.
Values = Any


def through_torch(function: Callable[[Tensor], Tensor]) -> Callable[[Values], Values]:
    """Wrap a function of tensors so that, like a kernel, it takes any values. It must keep their shape."""
    return lambda x: function(x) if isinstance(x, Tensor) else x.on_host(function)


@dataclass(frozen=True)
class Heads:
    """The numbers of attention heads, and their width.

    A token's fused QKV holds `query` query heads, then `kv` key heads, then `kv` value heads, of `dim` values each.
    """

    query: int
    kv: int
    dim: int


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


@dataclass(frozen=True)
class Routing:
    """How a sparse layer chooses each token's experts, and where it counts them."""

    top_k: int
    normalize: bool  # Whether a token's weights are scaled to add up to one.
    held: range  # The experts that this rank has.
    load: Tensor  # [experts]. Each route adds one to its expert.
    padding: Tensor  # A CUDA graph pads its step, and this many of its last tokens are not counted.


class DeviceRoutes(Protocol):
    """The routes of a step's tokens to their experts, which stay with the backend. No shape depends on them."""

    @property
    def counts(self) -> Values:
        """How many routes lead to each of this rank's experts."""

    def dispatch(self, x: Values) -> Values:
        """Copy each route's token, in order of expert, and those for other ranks last: [tokens * top k, hidden]."""

    def combine(self, outputs: Values) -> Values:
        """For each token, the weighted sum of the outputs of its routes to this rank: [tokens, hidden]."""


# (layer, qkv) -> [tokens, query heads * dim]. It stores the tokens' K and V in the cache, then attends over the cache.
Attend = Callable[[int, Values], Values]


class KVCache(Protocol):
    """A pool of pages of K and V, and paged attention over them. The scheduler decides who uses which page."""

    def plan(self, batch: Batch) -> Attend:
        """Prepare, once a step, the indices and buffers that every layer's attention needs."""

    def release(self, pages: Sequence[int]) -> None:
        """Give these pages' memory back to the system, where the device allows it. They can be written again later."""


class Kernels(Protocol):
    """What a backend implements."""

    @property
    def device(self) -> torch.device:
        """The device that holds the weights and the KV cache."""

    @property
    def kv_dtype(self) -> torch.dtype:
        """The type in which K and V are stored."""

    @property
    def route(self) -> Callable[[Values, Routing], DeviceRoutes] | None:
        """Choose experts from the router's logits. Without this kernel, the model routes on the host."""

    def run(self, function: Callable[..., Values], *arguments: Any) -> Tensor:
        """Call a function that is made of kernels. A backend may record it once, and then replay the recording."""

    def native(self, tensor: Tensor) -> Values:
        """Move a tensor to the backend's device, in the form that its kernels take most cheaply."""

    def matrix(self, weight: Weight, exact: bool = False) -> Matrix:
        """Store a weight of [outputs, inputs]. The inputs to an `exact` one, which is a tensor, are not rounded."""

    def matrices(self, weights: Iterable[Weight], shape: tuple[int, int, int]) -> Matrices:
        """Store the experts' weights, reading one at a time so that the originals are never all in memory.

        `shape` is (count, outputs, inputs), any of which may be zero.
        """

    def kv_cache(self, layers: int, pages: int, heads: Heads) -> KVCache:
        """Make a pool whose memory is not touched until its pages are written."""

    def norm(self, x: Values, weight: Values, eps: float) -> Values:
        """RMSNorm over the last axis. The weight is fp32."""

    def norm_and_rope(self, qkv: Values, heads: Heads, rotation: Values, norms: Values | None, eps: float) -> Values:
        """RMSNorm each query and key head with `norms` [2, dim], if given, then apply RoPE. It may overwrite `qkv`.

        `rotation` is [tokens, dim] in fp32: the cosines, then the sines.
        """

    def swiglu(self, x: Values) -> Values:
        """silu(gate) * up, where x holds the gate and then up: [tokens, 2 * width] -> [tokens, width]."""
