"""Call a tool through OpenAI's client (pip install openai), and give the model its result."""

import argparse
import json

from openai import OpenAI

from vsgl import Engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

TEMPERATURES = {"Oslo": 4, "Lima": 21}
CITY = {"type": "object", "properties": {"city": {"enum": list(TEMPERATURES)}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_temperature", "parameters": CITY}}]

with Engine(parser.parse_args().model, port=0) as engine:
    chat = OpenAI(base_url=f"http://127.0.0.1:{engine.port}/v1", api_key="none").chat.completions
    messages = [{"role": "user", "content": "How warm is it in Oslo?"}]
    request = {"model": "any", "tools": TOOLS, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}

    # A forced call is constrained to the schema, so even a small model's is valid.
    message = (
        chat.create(messages=messages, tool_choice="required", parallel_tool_calls=False, **request).choices[0].message
    )
    (call,) = message.tool_calls
    city = json.loads(call.function.arguments)["city"]
    print(f"{call.function.name}({city!r})")

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": f"{TEMPERATURES[city]} degrees Celsius"}]
    print(
        chat.create(messages=messages, tool_choice="none", max_tokens=40, temperature=0, **request)
        .choices[0]
        .message.content
    )
