"""Split a model between two workers: attention by heads and, if it has experts, those by id."""

import argparse

from vsgl import Engine, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

with Engine(parser.parse_args().model, tp=2, ep=2) as engine:
    for process in engine.get_health().processes:
        print(f"{process.role} {process.rank} has pid {process.pid}")
    print(engine.generate("The capital of France is", SamplingParams(max_tokens=16, temperature=0)).outputs[0].text)
    print("Tokens that each expert ran:", engine.get_stats().expert_load or "it has no experts")
