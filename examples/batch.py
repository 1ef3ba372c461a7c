"""Complete many prompts. They share each step, so the weights are read once for all of them."""

import argparse

from vsgl import Engine, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

prompts = [f"The capital of {country} is" for country in ("France", "Japan", "Kenya", "Peru", "Norway", "Egypt")]
with Engine(parser.parse_args().model) as engine:
    for output in engine.generate_batch(prompts, SamplingParams(max_tokens=8, temperature=0)):
        print(repr(output.prompt + output.outputs[0].text))
    print(f"{engine.get_stats().avg_tokens_per_step:.1f} tokens a step")
