"""Hold a conversation. Each turn repeats the earlier ones, whose KV comes from the radix cache."""

import argparse

from vsgl import Engine, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

messages = []
with Engine(parser.parse_args().model) as engine:
    for question in ("Name a large river.", "Which countries does it cross?", "Where does it end?"):
        messages.append({"role": "user", "content": question})
        params = SamplingParams(max_tokens=40, temperature=0)
        output = engine.chat(messages, params, chat_template_kwargs={"enable_thinking": False})
        messages.append({"role": "assistant", "content": output.outputs[0].text})
        print(f"> {question}\n{output.outputs[0].text}")
        print(f"[{output.cached_tokens} of {len(output.prompt_token_ids)} prompt tokens cached]\n")
