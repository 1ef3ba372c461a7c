"""Our own prompt for tools, which serves a template that ignores them. It asks for calls in the Hermes format."""

from itertools import groupby

from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat.functions import to_json
from vsgl.tokenizer_proc.chat.tool_calls_hermes import CALL, END_CALL, json_text

INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

Most questions need no tool: answer those yourself, in plain words. Only when a tool's description fits the question, \
call it in exactly this format:
{example}
Once you have the results, answer in plain words."""
LEFT_OUT = ("type", "title", "name", "description", "properties", "$schema")  # Of the top of a function's schema.


def write_tools_into_messages(messages: list[JsonObject], tools: list[JsonObject]) -> list[JsonObject]:
    """Write the tools into the system message, the calls into the assistant's text, and their results as the user's."""
    written = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += map(_with_calls_as_text, group)
    if not tools:
        return written
    system = [written.pop(0)["content"]] if written[0]["role"] == "system" else []
    example = _write_call("function_name", {"parameter": "value"})
    instructions = INSTRUCTIONS.format(
        tools=to_json([_shaped_as_a_call(tool["function"]) for tool in tools]), example=example
    )
    return [{"role": "system", "content": "\n\n".join([*system, instructions])}, *written]


def _shaped_as_a_call(function: JsonObject) -> JsonObject:
    """A small model copies the shape that it is shown. Given a plain schema, it wraps its arguments in "properties"."""
    schema = function.get("parameters") or {}
    rules = {keyword: value for keyword, value in schema.items() if keyword not in LEFT_OUT}
    described = {"name": function["name"], "description": function.get("description") or schema.get("description", "")}
    return described | {"arguments": schema.get("properties", {})} | rules


def _with_calls_as_text(message: JsonObject) -> JsonObject:
    calls = [_write_call(**call["function"]) for call in message.get("tool_calls", [])]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}


def _write_call(name: str, arguments: str | JsonObject) -> str:
    return f'{CALL}\n{{"name": {to_json(name)}, "arguments": {json_text(arguments)}}}\n{END_CALL}'
