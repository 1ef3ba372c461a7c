import pytest

from vsgl.protocol.messages import ThinkingBudget
from vsgl.worker_proc.thinking import Thought


def written(wanted, budget, is_open=False):
    """What a model whose tokens are bytes writes, if it wants to write this."""
    thought = Thought(ThinkingBudget(budget, tuple(b"</t>!"), is_open, ("<t>", "</t>")), bytes)
    output = []
    while wanted:
        if (token := thought.forced_token) is None:
            token, *wanted = wanted
        thought.append(token)
        output.append(token)
    return bytes(output)


@pytest.mark.parametrize(
    ("wanted", "is_open", "expected"),
    [
        (b" \n<t>abcdefg", False, b" \n<t>abcdef</t>!g"),
        (b"abcdefg", True, b"abcdef</t>!g"),
        (b"<t>a</t>bcdefg", False, b"<t>a</t>bcdefg"),
        (b"<a<t>abcdefg", False, b"<a<t>abcdefg"),
    ],
)
def test_tags_of_several_tokens_are_followed_and_forced(wanted, is_open, expected):
    assert written(wanted, 6, is_open) == expected


def test_any_of_several_tags_closes_a_thought():
    thought = Thought(ThinkingBudget(8, tuple(b"</t>"), True, ("<t>", "</t>", "<call>")), bytes)
    for token in b"a<call>bcdefg":
        assert thought.forced_token is None
        thought.append(token)
