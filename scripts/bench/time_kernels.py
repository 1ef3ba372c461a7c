#!/usr/bin/env python3
"""Time each of the `cpu` backend's heavy kernels alone, at the shapes of real models, in under a minute.

    time_kernels.py [--only REGEX] [--threads N] [--dtype bfloat16] [--kv-cache-dtype int8]

`--only` picks kernels by their names in the output, such as "gemm Q4_K" and "attention". Prints the ceilings, and then
one JSON line a case. `share` is the least possible time over the time taken. `bound` says what sets that least time:
the ceiling of the kernel's own number type, or the bandwidth. Weights, KV and states come from memory, as in a large
model, since each kernel is given more of them than a cache holds.
"""

import argparse
import json
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle

import gguf
import numpy as np
import torch
from ceilings import Ceilings, attention_type, gemm_type
from floors import DELTA_RULE_OPERATIONS

from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import CONV_HISTORY, AttentionSpec, DeltaHeads, Heads, Kernels, Values
from vsgl.kernels.quantized_weight import Weight
from vsgl.kernels.routing import Routing
from vsgl.protocol.messages import PAGE_SIZE, Row
from vsgl.qwen3.moe import Experts
from vsgl.qwen3.sources.gguf_blocks import read_blocks
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.choices import count_threads
from vsgl.worker_proc.devices import make_kernels

UNCACHED_BYTES = 300e6
SECONDS_A_CASE = 0.5  # A case is repeated for this long, and at least three times. Its fastest run counts.

# These are Qwen3-30B-A3B's query projection and experts, and Qwen3.6-35B-A3B's recurrent heads.
HIDDEN = 2048
QUERY_WIDTH = 4096
EXPERTS = 128
EXPERT_WIDTH = 768
TOP_K = 8
DELTA_HEADS = DeltaHeads(tuple(head // 2 for head in range(32)), key_dim=128, value_dim=128)
ATTENTION_HEADS = {"Qwen3-0.6B": Heads(16, 8, 128), "Qwen3-30B-A3B": Heads(32, 4, 128), "Qwen3.6": Heads(16, 2, 256)}
CONTEXT = 8000


@dataclass(frozen=True)
class Case:
    tokens: int
    run: Callable[[], object]
    calls: int  # How many times `run` calls the kernel. The fields below are for one call.
    number_type: str
    operations: float
    bytes_read: float


def random_weight(kind: str, outputs: int, inputs: int) -> tuple[Weight, int]:
    """A weight, and its bytes in a file."""
    if kind == "BF16":
        return (torch.randn(outputs, inputs) / math.sqrt(inputs)).bfloat16(), 2 * outputs * inputs
    weights, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    # Any two of these bytes are a small, normal fp16, so they make valid blocks of any type.
    blocks = np.random.default_rng(0).integers(0x04, 0x14, (outputs, inputs // weights * length), np.uint8)
    return read_blocks(kind, blocks, np.arange(outputs), inputs), blocks.nbytes


def in_one_plan(kernels: Kernels, calls: list[Callable[..., Values]], *inputs: torch.Tensor) -> Callable[[], object]:
    """Run the calls as a step runs its layers, so that Python and waking the threads are paid for only once."""

    def function(*values: Values) -> Values:
        results = [call(*values) for call in calls]
        return results[-1]

    return partial(kernels.run, function, *inputs)


def gemm(kind: str, kernels: Kernels) -> Iterator[Case]:
    weight, size = random_weight(kind, QUERY_WIDTH, HIDDEN)
    matrices = [kernels.matrix(weight) for _ in range(4 * math.ceil(UNCACHED_BYTES / size / 4))]
    for rows in (1, 16, 512):
        x = torch.randn(rows, HIDDEN)
        calls = 4 if rows == 512 else len(matrices)
        turns = cycle([in_one_plan(kernels, matrices[i : i + calls], x) for i in range(0, len(matrices), calls)])
        operations = 2 * rows * QUERY_WIDTH * HIDDEN
        yield Case(rows, lambda turns=turns: next(turns)(), calls, gemm_type(kernels.precision, kind), operations, size)


def experts(kind: str, kernels: Kernels) -> Iterator[Case]:
    """A sparse layer after its router: routing, both grouped GEMMs, SwiGLU and the weighted sum."""
    gate_up, gate_up_size = random_weight(kind, 2 * EXPERT_WIDTH, HIDDEN)
    down, down_size = random_weight(kind, HIDDEN, EXPERT_WIDTH)
    mlps = Experts(
        kernels.matrices([gate_up] * EXPERTS, (EXPERTS, 2 * EXPERT_WIDTH, HIDDEN)),
        kernels.swiglu,
        kernels.matrices([down] * EXPERTS, (EXPERTS, HIDDEN, EXPERT_WIDTH)),
    )
    routing = Routing(TOP_K, True, range(EXPERTS), kernels.expert_counters(EXPERTS))

    def layer(number: int, x: Values, *logits: Values) -> Values:
        routes = kernels.route(logits[number], routing)
        return routes.combine(mlps(routes.dispatch(x), routes.counts))

    for tokens in (1, 64, 512, 2048):
        # A single token is run several times, with other experts each time, until all of them have been read.
        in_turn = torch.eye(EXPERTS // TOP_K).repeat_interleave(TOP_K, 1)[:, None]
        logits = in_turn if tokens == 1 else torch.randn(1, tokens, EXPERTS)
        calls = [partial(layer, number) for number in range(len(logits))]
        run = in_one_plan(kernels, calls, torch.randn(tokens, HIDDEN), *logits)
        operations = 2 * tokens * TOP_K * 3 * EXPERT_WIDTH * HIDDEN
        size = len(logits[0].topk(TOP_K).indices.unique()) * (gate_up_size + down_size)
        yield Case(tokens, run, len(calls), gemm_type(kernels.precision, kind), operations, size)


def attention(heads: Heads, kernels: Kernels) -> Iterator[Case]:
    """The last tokens of a context."""
    size = CONTEXT * heads.kv * AttentionSpec(1, heads, kernels.precision.kv).head_bytes
    layers = math.ceil(UNCACHED_BYTES / size)
    pages = list(range(CONTEXT // PAGE_SIZE))
    cache = kernels.kv_cache(AttentionSpec(layers, heads, kernels.precision.kv), len(pages))
    # Each page is written as a prompt of its own, which takes almost no attention.
    filling = torch.randn(50 * PAGE_SIZE, heads.qkv_width)
    for first in pages[::50]:
        prompts = [Row(page, "prefill", 0, [0] * PAGE_SIZE, [page], False) for page in pages[first : first + 50]]
        attend = cache.plan(Batch.of(prompts))
        for layer in range(layers):
            attend(layer, filling)

    for tokens, calls in ((1, layers), (256, 1)):
        attend = cache.plan(Batch.of([Row(0, "prefill", CONTEXT - tokens, [0] * tokens, pages, True)]))
        qkv = torch.randn(tokens, heads.qkv_width)
        run = in_one_plan(kernels, [partial(attend, layer) for layer in range(calls)], qkv)
        operations = 4 * heads.query * heads.dim * sum(range(CONTEXT - tokens + 1, CONTEXT + 1))
        yield Case(tokens, run, calls, attention_type(kernels.precision), operations, size)


def delta_rule(kernels: Kernels) -> Iterator[Case]:
    """This has the convolution before it too. A decode step writes as many bytes as it reads, which are not counted."""
    heads = DELTA_HEADS
    size = 4 * heads.state_floats
    layers = math.ceil(UNCACHED_BYTES / size)
    pool = kernels.state_pool(layers, 1, heads)
    weights = kernels.native(torch.randn(CONV_HISTORY + 1, heads.channels))
    decay = kernels.native(torch.stack([-torch.rand(heads.value), torch.randn(heads.value) - 2]))
    for tokens, calls in ((1, layers), (512, 4)):
        pages = list(range(tokens // PAGE_SIZE + 1))
        states = pool.plan(Batch.of([Row(0, "prefill", 1, [0] * tokens, pages, True, states={1: 0, 1 + tokens: 0})]))

        def layer(number: int, qkv: Values, ba: Values, states=states) -> Values:
            return states.delta_rule(number, states.convolve(number, qkv, weights), ba, decay)

        inputs = (torch.randn(tokens, heads.channels), torch.randn(tokens, 2 * heads.value))
        run = in_one_plan(kernels, [partial(layer, number) for number in range(calls)], *inputs)
        operations = DELTA_RULE_OPERATIONS * tokens * heads.value * heads.key_dim * heads.value_dim
        yield Case(tokens, run, calls, "fp32", operations, size)


GROUPS: dict[str, Callable[[Kernels], Iterator[Case]]] = {
    **{f"gemm {kind}": partial(gemm, kind) for kind in ("BF16", "Q4_K", "Q6_K", "Q8_0")},
    "experts Q4_K": partial(experts, "Q4_K"),
    **{f"attention {model}": partial(attention, heads) for model, heads in ATTENTION_HEADS.items()},
    "delta rule": delta_rule,
}


def least_seconds(run: Callable[[], object]) -> float:
    run()  # The first run records the plan, and may compile it.
    end = time.perf_counter() + SECONDS_A_CASE
    least = math.inf
    for runs in count(1):
        start = time.perf_counter()
        run()
        least = min(least, time.perf_counter() - start)
        if runs >= 3 and time.perf_counter() > end:
            break
    return least


def measure(case: Case, ceilings: Ceilings) -> dict[str, float | str]:
    seconds = least_seconds(case.run) / case.calls
    floors = {
        case.number_type: case.operations / ceilings.operations_per_second(case.number_type),
        "bandwidth": case.bytes_read / ceilings.bytes_per_second,
    }
    bound = max(floors, key=floors.__getitem__)
    return {
        "tokens": case.tokens,
        "ms": round(1e3 * seconds, 3),
        "gops": round(case.operations / seconds / 1e9),
        "gb_per_s": round(case.bytes_read / seconds / 1e9, 1),
        "bound": bound,
        "share": round(floors[bound] / seconds, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    config = EngineConfig(backend="cpu", threads=args.threads, dtype=args.dtype, kv_cache_dtype=args.kv_cache_dtype)
    torch.manual_seed(0)
    machine = Ceilings.measure(args.threads) | Ceilings.measure(args.threads)
    print(json.dumps(machine.figures), flush=True)
    for name, cases in GROUPS.items():
        if re.search(args.only, name):
            # A backend keeps its plans and their weights, so each group has one of its own.
            for one in cases(make_kernels(config, torch.device("cpu"), "bfloat16", count_threads(config))):
                print(json.dumps({"kernel": name, **measure(one, machine)}), flush=True)
