"""The kernels on hosts that this one may not be: other CPUs, and a Mac.

numba fixes its target and its threads once in a process, so each test starts a process of its own.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vsgl.kernels.cpu.vector.target import ISA, list_features

AVX512 = "+avx512f,+avx512bw,+avx512vnni,+avx512bf16"
PRINT_ASSEMBLY = """
import json, sys, numba
from llvmlite import binding
from numpy import dtype
from vsgl.kernels.cpu.ops import gemm
from vsgl.kernels.cpu.ops import gemm_quantized
from vsgl.kernels.cpu.jit import Constant, signature_of
from vsgl.kernels.quantized_weight import Format

float32, int8, int16, int64, uint8, uint16 = map(dtype, ["f4", "i1", "i2", "i8", "u1", "u2"])
weights = (uint8, int16, int8, None, None)
cases = {
    "float": (gemm._gemm, (float32, None, uint16, None)),
    "bf16": (gemm._gemm, (uint16, None, uint16, None)),
    "int8": (gemm_quantized.gemm, (Constant(Format(8)), int16, *weights)),
    "int4": (gemm_quantized.gemm, (Constant(Format(4, True, True)), int8, *weights)),
}
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("arm64-apple-darwin").create_target_machine(cpu="apple-m1")
found = {}
for name in sys.argv[1:]:
    kernel, arguments = cases[name]
    kernel.compile(signature := signature_of(kernel, (*arguments, float32, int64, *[None] * 4)))
    if numba.config.CPU_FEATURES:
        found[name] = kernel.inspect_asm(signature)
    else:
        module = binding.parse_assembly(kernel.inspect_llvm(signature))
        module.triple, module.data_layout = arm.triple, str(arm.target_data)
        found[name] = arm.emit_assembly(module)
print(json.dumps(found))
"""
MULTIPLY_ON_A_MAC = """
from unittest import mock
import numba, torch
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.precision import Precision

with mock.patch("sys.platform", "darwin"):
    kernels = CpuKernels(2, Precision())
torch.manual_seed(0)
weight = (torch.randn(150, 130) / 130**0.5).bfloat16()
x = torch.randn(13, 130)
torch.testing.assert_close(kernels.matrix(weight)(x), x @ weight.float().T, atol=2e-5, rtol=2e-5)
print(numba.threading_layer())
"""


@pytest.mark.parametrize(
    ("triple", "name", "has_sdot"),
    [
        ("arm64-apple-darwin", "apple-m1", True),
        ("aarch64-linux-gnu", "neoverse-n1", True),
        ("aarch64-linux-gnu", "cortex-a72", False),  # A Raspberry Pi 4 has this one.
    ],
)
def test_sdot_is_known_from_an_arm_cpus_name(triple, name, has_sdot):
    assert ("+dotprod" in list_features(triple, name, "+neon")) == has_sdot


def test_on_a_mac_products_are_right_on_threads_that_are_not_openmps():
    assert subprocess.check_output([sys.executable, "-c", MULTIPLY_ON_A_MAC], text=True).strip() == "workqueue"


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="starts from an x86 compiler")
@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (
            AVX512,
            {
                "float": "vfmadd.*zmm",
                "bf16": "vdpbf16ps.*zmm",
                "int8": "(vpmaddwd|vpdpwssd).*zmm",
                "int4": "vpdpbusd.*zmm",
            },
        ),
        ("", {"float": "fmla.*4s", "int8": "sm(ull|lal).*4s", "int4": "(sm(ull|lal)|mul|mla).*8h"}),
    ],
    ids=["AVX-512", "NEON"],
)
def test_the_micro_kernels_are_vector_code(tmp_path, features, expected):
    host = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", PRINT_ASSEMBLY, *expected]
    found = json.loads(subprocess.check_output(command, env=os.environ | host))
    for name, instruction in expected.items():
        assert len(re.findall(instruction, found[name])) >= 16, name


@pytest.mark.slow
@pytest.mark.skipif(not ISA.has("avx512f"), reason="needs AVX-512")
def test_the_kernels_for_avx2_pass_the_same_tests(tmp_path):
    host = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    files = ["test_kernels.py", "test_quantized.py", "test_attention.py"]
    command = [sys.executable, "-m", "pytest", *map(Path(__file__).with_name, files)]
    assert subprocess.run(command, env=os.environ | host).returncode == 0
