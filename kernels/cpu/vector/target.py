"""What the CPU that numba compiles for can do: its dot-product instructions, and whether it can convert fp16.

The KV cache and the scales of quantised weights are fp16. On an x86 CPU without the F16C instructions, LLVM converts
them by calling a library that numba does not link, and the process dies. The sampler's kernels use only fp32.
"""

from llvmlite import binding
from numba.core import config
from numba.core.codegen import get_host_cpu_features

WIDEN_FP16 = """
define float @widen(half %x) {
  %wide = fpext half %x to float
  ret float %wide
}
"""
BYTE_DOT_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %x, <16 x i8> %y) {
  %wide_x = sext <16 x i8> %x to <16 x i32>
  %wide_y = sext <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %wide_x, %wide_y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


def _assembly(source: str, triple: str, name: str, features: str) -> str:
    """A CPU's name implies features, and so do other features. This shows which instructions LLVM would really use."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=name, features=features)
    return str(machine.emit_assembly(binding.parse_assembly(source)))


def list_features(triple: str, name: str, features: str) -> list[str]:
    """LLVM's list of an ARM host's features leaves out `dotprod`, which it knows only from the CPU's name."""
    has_sdot = not triple.startswith("x86") and "sdot" in _assembly(BYTE_DOT_PRODUCT, triple, name, features)
    return [*features.split(","), "+dotprod" if has_sdot else "-dotprod"]


IS_X86 = binding.get_process_triple().startswith("x86")
FEATURES = list_features(
    binding.get_process_triple(),
    config.CPU_NAME or binding.get_host_cpu_name(),
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES,
)


def has(*features: str) -> bool:
    """Whether the CPU has any of these features, by LLVM's names for them."""
    return any(f"+{name}" in FEATURES for name in features)


def has_fast_bf16_dot() -> bool:
    """AMD's CPUs, which alone have SSE4a, run `vdpbf16ps` as fast as an FMA. On Intel's it is slower than two FMAs."""
    return has("avx512bf16") and has("sse4a")


def has_vnni() -> bool:
    return has("avx512vnni", "avxvnni")


def has_int8_dot() -> bool:
    """Whether one instruction adds four products of bytes to an int32: x86's `vpdpbusd`, or ARM's `sdot`."""
    return has_vnni() or has("dotprod")


def lacks_f16c() -> bool:
    """Whether the target is an x86 CPU without F16C. It is the host, unless numba's settings name another."""
    name = config.CPU_NAME or binding.get_host_cpu_name()
    if config.CPU_FEATURES is not None:
        return _lacks_f16c(name, config.CPU_FEATURES)
    # numba adds the host's features to a CPU that is only named. Such a CPU is also judged by its own.
    return _lacks_f16c(name, get_host_cpu_features()) or (bool(config.CPU_NAME) and _lacks_f16c(name, ""))


def _lacks_f16c(name: str, features: str) -> bool:
    """With F16C, LLVM widens by `vcvtph2ps`. On a CPU that has AVX512-FP16 as well, it prefers `vcvtsh2ss`."""
    triple = binding.get_process_triple()
    return triple.startswith("x86") and "vcvt" not in _assembly(WIDEN_FP16, triple, name, features)
