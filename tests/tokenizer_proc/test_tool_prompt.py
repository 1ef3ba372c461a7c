import json

from vsgl.tokenizer_proc.chat.tool_prompt import write_tools_into_messages


def test_a_tool_is_shown_in_the_shape_of_its_call_with_the_rest_of_its_schema():
    arguments = {"at": {"$ref": "#/$defs/Point"}}
    rules = {"required": ["at"], "$defs": {"Point": {"type": "array"}}}
    parameters = {"properties": arguments, "title": "f_args", "type": "object", **rules}
    tools = [
        {"function": {"name": "f", "description": "Moves.", "parameters": parameters}},
        {"function": {"name": "g"}},
    ]
    system, _ = write_tools_into_messages([{"role": "user", "content": "?"}], tools)
    assert json.loads(system["content"].partition("<tools>")[2].partition("</tools>")[0]) == [
        {"name": "f", "description": "Moves.", "arguments": arguments, **rules},
        {"name": "g", "description": "", "arguments": {}},
    ]
