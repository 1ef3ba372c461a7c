"""The tiles, compiled for hosts that this one may not be. Nothing is run."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, numpy as np, numba
from llvmlite import binding
from vsgl.qwen3.kernels.cpu import panels, quantized

x, tasks = np.empty((1, 1), np.float32), (np.empty((1, 1), np.int64),) * 2 + (0,)
cases = {
    "float": (panels._run_tasks, (x, np.empty((1,) * 4, np.uint16), x, *tasks)),
    "int": (quantized._run_tasks, (x.astype(np.int16), x[0], np.empty((1,) * 4, np.int16), (0,) * 4, x, *tasks)),
}
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("arm64-apple-darwin").create_target_machine(cpu="apple-m1")
found = {}
for name, (kernel, arguments) in cases.items():
    kernel.compile(signature := tuple(map(numba.typeof, arguments)))
    module = binding.parse_assembly(kernel.inspect_llvm(signature))
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    found[name] = {"x86": kernel.inspect_asm(signature), "arm": arm.emit_assembly(module)}
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="starts from an x86 compiler")
def test_the_tiles_are_vector_code_for_avx512_and_neon(tmp_path):
    host = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+avx512f,+avx512bw", "NUMBA_CACHE_DIR": str(tmp_path)}
    found = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | host))

    def count(kind, target, *words):
        return sum(all(word in line for word in words) for line in found[kind][target].splitlines())

    assert count("float", "x86", "vfmadd", "zmm") >= 12 and count("float", "arm", "fmla", "4s") >= 24
    assert count("int", "x86", "vpmaddwd", "zmm") + count("int", "x86", "vpdpwssd", "zmm") >= 24
    assert count("int", "arm", "smull", "4s") + count("int", "arm", "smlal", "4s") >= 24
