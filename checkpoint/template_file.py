"""Reading what `--chat-template` names, in each of the forms in which people come by a template.

Any text is valid Jinja, so a wrong form would not fail. It would become the prompt.
"""

import json
import os
import re
from contextlib import suppress

from jinja2 import Environment, TemplateSyntaxError

from vsgl.protocol.errors import ModelLoadError

MAX_BYTES = 2**24  # A tokenizer_config.json with many added tokens has a few MB.
JINJA_TAG = re.compile(r"\{[{%]")
HTML_PAGE = re.compile(r"\s*<(!doctype\s+html|html[\s>])", re.IGNORECASE)
JSON_OBJECT = re.compile(r'\s*\{\s*"')
WAY_OUT = (
    "give the path of a Jinja file, a chat_template.json or a tokenizer_config.json, "
    "or leave the flag out to use the model's own template"
)


def read_template(path: str) -> str:
    """The Jinja text of a file. As at vLLM, `path` may also be the template itself."""
    try:
        text = path if JINJA_TAG.search(path) and not os.path.exists(path) else _read_text(path)
        if HTML_PAGE.match(text):
            raise ValueError("it is a web page; download the raw file in place of the page that shows it")
        template = _unwrap(text)
        if not template.strip():
            raise ValueError(f"it is empty; {WAY_OUT}")
        template.encode()  # JSON can spell half of a character, which no file can hold.
    except (ValueError, RecursionError) as error:
        raise ModelLoadError(f"--chat-template {path:.200}: {error}") from None
    return template


def _read_text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{error.strerror}. vsgl has no templates by name, so {WAY_OUT}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES:,} bytes; {WAY_OUT}")
    try:
        return data.decode(json.detect_encoding(data))  # This drops a BOM, and reads the UTF-16 that Windows writes.
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not text ({error}); save it as UTF-8") from None


def _unwrap(text: str) -> str:
    """Take the template out of a JSON file, or out of a piece of one that was pasted."""
    line = text.strip().removesuffix(",")
    # A piece may be a value with or without its key. A newline that is not escaped is forgiven.
    for candidate in (line, f"{{{line}}}" if line.startswith('"chat_template"') else ""):
        with suppress(json.JSONDecodeError):
            return _from_json(json.loads(candidate, strict=False))
    if JSON_OBJECT.match(text):
        try:
            json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"it begins as JSON does, but is not valid: {error}") from None
    if not _has_json_escapes(line):
        return text
    try:
        return str(json.loads('"' + text.strip("\r\n") + '"'))
    except json.JSONDecodeError:
        raise ValueError(
            r"it has escapes such as \n outside Jinja's strings, as if it were copied out of a JSON file; "
            "give that JSON file, or write the characters that the escapes stand for"
        ) from None


def _from_json(value: object) -> str:
    match value:
        case str():
            return value
        case {"chat_template": inner}:
            return _from_json(inner)
        case list():
            return _from_json({str(one.get("name")): one.get("template") for one in value if isinstance(one, dict)})
        case {"default": str(default), "tool_use": str(tool_use)}:
            return _choosing_by_tools(default, tool_use)
        case {"default": str(default)}:
            return default
    raise ValueError(f"it is JSON with no chat_template, or with none that is named default; {WAY_OUT}")


def _choosing_by_tools(default: str, tool_use: str) -> str:
    """One template that chooses between two named ones as transformers does.

    Jinja drops a template's last newline, and transformers has it drop the newline after a tag.
    """
    default, tool_use = (re.sub(r"\r?\n\Z", "", text) for text in (default, tool_use))
    return "{% if tools is not none %}\n" + tool_use + "{%+ else %}\n" + default + "{%+ endif %}"


def _has_json_escapes(text: str) -> bool:
    r"""Whether the text is still escaped as it was in a JSON string. A sound template has \n in its strings too."""
    is_one_line = "\n" not in text
    try:
        tokens = list(Environment().lex(text))
    except TemplateSyntaxError as error:
        return str(error.message).startswith(r"unexpected char '\\'")
    prose = [value for _, kind, value in tokens if kind == "data"]
    if not is_one_line:  # A template's prose may speak of \n, but not right beside a tag.
        return any(value.startswith(r"\n") or value.endswith(r"\n") for value in prose)
    escapes = set(re.findall(r"\\.n?", text))
    return any(r"\n" in value for value in prose) or (r"\\n" in escapes and not any(e[1] == "n" for e in escapes))
