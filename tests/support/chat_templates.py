"""Small templates of our own, each with the habits of a published one, and the published ones where they are there."""

import pytest

from support.checkpoints import AGENT_TEMPLATE, QWEN_TOKENIZER

PUBLISHED = QWEN_TOKENIZER.with_name("templates")
TOOLS_IN_SYSTEM = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
# As in Qwen3.5's, a late system message raises, and thoughts before the last real question are dropped.
XML = TOOLS_IN_SYSTEM + (
    "{% set last = namespace(question=0) %}{% for m in messages %}"
    "{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}{% set last.question = loop.index %}"
    "{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{% if m.reasoning_content and loop.index > last.question %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '' if loop.first else '\n' }}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As in Llama 3's, a message may hold only one call.
LLAMA = TOOLS_IN_SYSTEM + (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{% if not loop.first %}{{ raise_exception('one call only') }}{% endif %}"
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}<|im_end|>\n'
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HERMES = AGENT_TEMPLATE.partition("<|im_start|>assistant\n")[0]
HERMES += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# As in Mistral's, an id must have nine characters. The calls are a list of objects, or in newer ones each has its tags.
MISTRAL = TOOLS_IN_SYSTEM + (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.role == 'tool' %} {{ raise_exception('id') if m.tool_call_id | length != 9 else m.tool_call_id }}"
    "{% endif %}"
    "{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 else '' }}CALL{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MISTRAL_LIST = MISTRAL.replace(
    "CALL",
    "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (c.function | tojson)[:-1] }}"
    """, "id": "{{ c.id }}"}{{ ']' if loop.last else '' }}""",
)
MISTRAL = MISTRAL.replace(
    "CALL", "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
)

FILES = {
    QWEN_TOKENIZER / "chat_template.jinja": "hermes",
    PUBLISHED / "Qwen-Qwen2.5-7B-Instruct.jinja": "hermes",
    PUBLISHED / "Qwen3-Coder.jinja": "xml",
    PUBLISHED / "Qwen3.5-4B.jinja": "xml",
    PUBLISHED / "meta-llama-Llama-3.1-8B-Instruct.jinja": "llama",
    PUBLISHED / "meta-llama-Llama-3.2-3B-Instruct.jinja": "llama",
}


def templates(*formats):
    """Parametrizes a test's `text` and `tool_format` with every template of these formats."""
    ours = {"hermes": HERMES, "xml": XML, "llama": LLAMA, "mistral": MISTRAL, "mistral_list": MISTRAL_LIST}
    cases = [pytest.param(text, name, id=f"our {name}") for name, text in ours.items()]
    for path, name in FILES.items():
        absent = pytest.mark.skipif(not path.exists(), reason="needs the published templates")
        cases.append(pytest.param(path.exists() and path.read_text(), name, id=path.stem, marks=absent))
    return pytest.mark.parametrize(
        ("text", "tool_format"), [case for case in cases if case.values[1] in (formats or ours)]
    )
