"""The pieces that grammars are written from, in llguidance's dialect of Lark.

Each piece that comes from a request is compiled alone first, so that an error can name the field that it came from.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from llguidance import LLMatcher, regex_to_lark

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.grammars.gbnf import gbnf_to_lark, is_gbnf
from vsgl.tokenizer_proc.jobs import stop_if_abandoned

MAX_GRAMMAR_CHARACTERS = 200_000
MAX_PATTERN_CHARACTERS = 10_000  # A pattern's cost in the worker can grow with the square of its length.
JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
# Strings and comments are matched only to be skipped, since they may hold slashes.
STRING_COMMENT_OR_PATTERN = re.compile(r'"(?:[^"\\\n]|\\.)*"?|(?://|#).*|/((?:[^/\\]|\\.)*)/?')
WHITESPACE = r"[ \n]{1,20}"  # This is enough to indent. With no bound, a model that is unsure can write it for ever.


class Piece(NamedTuple):
    text: str
    rules: Sequence[str] = ()  # The named rules that the text refers to.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def tag(text: str, tag_ids: dict[str, int]) -> str:
    """A tag such as `<think>`: its own token if the tokenizer has one, and otherwise its text."""
    return f"<[{tag_ids[text]}]>" if text in tag_ids else literal(text)


def regex(pattern: str) -> str:
    _check_length("regex", pattern, MAX_PATTERN_CHARACTERS)
    trailing_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if trailing_backslashes % 2:  # llguidance would drop the last one silently.
        raise InvalidRequestError("regex ends with a lone backslash")
    if not pattern:
        return '""'
    return validated("regex", f"/{regex_to_lark(pattern, 'dw')}/")  # "dw" limits \d and \w to ASCII.


def json_schema(name: str, schema: JsonObject, lenient: bool = False) -> str:
    """If `lenient`, llguidance skips the keywords that it does not implement."""
    # Without the last option, a model that has begun "\u00e9" could end it only as a control character.
    options = {"whitespace_pattern": WHITESPACE, "lenient": lenient, "json_allow_general_unicode_escapes": True}
    text = schema_text(name, {**schema, "x-guidance": options})
    longest_string = max(JSON_STRING.findall(text), key=len)  # Any string in a schema may be a pattern.
    _check_length(f"a string in {name}", longest_string, MAX_PATTERN_CHARACTERS)
    return validated(name, f" %json {text}")


def schema_text(name: str, schema: JsonObject) -> str:
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}") from None
    _check_length(name, text, MAX_GRAMMAR_CHARACTERS)
    return text


def grammar(text: str) -> str:
    """A request's own grammar, in Lark or in GBNF."""
    _check_length("grammar", text, MAX_GRAMMAR_CHARACTERS)
    rules = gbnf_to_lark(text) if is_gbnf(text) else text
    rules = rules.replace("\x7f", r"\u007f")  # JSON leaves this control character as it is, and llguidance refuses it.
    longest_pattern = max(STRING_COMMENT_OR_PATTERN.findall(rules), key=len, default="")
    _check_length("a regex in grammar", longest_pattern, MAX_PATTERN_CHARACTERS)
    _validate("grammar", rules)  # The rules are checked alone, where a stray brace cannot close the nesting.
    return nested(rules)


def nested(rules: str) -> str:
    """A whole grammar as one piece. Its names and its `%ignore` do not reach the grammar around it."""
    return f"%lark {{\n{rules}\n}}"


def validated(name: str, piece: str) -> str:
    """Return the piece if llguidance can enforce it, and otherwise raise an error that calls it `name`."""
    _check_length(name, piece, MAX_GRAMMAR_CHARACTERS)
    _validate(name, f"start: {piece}")
    return piece


def _validate(name: str, rules: str) -> None:
    stop_if_abandoned()
    # The first line keeps llguidance from taking rules that start with a brace for its own JSON format.
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"%llguidance {{}}\n{rules}")
    if failed:
        # Drop llguidance's excerpt of the grammar and its line numbers, since the user did not write that text.
        lines = [line.strip() for line in messages[0].splitlines() if not re.match(r"\s*(\d*\s*\||\^|$)", line)]
        reason = re.sub(r"^(at )?(\d+\(\d+\): )+", "", " ".join(f"{line:.150}" for line in lines))
        raise InvalidRequestError(f"{name} cannot be enforced: {reason:.400}")


def _check_length(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise InvalidRequestError(f"{name} has {len(text):,} characters, and the limit is {limit:,}")
