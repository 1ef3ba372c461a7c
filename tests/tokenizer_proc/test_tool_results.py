import pytest
from hypothesis import given
from hypothesis import strategies as st

from vsgl.tokenizer_proc.chat.tool_results import NO_RESULT, in_order_of_calls

USER = {"role": "user", "content": "user"}


def calling(*ids):
    calls = [{"id": one, "function": {"name": f"f{place}"}} for place, one in enumerate(ids)]
    return {"role": "assistant", "content": "calls", "tool_calls": calls}


def result(call_id, content=None, **more):
    return {"role": "tool", "tool_call_id": call_id, "content": content or call_id, **more}


@given(st.permutations([*map(result, "abcd"), USER]))
def test_results_follow_their_calls_in_whatever_order_they_come(later):
    ordered = in_order_of_calls([calling(*"abc"), calling("d"), *later])
    assert ordered == [calling(*"abc"), *map(result, "abc"), calling("d"), result("d"), USER]


@pytest.mark.parametrize(
    ("messages", "contents"),
    [
        ([calling(*"abc"), result("b")], ["calls", NO_RESULT, "b"]),
        ([calling(*"ab"), result("b"), result("?"), result("!")], ["calls", "?", "b", "!"]),
        ([calling(*"ab"), result("a", "1"), result("b"), result("a", "2")], ["calls", "1\n2", "b"]),
        ([calling(*"aa"), result("a", "1"), result("a", "2")], ["calls", "1", "2"]),
        ([calling(None, ""), result(None, "1", name="f1"), result("", "0", name="f0")], ["calls", "0", "1"]),
        ([calling("a"), result("a", "1"), calling("a"), result("a", "2")], ["calls", "1", "calls", "2"]),
        ([calling("a"), result("a", "1"), calling("b"), result("a", "2")], ["calls", "1", "calls", "2"]),
        ([result("a"), USER, result("b")], ["a", "user", "b"]),
    ],
    ids=["a gap", "unknown ids", "in pieces", "one id", "by name", "an id again", "a wrong id", "no call"],
)
def test_no_result_is_lost_or_given_to_another_call(messages, contents):
    assert [message["content"] for message in in_order_of_calls(messages)] == contents
