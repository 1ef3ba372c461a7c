"""The least time that a workload of load.py can take on this machine, from the two ceilings that limits.c measures.

Prompts cost their arithmetic. A decode step costs its arithmetic or the reading of its weights and KV, whichever takes
longer. Arithmetic is counted at the floating-point rate, which integer dot products can exceed. Recurrent state is left
out.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import load

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import count_layer_weights


def measure_limits() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["cc", *flags, Path(__file__).with_name("limits.c"), "-o", program], check=True)
        return dict(json.loads(subprocess.check_output([program])))


def seconds(checkpoint: Path, weight_bytes: float, workload: load.Workload, limits: dict[str, float]) -> float:
    spec = Checkpoint(checkpoint).spec
    layers = len(spec.attention_mixers)
    query_width = spec.attention_mixers[0].query_width
    kv_width = spec.attention_mixers[0].kv_width
    # The count is of one token's experts, so it is too low for a batch.
    layer_weights = count_layer_weights(spec, for_one_token=True)
    weights = layer_weights + spec.hidden_size * spec.vocab_size
    flops = 1e9 * max(limits["fp32_gflops"], limits.get("bf16_gflops", 0))
    bandwidth = 1e9 * limits["read_gb_per_s"]

    def attention_flop(start: int, end: int) -> float:
        return float(4 * layers * query_width * sum(range(start, end)))

    shared = workload.prefix_tokens
    prefill_flop = workload.prefixes * (2 * layer_weights * shared + attention_flop(0, shared))
    decode_flop = 0.0
    decode_bytes = 0.0
    for prompt, length in load.draw_requests(workload, seed=0):
        end = len(prompt) + length
        prefill_flop += 2 * layer_weights * (len(prompt) - shared) + attention_flop(shared, len(prompt))
        decode_flop += 2 * weights * length + attention_flop(len(prompt), end)
        # A full batch shares each read of the weights. The KV of a shared prefix is left out.
        decode_bytes += (length - 1) * weights * weight_bytes / workload.concurrency
        decode_bytes += 4 * layers * kv_width * sum(range(len(prompt) - shared, end - shared))
    return prefill_flop / flops + max(decode_flop / flops, decode_bytes / bandwidth)
