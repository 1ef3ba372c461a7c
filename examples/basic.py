"""Complete one prompt."""

import argparse

from vsgl import Engine, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

with Engine(parser.parse_args().model) as engine:
    output = engine.generate("The capital of France is", SamplingParams(max_tokens=16, temperature=0))
    answer = output.outputs[0]
    print(output.prompt + answer.text)
    print(f"{len(answer.token_ids)} tokens; finish reason: {answer.finish_reason}")
