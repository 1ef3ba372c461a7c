"""The `torch` backend's attention with CUDA's fused kernels alone."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.gpu import needs_gpu
from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import Heads
from vsgl.kernels.precision import Precision
from vsgl.kernels.reference import TorchKernels
from vsgl.protocol.messages import Row


@needs_gpu
def test_a_long_prefill_needs_no_math_kernel():
    torch.manual_seed(0)
    qkv = torch.randn(1601, 12 * 128).half()
    batch = Batch.of([Row(0, "prefill", 0, [0] * 1601, list(range(101)), False)])

    def attend(device, dtype):
        cache = TorchKernels(torch.device(device), Precision(weights=dtype, kv=dtype)).kv_cache(
            1, 101, Heads(8, 2, 128)
        )
        return cache.plan(batch)(0, qkv.to(device, dtype)).float().cpu()

    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        fused = attend("cuda", torch.float16)
    torch.testing.assert_close(fused, attend("cpu", torch.float32), atol=5e-3, rtol=5e-3)
