"""The kernel interface on the `triton` backend. What Qwen3 does not need is left to the `torch` backend."""

from collections.abc import Iterable

from torch import Tensor

from vsgl.kernels.interface import AttentionSpec, Heads, KVCache
from vsgl.kernels.quantized_weight import Weight
from vsgl.kernels.reference import TorchKernels
from vsgl.kernels.routing import ExpertCounters, Routing
from vsgl.kernels.triton import pointwise
from vsgl.kernels.triton.attention import PagedCache
from vsgl.kernels.triton.experts import GroupedMatrices, TensorRoutes


class TritonKernels:
    backend = "triton"
    norm = staticmethod(pointwise.norm)
    swiglu = staticmethod(pointwise.swiglu)

    def __init__(self, plain: TorchKernels) -> None:
        """`plain` is the `torch` backend on the same device. It stores the weights and runs the dense products."""
        self.plain = plain
        self.device = plain.device
        self.precision = plain.precision
        self.dtype = plain.dtype
        self.run = plain.run
        self.release_scratch = plain.release_scratch
        self.native = plain.native
        self.matrix = plain.matrix
        self.state_pool = plain.state_pool
        self.take_rows = plain.take_rows
        self.add_bias = plain.add_bias
        self.multiply = plain.multiply
        self.add_expert_biases = plain.add_expert_biases
        self.scale_experts = plain.scale_experts
        self.soft_cap = plain.soft_cap
        self.geglu = plain.geglu
        self.clamped_swiglu = plain.clamped_swiglu
        self.layer_norm = plain.layer_norm
        self.gelu = plain.gelu
        self.sigmoid_gate = plain.sigmoid_gate
        self.gated_norm = plain.gated_norm

    def norm_and_rope(self, qkv: Tensor, heads: Heads, rotation: Tensor, norms: Tensor | None, eps: float) -> Tensor:
        is_usual = rotation.shape[1] == heads.dim and qkv.shape[1] == heads.qkv_width
        kernel = (
            pointwise.norm_and_rope if is_usual and (norms is None or len(norms) == 2) else self.plain.norm_and_rope
        )
        return kernel(qkv, heads, rotation, norms, eps)

    def matrices(self, weights: Iterable[Weight], shape: tuple[int, int, int]) -> GroupedMatrices:
        return GroupedMatrices(self.plain.matrices(weights, shape).weights)

    def kv_cache(self, spec: AttentionSpec, pages: int) -> KVCache:
        return PagedCache(spec, pages, self.device) if spec.is_plain else self.plain.kv_cache(spec, pages)

    def expert_counters(self, experts: int) -> ExpertCounters:
        return ExpertCounters(experts, self.device)

    def route(self, logits: Tensor, routing: Routing) -> TensorRoutes:
        return TensorRoutes(logits, routing)
