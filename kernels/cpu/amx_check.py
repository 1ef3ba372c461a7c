"""Checking AMX as a worker starts.

Few of the machines that run the tests have AMX, and a virtual machine may claim it wrongly. So before a worker trusts
the AMX kernels, it runs them on its own CPU and compares their results with those of the vector kernels.
"""

import torch
from torch import Tensor

from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.vector import amx
from vsgl.kernels.interface import AttentionSpec, Heads
from vsgl.kernels.precision import InputTypes, Precision
from vsgl.kernels.quantize import quantize
from vsgl.kernels.quantized_weight import Weight, widen
from vsgl.protocol.messages import Row

PRECISION = Precision(inputs=InputTypes(torch.bfloat16, torch.int8, torch.int8, widens_to_bf16=True))
# These give one row, one whole tile, tiles that overlap, and tasks for several threads.
ROW_COUNTS = (1, 16, 37, 150)
OUTPUTS = 64
INPUTS = 256
HEADS = Heads(query=1, kv=1, dim=64)
TOKENS = 30
FEW_TOKENS = 15  # Attention leaves so few queries to the vector kernel.


def find_amx_fault(threads: int, widens: bool) -> str | None:
    """Why AMX must not be used, or None if it may be."""
    if not amx.request_tiles():
        return "the system does not allow it (Linux does from 5.16 on)"
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(max(ROW_COUNTS), INPUTS, generator=generator)
    floats = (torch.randn(OUTPUTS, INPUTS, generator=generator) / INPUTS**0.5).bfloat16()
    on_vectors = CpuKernels(threads, PRECISION)
    on_tiles = CpuKernels(threads, PRECISION, uses_amx=True)

    cases: list[tuple[str, Weight, float]] = [("bf16", floats, 1e-4)]
    if widens:  # Other workers are spared the compiling of this kernel. It rounds the weights in its own way.
        cases.append(("quantised", quantize((OUTPUTS, INPUTS), floats.__getitem__, bits=8), 0.03))
    for name, weight, tolerance in cases:
        matrix = on_tiles.matrix(weight)
        products = matrix(x)
        if not torch.allclose(products, on_vectors.matrix(widen(weight).bfloat16())(x), rtol=0, atol=tolerance):
            return f"its {name} products are wrong"
        if not all(torch.equal(matrix(x[-rows:]), products[-rows:]) for rows in ROW_COUNTS):
            return f"its {name} products depend on the batch"

    qkv = torch.randn(TOKENS, HEADS.qkv_width, generator=generator)
    if not torch.equal(_attend(on_tiles, qkv, TOKENS), _attend(on_tiles, qkv, FEW_TOKENS)):
        return "its attention is wrong"
    return None


def _attend(kernels: CpuKernels, qkv: Tensor, chunk: int) -> Tensor:
    cache = kernels.kv_cache(AttentionSpec(1, HEADS, torch.int16), pages=2)
    outputs = []
    for start in range(0, len(qkv), chunk):
        attend = cache.plan(Batch.of([Row(0, "prefill", start, [0] * chunk, [0, 1], False)]))
        outputs.append(attend(0, qkv[start : start + chunk]))
    return torch.cat(outputs)
