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

from support.servers import Launched
from vsgl import SamplingParams
from vsgl.kernels.cpu.vector.target import ISA, list_features

on_x86 = pytest.mark.skipif(not ISA.is_x86, reason="starts from an x86 compiler")
no_xeon = pytest.mark.skipif(ISA.has_amx, reason="this CPU runs the same tests on the real instructions")
TESTS = Path(__file__).parents[1]
AVX512 = "+avx512f,+avx512bw,+avx512vnni,+avx512bf16"
PRINT_ASSEMBLY = """
import json, sys, numba
from llvmlite import binding
from numpy import dtype
from vsgl.kernels.cpu.ops import gemm
from vsgl.kernels.cpu.ops import attention_amx, attention_integer, gemm_amx, gemm_quantized
from vsgl.kernels.cpu.jit import Constant, signature_of
from vsgl.kernels.quantized_weight import Format

float32, int8, int16, int64, uint8, uint16 = map(dtype, ["f4", "i1", "i2", "i8", "u1", "u2"])
tasks = (float32, int64, *[None] * 4)
quantized = (uint8, int16, int8, None, None, *tasks, float32, None)
work = (int64, int64, int64, float32, float32, None)
cases = {
    "attention": (attention_integer.attend_span, (float32, *[None] * 4, int16, int16, None, *work)),
    "float": (gemm._gemm, (float32, None, uint16, None, *tasks)),
    "bf16": (gemm._gemm, (uint16, None, uint16, None, *tasks)),
    "int8": (gemm_quantized.gemm, (Constant(Format(8)), int16, *quantized)),
    "int4": (gemm_quantized.gemm, (Constant(Format(4, True, True)), int8, *quantized)),
    "bf16 tiles": (gemm_amx.gemm_bf16, (uint16, None, uint16, None, *tasks, float32, None)),
    "int4 tiles": (gemm_amx.gemm_widened, (Constant(Format(4, True, True)), uint16, None, *quantized)),
    "attention tiles": (attention_amx.attend_span, (float32, *[None] * 4, int16, int16, None, *work)),
}
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("arm64-apple-darwin").create_target_machine(cpu="apple-m1")
found = {}
for name in sys.argv[1:]:
    kernel, arguments = cases[name]
    kernel.compile(signature := signature_of(kernel, arguments))
    if numba.config.CPU_FEATURES:
        found[name] = kernel.inspect_asm(signature)
    else:
        module = binding.parse_assembly(kernel.inspect_llvm(signature))
        module.triple, module.data_layout = arm.triple, str(arm.target_data)
        found[name] = arm.emit_assembly(module)
print(json.dumps(found))
"""
TEST_AS_ANOTHER_CPU = """
import sys, pytest
from support.other_cpus import pretend

pretend(sys.argv[1])
sys.exit(pytest.main(sys.argv[2:]))
"""
# Each of a server's processes runs this as it starts.
CLAIM_AMX = """
from dataclasses import replace
from vsgl.kernels.cpu.vector import target

amx = {"+amx-tile", "+amx-bf16", "+amx-int8"}
target.ISA = replace(target.ISA, features=target.ISA.features | amx)

from support.amx import emulate_amx

emulate_amx()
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
    ("triple", "name", "expected"),
    [
        ("arm64-apple-darwin", "apple-m1", {"+dotprod"}),
        ("arm64-apple-darwin", "apple-m2", {"+dotprod", "+i8mm"}),
        ("aarch64-linux-gnu", "neoverse-v1", {"+dotprod", "+i8mm"}),
        ("aarch64-linux-gnu", "neoverse-n1", {"+dotprod"}),
        ("aarch64-linux-gnu", "cortex-a72", set()),  # A Raspberry Pi 4 has this one.
    ],
)
def test_products_of_bytes_are_known_from_an_arm_cpus_name(triple, name, expected):
    assert {"+dotprod", "+i8mm"} & set(list_features(triple, name, "+neon")) == expected


def test_on_a_mac_products_are_right_on_threads_that_are_not_openmps():
    assert subprocess.check_output([sys.executable, "-c", MULTIPLY_ON_A_MAC], text=True).strip() == "workqueue"


def assembly_for(cpu, features, cases, cache):
    host = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    return json.loads(subprocess.check_output([sys.executable, "-c", PRINT_ASSEMBLY, *cases], env=os.environ | host))


@pytest.mark.slow
@on_x86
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
                "attention": "vpdpwssd.*zmm",
            },
        ),
        ("", {"float": "fmla.*4s", "int8": "sm(ull|lal).*4s", "int4": "(sm(ull|lal)|mul|mla).*8h"}),
    ],
    ids=["AVX-512", "NEON"],
)
def test_the_micro_kernels_are_vector_code(tmp_path, features, expected):
    found = assembly_for("znver4", features, expected, tmp_path)
    for name, instruction in expected.items():
        assert len(re.findall(instruction, found[name])) >= 16, name


@pytest.mark.slow
@pytest.mark.skipif(not ISA.has("avx512f"), reason="needs AVX-512")
@pytest.mark.parametrize("file", ["test_kernels.py", "test_quantized.py", "test_attention.py"])
def test_the_kernels_for_avx2_pass_the_same_tests(file):
    """Compiling is most of its time. The usual cache tells kernels apart by their CPU, so the files can share it."""
    host = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name(file)]
    assert subprocess.run(command, env=os.environ | host).returncode == 0


@pytest.mark.slow
@on_x86
def test_the_amx_kernels_compile_to_tile_instructions(tmp_path):
    # This syntax has the weights' register first, then that of the inputs, and then that of the sums.
    gemm = {f"tdpbf16ps {registers}" for registers in ("640", "741", "652", "753")}
    attention = {"tdpbssd 640", "tdpbsud 741", "tdpbusd 651", "tdpbuud 752"}
    products = {"bf16 tiles": gemm, "int4 tiles": gemm, "attention tiles": attention}
    found = assembly_for("sapphirerapids", f"{AVX512},+amx-tile,+amx-bf16,+amx-int8", products, tmp_path)
    for name, expected in products.items():
        assert all(one in found[name] for one in ("ldtilecfg", "tilezero", "tileloadd", "tilestored", "tilerelease"))
        instructions = re.findall(r"(tdp\w+)\s+%tmm(\d), %tmm(\d), %tmm(\d)", found[name])
        assert {f"{product} {w}{x}{sums}" for product, w, x, sums in instructions} == expected
    assert "vpmaddwd" not in found["attention tiles"]  # LLVM would put it, and an addition, in place of `vpdpwssd`.


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize(
    ("cpu", "file", "chosen"),
    [
        pytest.param("xeon", "test_amx.py", "rounded_inputs and shape1 or Q6_K or attention and heads0", marks=no_xeon),
        pytest.param("xeon", "test_attention.py", "float64s and kv_dtype0 and (heads0 or heads1)", marks=no_xeon),
        ("graviton", "test_quantized.py", "Q6_K or superblock"),
    ],
)
def test_the_kernels_pass_their_tests_with_another_cpus_tiles_and_emulated_products(tmp_path, cpu, file, chosen):
    command = [sys.executable, "-c", TEST_AS_ANOTHER_CPU, cpu, f"kernels/{file}", "-m", "", "-k", chosen]
    assert subprocess.run(command, cwd=TESTS, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}).returncode == 0


@pytest.mark.slow
@on_x86
def test_a_server_on_emulated_amx_gives_the_same_bits_alone_and_from_the_cache(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CLAIM_AMX)
    path = os.pathsep.join([str(tmp_path), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    params = SamplingParams(max_tokens=3, ignore_eos=True, temperature=0, logprobs=1)
    with Launched(tiny, "--dtype", "bfloat16", env=os.environ | {"PYTHONPATH": path}) as server:
        client = server.ready().client
        cold, cached = (client.generate(list(range(5, 40)), params) for _ in range(2))
        assert "using AMX" in server.log
    assert cached.outputs == cold.outputs
