"""A request's own grammar, in GBNF or in Lark."""

import re
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from vsgl import InvalidRequestError
from vsgl.tokenizer_proc.grammars import lark

BYTES = LLTokenizer("byte")
JSON = r"""
# A comment may hold "quotes" and ::= too.
root   ::= value
value  ::= array | string | [0-9]+ ws
array  ::=
  "[" ws (
    value ("," ws value)*
  )? "]" ws
string ::= "\"" ( [^"\\\x7F\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}) )* "\"" ws
ws     ::= | " " | "\n" [ \t]{0,20}
"""


def allowed(grammar, texts):
    start = LLMatcher(BYTES, f'start: "<" {lark.grammar(grammar)}', log_level=0)
    assert start.consume_token(ord("<"))
    matchers = {text: start.deep_copy() for text in texts}
    return [text for text, one in matchers.items() if all(map(one.consume_token, text.encode())) and one.is_accepting()]


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= x y\nx ::= "a"+\ny ::= "a" "b"', "a+ab"),
        ('root ::= "a" "b-" | "abb"', "ab-|abb"),
        ('root ::= "a"\n  | "b"\n  |', "a|b|"),
        ('root ::= start 1-st\nstart ::= "a"{2}\n1-st ::= "b"{ 1, } "-"{0}', "a{2}b+"),
        ('root ::= ("a" | ) "b"+? .', "a?b*."),
        ("root ::= [-a] [a-] [^a-b]? [a-b-]?", "[-a][a-][^a-b]?[a-b-]?"),
    ],
)
def test_gbnf_allows_what_the_same_regex_matches(grammar, pattern):
    texts = ["".join(letters) for length in range(5) for letters in product("ab-\n", repeat=length)]
    assert allowed(grammar, texts) == [text for text in texts if re.fullmatch(pattern, text, re.DOTALL)]


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (JSON, ['[1, ["a\\n", []]]', '"é"'], ["[1,]", '"\n"']),
        (r'root ::= "\u00e9\[\U0001F600#\n" [\u0041\-\]/&~]+', ["é[😀#\nA-]/&~"], ["é[😀#\nB"]),
        (r'root ::= "a\x7F"', ["a\x7f"], ["a"]),
        ('root ::= "(" root ")" | ""', ["", "(())"], ["(()"]),
        ('%import common.INT\n?start: INT ("+" INT)* // A "sum.\n%ignore " "', ["1 + 22"], ["1 +"]),
        ('%llguidance {}\nstart: "::=" THOUGHT\nTHOUGHT: /[a-z}]/', ["::=}"], ["::="]),
    ],
    ids=["json", "escapes", "delete", "recursion", "lark", "lark with our names"],
)
def test_a_grammar_allows_its_sentences_only(grammar, good, bad):
    assert allowed(grammar, good + bad) == good


@pytest.mark.parametrize(
    ("grammar", "named"),
    [
        ("", "cannot be enforced"),
        ("start: nowhere", "nowhere"),
        ('start: "a"\n}\nother: %lark {\nstart: "b"', "cannot be enforced"),
        ('{"grammars": [{"lark_grammar": "start: /a/"}]}', "cannot be enforced"),
        ("start: /" + "a?" * 6000 + "/", "limit is 10,000"),
        ("start: " + '"a" ' * 60_000, "limit is 200,000"),
        ('top ::= "a"', "no rule named 'root'"),
        ("root ::= other", "no rule named 'other'"),
        ('root ::= "a"\nb ::= "open', "not GBNF at line 2"),
        ('root ::= ("a"', "unclosed parenthesis in the rule 'root'"),
        ('root ::= "a")', "cannot have '\\)'"),
        ('root ::= "a" | *', "cannot have '\\*'"),
        ("root ::= " + "(" * 5000, "cannot have '\\('"),
        ('root ::= "a"' + "+" * 5000, "cannot have '\\+'"),
        (r"root ::= [\d]", r"escape \\d"),
        (r'root ::= "\ud83d"', r"escape \\ud83d"),
        ("root ::= [z-a]", "cannot be enforced"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_grammar_is_refused_by_name(grammar, named):
    with pytest.raises(InvalidRequestError, match=f"grammar .*{named}"):
        lark.grammar(grammar)
