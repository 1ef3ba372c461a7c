"""The instruction set of the CPU that numba compiles for: its registers, its dot products, and fp16.

numba fixes its target once in a process, and so `ISA` is probed once. The intrinsics choose their instructions by it,
the micro-kernels their register tiles, and a worker its `Precision`.
"""

from dataclasses import dataclass, replace

from llvmlite import binding
from numba.core import config
from numba.core.codegen import get_host_cpu_features

CACHE_LINE = 64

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
# For each of ARM's features, an instruction that comes with it, and code for which LLVM would use that.
ARM_PROBES = {
    "dotprod": ("sdot", BYTE_DOT_PRODUCT),
    "i8mm": ("usdot", BYTE_DOT_PRODUCT.replace("sext", "zext", 1)),
}


@dataclass(frozen=True)
class Isa:
    is_x86: bool
    features: frozenset[str]  # As LLVM lists them: "+avx2" if the CPU has AVX2, and "-avx2" or nothing if not.
    # The KV cache and the scales of quantised weights are fp16. On an x86 CPU without the F16C instructions, LLVM
    # converts them by calling a library that numba does not link, and the process dies. The sampler uses only fp32.
    converts_fp16: bool = True

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features

    @property
    def register_bits(self) -> int:
        if self.has("avx512f"):
            return 512
        return 256 if self.has("avx2") else 128

    @property
    def has_wide_registers(self) -> bool:
        """Whether the registers hold 32 vectors of 16 floats, as AVX-512's do. Those of AVX2 and NEON hold 8."""
        return self.register_bits == 512

    @property
    def is_amd(self) -> bool:
        return self.has("sse4a")  # No other maker's CPUs have it.

    @property
    def has_fast_bf16_dot(self) -> bool:
        """AMD's CPUs run `vdpbf16ps` as fast as an FMA. On Intel's it is slower than two."""
        return self.has("avx512bf16") and self.is_amd

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni") or self.has("avxvnni")

    @property
    def has_int8_dot(self) -> bool:
        """Whether one instruction adds four products of bytes to an int32: x86's `vpdpbusd`, or ARM's `sdot`."""
        return self.has_vnni or self.has("dotprod")

    @property
    def has_amx(self) -> bool:
        return self.has("amx-tile") and self.has("amx-bf16") and self.has("amx-int8")

    def without_amx(self) -> "Isa":
        return replace(self, features=self.features - {"+amx-tile"})


def _assembly(source: str, triple: str, name: str, features: str) -> str:
    """A CPU's name implies features, and so do other features. This shows which instructions LLVM would really use."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=name, features=features)
    return str(machine.emit_assembly(binding.parse_assembly(source)))


def list_features(triple: str, name: str, features: str) -> list[str]:
    """LLVM's list of an ARM host's features leaves out those that it knows only from the CPU's name."""
    listed = features.split(",")
    for feature, (instruction, source) in ARM_PROBES.items():
        is_used = not triple.startswith("x86") and instruction in _assembly(source, triple, name, features)
        listed.append(f"+{feature}" if is_used else f"-{feature}")
    return listed


def probe_isa() -> Isa:
    """The target is the host, unless numba's settings name another CPU or other features."""
    triple = binding.get_process_triple()
    name = config.CPU_NAME or binding.get_host_cpu_name()
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    converts_fp16 = _converts_fp16(triple, name, features)
    if config.CPU_NAME and config.CPU_FEATURES is None:
        # numba adds the host's features to a CPU that is only named. Such a CPU is also judged by its own.
        converts_fp16 &= _converts_fp16(triple, name, "")
    return Isa(triple.startswith("x86"), frozenset(list_features(triple, name, features)), converts_fp16)


def _converts_fp16(triple: str, name: str, features: str) -> bool:
    """With F16C, LLVM widens by `vcvtph2ps`. On a CPU that has AVX512-FP16 as well, it prefers `vcvtsh2ss`."""
    return not triple.startswith("x86") or "vcvt" in _assembly(WIDEN_FP16, triple, name, features)


ISA = probe_isa()
