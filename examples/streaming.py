"""Start an engine and stream one answer."""

import argparse

from vsgl import Engine, EngineError, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="Why is the sky blue? Answer in two sentences.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

try:
    with Engine(args.model) as engine:
        print(f"\n> {args.question}\n")
        messages = [{"role": "user", "content": args.question}]
        for delta in engine.chat(messages, SamplingParams(max_tokens=200, temperature=0), stream=True):
            print(delta.outputs[0].text, end="", flush=True)
        print()
except EngineError as error:
    raise SystemExit(error) from None
except KeyboardInterrupt:
    raise SystemExit(130) from None
