"""The number types in which a worker holds and runs a model.

`worker_proc/precision.py` chooses them once, as a model loads. The loader and the backend only read the result.
"""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class InputTypes:
    """What the `cpu` backend rounds a GEMM's inputs to, for each kind of weight. fp32 leaves them as they are.

    A dot-product instruction needs both of its operands narrow. Sums, norms and the residual stream stay in fp32.
    """

    bf16_weights: torch.dtype = torch.float32  # Or bf16.
    byte_weights: torch.dtype = torch.float32  # Or int16 or int8. These are quantised weights whose levels take 8 bits.
    narrow_weights: torch.dtype = torch.float32  # Or int8. These are all other quantised weights.
    # For AMX, quantised weights are widened to bf16 as they are used, and take bf16 inputs. That slows a single row
    # down, so a matrix that has few rows keeps the types above.
    widens_to_bf16: bool = False


@dataclass(frozen=True)
class Precision:
    """The defaults are the exact mode, in which nothing is rounded."""

    # The type of float weights, or None for the one that each has in the checkpoint. The `torch` and `triton` backends
    # need one type for all, so None means fp32 to them. Their activations have that type too.
    weights: torch.dtype | None = None
    kv: torch.dtype = torch.float32  # Attention over int16 or int8 also rounds its queries and its softmax, to int16.
    inputs: InputTypes = InputTypes()
    fp8_as: torch.dtype = torch.float32  # FP8 weights are widened to this as they are read.
    quantization: Literal["int8", "int4"] | None = None  # Float weights are rounded to this as they are read.
