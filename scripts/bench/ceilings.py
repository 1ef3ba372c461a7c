"""This machine's ceilings, as limits.c measures them, and the number type in which each kernel multiplies."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from vsgl.kernels.precision import Precision

# The figures of limits.c that may bound each type, each with how many of its products make one of that type. The
# highest counts, so a CPU that has AMX is held to its tiles wherever vsgl uses them.
FIGURES = {
    "fp32": {"fp32_gflops": 1},
    "bf16": {"fp32_gflops": 1, "bf16_gflops": 1, "amx_bf16_gflops": 1},
    "int16": {"fp32_gflops": 1, "int16_gops": 1, "amx_int8_gops": 4},
    "int8": {"fp32_gflops": 1, "int8_gops": 1},
}
TYPE_NAMES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.int16: "int16",
    torch.int8: "int8",
}
NARROW_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "int4")  # Their levels take under 8 bits.


@dataclass(frozen=True)
class Ceilings:
    figures: dict[str, float]

    @classmethod
    def measure(cls, threads: int | None = None) -> "Ceilings":
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "limits")
            flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
            subprocess.run(["cc", *flags, Path(__file__).with_name("limits.c"), "-o", program], check=True)
            return cls(json.loads(subprocess.check_output([program], env=environment)))

    def __or__(self, other: "Ceilings") -> "Ceilings":
        """The higher of each figure. Noise can only lower one."""
        return Ceilings({name: max(value, other.figures[name]) for name, value in self.figures.items()})

    @property
    def bytes_per_second(self) -> float:
        return 1e9 * self.figures["read_gb_per_s"]

    def operations_per_second(self, number_type: str) -> float:
        """A multiply-add is two operations."""
        return 1e9 * max(self.figures.get(name, 0) / products for name, products in FIGURES[number_type].items())


def gemm_type(precision: Precision, weights: str) -> str:
    """`weights` is a type as a file or `--quantization` names it."""
    if weights in ("F32", "F16"):
        return "fp32"
    if weights == "BF16":
        return TYPE_NAMES[precision.inputs.bf16_weights]
    if precision.inputs.widens_to_bf16:
        return "bf16"
    return TYPE_NAMES[precision.inputs.narrow_weights if weights in NARROW_TYPES else precision.inputs.byte_weights]


def attention_type(precision: Precision) -> str:
    """A cache of int8 is widened, and multiplied in int16 too."""
    return "fp32" if precision.kv.is_floating_point else "int16"
