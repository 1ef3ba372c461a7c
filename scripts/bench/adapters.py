#!/usr/bin/env python3
"""Time sixteen requests over four random adapters of rank 16, against sixteen that have none.

    adapters.py MODEL

The adapters change all seven projections of each layer, and MODEL is dense. Each case has a real scheduler and model
runner, in this one process. They take turns step by step, so that a change in the machine's speed reaches both.
"""

import argparse
import random
import time

import torch

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.spec import MlpSpec, ModelSpec, SelfAttentionSpec
from vsgl.protocol.messages import Sampling, Submit
from vsgl.qwen3.loader.lora import Adapter
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.scheduler import Scheduler
from vsgl.worker_proc.startup import load_model, make_runner

REQUESTS, ADAPTERS, RANK, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 4, 16, 128, 128
CONFIG = EngineConfig(kv_cache_tokens=8192, step_target_ms=0, chunked_prefill_size=512)


def random_adapter(spec: ModelSpec, name: str) -> Adapter:
    hidden = spec.hidden_size
    pairs = {}
    for number, layer in enumerate(spec.layers):
        attention, mlp = layer.mixer, layer.mlp
        assert isinstance(attention, SelfAttentionSpec) and isinstance(mlp, MlpSpec)
        shapes = {"self_attn.q": (attention.q_proj_width, hidden), "self_attn.o": (hidden, attention.query_width)}
        shapes |= dict.fromkeys(["self_attn.k", "self_attn.v"], (attention.kv_width, hidden))
        shapes |= dict.fromkeys(["mlp.gate", "mlp.up"], (mlp.width, hidden)) | {"mlp.down": (hidden, mlp.width)}
        for module, (outputs, inputs) in shapes.items():
            pair = (torch.randn(RANK, inputs) / 100, torch.randn(outputs, RANK) / 100)
            pairs[f"model.layers.{number}.{module}_proj"] = pair
    return Adapter(name, name, pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    checkpoint = Checkpoint(parser.parse_args().model)
    adapters = [random_adapter(checkpoint.spec, str(number)) for number in range(ADAPTERS)]
    model, info = load_model(CONFIG, checkpoint, adapters=adapters)
    cases = {name: (Scheduler(CONFIG, info.caches), make_runner(model, info, CONFIG)) for name in ("base", "adapters")}
    for request in range(REQUESTS):
        prompt = random.sample(range(info.vocab_size), PROMPT_TOKENS)
        for name, (scheduler, _) in cases.items():
            adapter = "" if name == "base" else adapters[request % ADAPTERS].digest
            sampling = Sampling(OUTPUT_TOKENS, info.vocab_size, temperature=0)
            scheduler.receive(Submit(request, prompt, sampling, adapter=adapter))
    seconds = {phase: dict.fromkeys(cases, 0.0) for phase in ("prefill", "decode")}
    while not all(scheduler.idle for scheduler, _ in cases.values()):
        for name, (scheduler, runner) in cases.items():
            started = time.perf_counter()
            if step := scheduler.plan():
                scheduler.commit(step, runner.run(step))
                phase = "prefill" if any(row.kind == "prefill" for row in step.rows) else "decode"
                seconds[phase][name] += time.perf_counter() - started
    seconds["in all"] = {name: sum(own[name] for own in seconds.values()) for name in cases}
    for phase, own in seconds.items():
        print(f"{phase}: {own['base']:.1f} s, and with adapters {own['base'] / own['adapters']:.0%} of that throughput")


if __name__ == "__main__":
    main()
