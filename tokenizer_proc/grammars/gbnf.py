"""Translating a grammar from GBNF, which llama.cpp, vLLM and SGLang take, into llguidance's Lark.

    root ::= "yes" | "no" ", " [a-z]+

The two have the same operators, so this goes token by token. llguidance has a converter too, but it garbles escapes
such as `\\u00e9`, and its grammars can lose sentences, because a lexer takes the longest match and never backs out.
Here each rule that is not recursive, the root included, becomes a terminal. A grammar with no recursion is then one
regular expression, which is exact.
"""

import json
import re
from collections import defaultdict

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import abbreviate

FIRST_RULE = re.compile(r"(?:\s|#.*)*+[\w-]++\s*+::=")
TOKEN = re.compile(
    r"""(?P<space>\s+|\#.*)
    | (?P<rule>[\w-]++)\s*+::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<characters>(?:[^]\\]|\\.)*+)]
    | (?P<repeat>[*+?]|\{\s*+\d++\s*+(?:,\s*+\d*+\s*+)?})
    | (?P<operator>[()|.])""",
    re.VERBOSE,
)
CHARACTER = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)|.", re.DOTALL)
CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
MAX_NESTING = 32  # llguidance refuses parentheses that are deeper than this anyway.

Token = tuple[str, str]  # The name of its group in `TOKEN`, and its text.


def is_gbnf(text: str) -> bool:
    return FIRST_RULE.match(text) is not None


def gbnf_to_lark(text: str) -> str:
    rules = _read_rules(text)
    uses = {name: {text for kind, text in tokens if kind == "name"} for name, tokens in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise InvalidRequestError(f"grammar has no rule named {abbreviate(min(missing))}")
    # Lark's terminals have names in upper case. Numbers avoid the other differences in what a name may be.
    terminals = _not_recursive(uses)
    names = {name: f"{'T' if name in terminals else 'r'}{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {_expression(name, tokens, names)}" for name, tokens in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(text: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    tokens: list[Token] = []
    position = 0
    while position < len(text):
        match = TOKEN.match(text, position)
        if not match or not match.lastgroup:
            line = text.count("\n", 0, position) + 1
            raise InvalidRequestError(f"grammar is not GBNF at line {line}: {abbreviate(text[position:][:20])}")
        if match.lastgroup == "rule":
            tokens = rules[match["rule"]] = []
        elif match.lastgroup != "space":
            tokens.append((match.lastgroup, match[match.lastgroup]))
        position = match.end()
    return rules


def _not_recursive(uses: dict[str, set[str]]) -> set[str]:
    """The rules from which no cycle can be reached. This is a topological sort."""
    users = defaultdict(list)
    for name, used in uses.items():
        for other in used:
            users[other].append(name)
    waiting_for = {name: len(used) for name, used in uses.items()}
    found = [name for name, count in waiting_for.items() if not count]
    for name in found:  # The list grows as it is walked.
        for user in users[name]:
            waiting_for[user] -= 1
            if not waiting_for[user]:
                found.append(user)
    return set(found)


def _expression(rule: str, tokens: list[Token], names: dict[str, str]) -> str:
    groups: list[list[str]] = [[]]  # The items of each parenthesis that is open.
    for kind, text in tokens:
        items = groups[-1]
        match kind, text:
            case "name", _:
                items.append(names[text])
            case "literal", _:
                items.append(json.dumps("".join(map(_character, CHARACTER.finditer(text))), ensure_ascii=False))
            case "characters", _:
                items.append(_character_class(text))
            case _, ".":
                items.append("/(?s:.)/")
            case _, "|":
                items.append("|")
            case _, "(" if len(groups) < MAX_NESTING:
                groups.append([])
            case _, ")" if len(groups) > 1:
                groups[-2].append(f"({_alternatives(items)})")
                groups.pop()
            case "repeat", _ if items and not items[-1].startswith(("|", "(" * MAX_NESTING)):
                items[-1] = _repeated(items[-1], "".join(text.split()))
            case _:
                raise InvalidRequestError(f"grammar cannot have {text!a:.20} there, in the rule {abbreviate(rule)}")
    if len(groups) > 1:
        raise InvalidRequestError(f"grammar has an unclosed parenthesis in the rule {abbreviate(rule)}")
    return _alternatives(groups[0])


def _alternatives(items: list[str]) -> str:
    """Join the items, and spell each empty alternative as an empty string."""
    spelt = []
    previous = "|"
    for item in [*items, "|"]:
        if item == previous == "|":
            spelt.append('""')
        spelt.append(item)
        previous = item
    return " ".join(spelt[:-1])


def _repeated(item: str, repeat: str) -> str:
    if repeat in ("{0}", "{0,0}"):  # Lark refuses these.
        return '""'
    return f"({item}){repeat}" if item[-1] in "*+?}" else item + repeat


def _character_class(text: str) -> str:
    """Each character is given by its number, since a regex gives meanings to more of them than GBNF does."""
    negated = "^" if text.startswith("^") else ""
    matches = list(CHARACTER.finditer(text.removeprefix("^")))
    spelt = ""
    can_start_a_range = False
    for index, match in enumerate(matches):
        is_dash = match[0] == "-" and can_start_a_range and index < len(matches) - 1
        can_start_a_range = not is_dash and not spelt.endswith("-")
        spelt += "-" if is_dash else f"\\x{{{ord(_character(match)):x}}}"
    return f"/[{negated}{spelt}]/"


def _character(match: re.Match[str]) -> str:
    escape = match[1]
    if escape is None:
        return match[0]
    if len(escape) > 1 and not 0xD800 <= (code := int(escape[1:], 16)) < 0xE000:
        return chr(code)
    if escape.isalnum() and escape not in CONTROLS:
        raise InvalidRequestError(f"grammar has the escape \\{escape}, which GBNF does not know")
    return CONTROLS.get(escape, escape)
