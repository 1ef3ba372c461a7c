"""Each form of a template must render what transformers renders from the template itself."""

import json

import pytest

from support.checkpoints import make_tokenizer
from vsgl import ModelLoadError
from vsgl.checkpoint import template_file
from vsgl.checkpoint.template_file import read_template

MESSAGES = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
TEMPLATES = [
    "{% for m in messages %}\n<é>{{ m.role }}\n{{ m.content }}\n{% endfor %}\n",
    '{%- for m in messages %}\n    {{- m.role + "\\n" + m.content }}\n{%- endfor %}',
    "{% for m in messages %}{{ m.role + '\\n' + m.content }}{% endfor %}",
    "{% for m in messages %}{{ m.role + '\n' + m.content }}{% endfor %}",
    "{% for m in messages %}{{ m.content | replace('\\n', '\\\\n') }}\n{% endfor %}",
    " {{ messages[0].content }}\n ",
    "[INST] Write \\n for a newline.\n{{ messages[0].content }},",
]
FORMS = {
    "Jinja": lambda text: text.encode(),
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "from Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "a config": lambda text: json.dumps({"eos_token": "x", "chat_template": text}, indent=2).encode("utf-8-sig"),
    "named": lambda text: json.dumps({"chat_template": [{"name": "default", "template": text}]}).encode(),
    "a pasted line": lambda text: f'  "chat_template": {json.dumps(text)},\n'.encode(),
    "a pasted string": lambda text: json.dumps(text).encode(),
    "pasted escapes": lambda text: json.dumps(text)[1:-1].encode() + b"\n",
}


@pytest.fixture(scope="module")
def render():
    tokenizer = make_tokenizer()

    def render(template, tools=None):
        tokenizer.chat_template = template
        return tokenizer.apply_chat_template(MESSAGES, tools=tools, tokenize=False)

    return render


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_template_renders_the_same(tmp_path, render, form):
    for template in TEMPLATES:
        (tmp_path / "file").write_bytes(FORMS[form](template))
        assert render(read_template(str(tmp_path / "file"))) == render(template), template


def test_the_value_may_be_the_template_itself(render):
    for template in TEMPLATES:
        assert render(read_template(template)) == render(read_template(json.dumps(template)[1:-1])) == render(template)


def test_named_templates_are_chosen_as_transformers_chooses(tmp_path, render):
    tool_use = "\n{% macro name(tool) %}{{ tool.function.name }}{% endmacro %}{{ name(tools[0]) }}\n  "
    named = {"default": TEMPLATES[0] + "end\n", "tool_use": tool_use, "rag": "unused"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    (tmp_path / "file").write_text(json.dumps({"chat_template": listed}))
    for tools in (None, TOOLS):
        assert render(read_template(str(tmp_path / "file")), tools) == render(named, tools)


def test_a_template_that_is_not_jinja_is_left_for_the_tokenizer_process_to_explain():
    assert read_template("{{ $x }}") == "{{ $x }}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xff", "save it as UTF-8"),
        (b" \n", "is empty"),
        (b'{"chat_template": ""}', "is empty"),
        (b'{"chat_template": "\\ud800"}', "surrogates"),
        (b'{"eos_token": "x"}', "no chat_template"),
        (b'{"chat_template": [{"name": "rag", "template": "x"}]}', "named default"),
        (b'{"chat_template": "{{ messages', "not valid"),
        (b"\n<!DOCTYPE html><pre>{{ messages[0].content }}</pre>", "raw file"),
        (b"{% for m in messages %}\\n\n{{ m.content }}\\n{% endfor %}", "escapes"),
        (b'{{ messages[0]["content"] }}\\n', "escapes"),
        (b"x" * 101, "more than 100 bytes"),
    ],
)
def test_what_holds_no_template_is_refused_by_its_path(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(template_file, "MAX_BYTES", 100)
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(ModelLoadError, match=f"--chat-template {path}: .*{cause}"):
        read_template(str(path))


@pytest.mark.parametrize(("value", "cause"), [("chatml", "No such file"), (".", "Is a directory")])
def test_a_value_that_is_no_file_is_refused_with_what_to_give(value, cause):
    with pytest.raises(ModelLoadError, match=f"{value}: {cause}.*no templates by name.*path of a Jinja file"):
        read_template(value)
