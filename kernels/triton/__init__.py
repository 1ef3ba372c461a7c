"""The `triton` backend, for CUDA: cuBLAS through torch for dense products, and our own kernels for the rest.

No kernel makes the host wait for the GPU, so a decode step can be captured in a CUDA graph. For tests on a CPU, the
kernels run in Triton's interpreter. `TRITON_INTERPRET=1` must then be set before this package is imported.
"""

from collections.abc import Iterable

from vsgl.kernels.interface import Heads
from vsgl.kernels.quantized_weight import Weight
from vsgl.kernels.reference import TorchKernels
from vsgl.kernels.triton import pointwise
from vsgl.kernels.triton.attention import PagedCache
from vsgl.kernels.triton.experts import GroupedMatrices, TensorRoutes


class TritonKernels:
    route = TensorRoutes
    norm = staticmethod(pointwise.norm)
    norm_and_rope = staticmethod(pointwise.norm_and_rope)
    swiglu = staticmethod(pointwise.swiglu)

    def __init__(self, plain: TorchKernels) -> None:
        """`plain` is the `torch` backend on the same device. It stores the weights and runs the dense products."""
        self.plain = plain
        self.device = plain.device
        self.kv_dtype = plain.kv_dtype
        self.run = plain.run
        self.native = plain.native
        self.matrix = plain.matrix

    def matrices(self, weights: Iterable[Weight], shape: tuple[int, int, int]) -> GroupedMatrices:
        return GroupedMatrices(self.plain.matrices(weights, shape).weights)

    def kv_cache(self, layers: int, pages: int, heads: Heads) -> PagedCache:
        return PagedCache(layers, pages, heads, self.kv_dtype, self.device)
