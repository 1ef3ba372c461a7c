"""Checking AMX as a worker starts.

The AMX kernels are tested only on an emulation of their instructions. So before a worker trusts them, it runs them on
its own CPU and compares their products with those of the vector kernels.
"""

import torch

from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.vector import amx
from vsgl.kernels.precision import InputTypes, Precision
from vsgl.kernels.quantize import quantize

PRECISION = Precision(inputs=InputTypes(torch.bfloat16, torch.int8, torch.int8))
# These give one row, one whole tile, tiles that overlap, and tasks for several threads.
ROW_COUNTS = (1, 16, 37, 150)
OUTPUTS = 64
INPUTS = 256


def find_amx_fault(threads: int, is_quantized: bool) -> str | None:
    """Why AMX must not be used, or None if it may be."""
    if not amx.request_tiles():
        return "the system does not allow it (Linux does from 5.16 on)"
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(max(ROW_COUNTS), INPUTS, generator=generator)
    weight = (torch.randn(OUTPUTS, INPUTS, generator=generator) / INPUTS**0.5).bfloat16()
    on_vectors = CpuKernels(threads, PRECISION)
    on_tiles = CpuKernels(threads, PRECISION, uses_amx=True)

    matrix = on_tiles.matrix(weight)
    products = matrix(x)
    if not torch.allclose(products, on_vectors.matrix(weight)(x), rtol=0, atol=1e-4):
        return "its bf16 products are wrong"
    if not all(torch.equal(matrix(x[-rows:]), products[-rows:]) for rows in ROW_COUNTS):
        return "its bf16 products depend on the batch"
    if is_quantized:  # Other models are spared the compiling of these kernels.
        rounded = quantize((OUTPUTS, INPUTS), weight.__getitem__, bits=8)
        if not torch.equal(on_tiles.matrix(rounded)(x), on_vectors.matrix(rounded)(x)):
            return "its int8 products are wrong"
    return None
