"""Tokenizers and small templates of our own in the formats of gpt-oss and Gemma, with the published ones' habits."""

from support.checkpoints import copy_checkpoint, make_tokenizer

HARMONY_TOKENS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
# It has no late system message, shows one call of a message, and keeps thoughts only until an answer follows.
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>"
    "{% if messages[0].role == 'system' %}<|start|>developer<|message|>{{ messages[0].content }}<|end|>{% endif %}"
    "{% for t in tools or [] %}<|start|>developer<|message|>{{ t.function.name + ' ' + t.function.description }}"
    "{% for p in ((t.function.parameters or {}).properties or {}).values() if p.enum and p.default is defined %}"
    "{{ ' default: ' + p.default }}{% endfor %}"
    "{% for k, p in ((t.function.parameters or {}).properties or {}).items() %}"
    "{{ '\n// ' + p.description if p.description else '' }}\n{{ k }}: "
    "{{ p.enum | tojson if p.enum and p.type == 'string' else p.type or 'any' }}{% endfor %}<|end|>{% endfor %}"
    "{% for m in messages %}{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking else '' }}"
    "{% set answers = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
    "{% if (m.content or m.thinking) and not answers | list %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ loop.previtem.tool_calls[0].function.name }} to=assistant"
    "<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

# As in a GGUF file, only the first two are marked as special.
GEMMA_TOKENS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
GEMMA_TOKENS += ["<|tool_response>", "<tool_response|>"]
# Results stand inside the model's turn, and a message's text follows them. Arguments as text go inside the braces.
GEMMA = (
    "{% macro members(d) %}{% for k, v in d | dictsort %}{{ k }}:{{ value(v) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}{% endmacro %}"
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is boolean %}{{ v | tojson }}'
    "{% elif v is mapping %}{{ '{' + members(v) + '}' }}{% elif v is sequence %}"
    "[{% for one in v %}{{ value(one) }}{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v }}{% endif %}"
    "{% endmacro %}"
    "{% macro parameters(d) %}{% for k, p in d | dictsort if k not in ['description', 'type', 'required'] %}"
    "{{ k }}:{ {{- p.description }}{% if p.type == 'string' and p.enum %}enum:{{ value(p.enum) }}{% endif %}"
    "{% if p.type == 'array' and p['items'] is mapping %}{{ parameters({'items': p['items']}) }}{% endif %}"
    "{% if p.nullable %}nullable:true,{% endif %}"
    "{% if p.type == 'object' %}{{ parameters(p.properties if p.properties is mapping else p) }}{% endif %}"
    "type:{{ value(p.type | upper) }}}{% endfor %}{% endmacro %}"
    "{% if tools %}<|turn>system\n{% for t in tools %}declaration:{{ t.function.name }}{{ t.function.description }}"
    "{{ parameters((t.function.parameters or {}).properties or {}) }}{% endfor %}<turn|>\n{% endif %}"
    "{% for m in messages if m.role != 'tool' %}"
    "{% if loop.first or m.role != 'assistant' or loop.previtem.role != 'assistant' %}"
    "<|turn>{{ m.role | replace('assistant', 'model') }}\n{% endif %}"
    "{% if m.reasoning_content and m.tool_calls %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}{% set a = c.function.arguments %}<|tool_call>call:{{ c.function.name }}"
    "{{ '{' + (a if a is string else members(a)) + '}' }}<tool_call|>{% endfor %}"
    "{% for r in m.tool_responses %}<|tool_response>response:{{ r.name + value({'value': r.response}) }}"
    "<tool_response|>{% endfor %}{{ m.content }}{% if m.content or not m.tool_calls %}<turn|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt and not messages[-1].tool_calls %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
# The first version opens a turn for every message, even after a result.
EARLY_GEMMA = GEMMA.replace("{% if loop.first or ", "{% if true or ")

GEMMA_3_TOKENS = ["<start_of_turn>", "<end_of_turn>"]
# It knows no tools, writes the system's message into the first question, and wants the two roles to alternate.
GEMMA_3 = (
    "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages[1 if system else 0:] %}"
    "{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index is odd) else '' }}"
    "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n{{ system if loop.first else '' }}"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def with_template(source, folder, template):
    """A copy of a checkpoint with this template, and with a tokenizer that has the tokens of its format."""
    tokenizer = make_tokenizer()
    if "<|turn>" in template:
        tokenizer.add_tokens(GEMMA_TOKENS[:2], special_tokens=True)
        tokenizer.add_tokens(GEMMA_TOKENS[2:])
    else:
        tokenizer.add_tokens(HARMONY_TOKENS if "<|start|>" in template else GEMMA_3_TOKENS, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(copy_checkpoint(source, folder))
    return folder
