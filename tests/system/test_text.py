from functools import reduce

import pytest

from support.checkpoints import END_OF_TEXT, IM_END, ROWS, TOKENS
from vsgl import InvalidRequestError, SamplingParams
from vsgl.protocol.outputs import join

PROMPT = [200]


def forcing(tokens, **params):
    """Makes the model say up to five different tokens in order: each loses its bias once it has been said."""
    assert len(set(tokens + PROMPT)) == len(tokens) + 1
    bias = {token: 100 - 18 * place for place, token in enumerate(tokens)}
    return SamplingParams(
        **{"max_tokens": len(tokens)} | params, logit_bias=bias, repetition_penalty=1000, temperature=0
    )


def streamed(client, params):
    deltas = list(client.stream(PROMPT, params))
    whole = client.generate(PROMPT, params).outputs[0]
    assert join(deltas).outputs == [whole]
    return [delta.outputs[0].text for delta in deltas], whole


def test_a_character_that_spans_tokens_is_streamed_whole(client, hf_tokenizer):
    tokens = hf_tokenizer.encode("a語")
    assert streamed(client, forcing(tokens))[0] == ["a", "", "", "語"]
    assert streamed(client, forcing(tokens, max_tokens=3))[0] == ["a", "", "\ufffd"]


@pytest.mark.parametrize(
    ("stop", "pieces", "reason"),
    [
        ("lo world f", ["hel", "", ""], "stop"),
        ("orl", ["hell", "o w"], "stop"),
        ("lo world!", ["hel", "", "lo world fox"], "length"),
        ("fox trot", ["hello", " world", " fox"], "length"),
    ],
)
def test_no_part_of_a_stop_string_is_streamed(client, hf_tokenizer, stop, pieces, reason):
    texts, whole = streamed(client, forcing(hf_tokenizer.encode("hello world fox"), stop=stop))
    assert (texts, whole.finish_reason) == (pieces, reason)


@pytest.mark.parametrize("eos", [IM_END, END_OF_TEXT])
def test_each_eos_id_stops_unless_ignored_or_too_early(client, hf_tokenizer, eos):
    hello, world = hf_tokenizer.encode("hello world")

    def run(**params):
        output = client.generate(PROMPT, forcing([hello, eos, world], **params)).outputs[0]
        return output.token_ids, output.text, output.finish_reason

    assert run() == ([hello, eos], "hello", "stop")
    assert run(ignore_eos=True) == ([hello, eos, world], "hello world", "length")
    assert run(min_tokens=2) == ([hello, world, eos], "hello world", "stop")
    assert run(ignore_eos=True, stop_token_ids=[world]) == ([hello, eos, world], "hello", "stop")


def test_rows_past_the_tokenizer_are_never_sampled(client):
    spare = dict.fromkeys(range(TOKENS, ROWS), 100)
    for temperature in (0, 1):
        params = SamplingParams(max_tokens=50, logit_bias=spare, temperature=temperature, ignore_eos=True)
        assert max(client.generate("hello", params).outputs[0].token_ids) < TOKENS


def test_text_is_what_the_tokenizer_makes_of_the_tokens(client, hf_tokenizer):
    output = client.generate("héllo 🫠", SamplingParams(max_tokens=300, n=3, seed=1, ignore_eos=True))
    assert (output.prompt, output.prompt_token_ids) == ("héllo 🫠", hf_tokenizer.encode("héllo 🫠"))
    assert len({choice.text for choice in output.outputs}) == 3
    for index, choice in enumerate(output.outputs):
        assert (choice.index, choice.text) == (index, hf_tokenizer.decode(choice.token_ids, skip_special_tokens=True))


def test_chat_goes_through_the_template_with_parts_and_the_developer_role(client, hf_tokenizer):
    messages = [{"role": "developer", "content": "dog"}, {"role": "user", "content": [{"type": "text", "text": "fox"}]}]
    output = client.chat(messages, SamplingParams(max_tokens=1), chat_template_kwargs={"opening": "So"})
    assert (
        output.prompt == "<|im_start|>system\ndog<|im_end|>\n<|im_start|>user\nfox<|im_end|>\n<|im_start|>assistant\nSo"
    )
    assert output.prompt_token_ids == hf_tokenizer.encode(output.prompt)


@pytest.mark.parametrize(
    ("messages", "named"),
    [
        ([], "messages is empty"),
        ("hello", "messages"),
        ([{"role": "user", "content": reduce(lambda inner, _: [inner], range(400), [])}], "only text"),
        ([{"role": "king", "content": "x"}], "king"),
        ([{"role": "user"}], r"messages\[0\].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
        ([{"role": "user", "content": "\ud83d"}], "surrogate"),
    ],
)
def test_bad_messages_are_refused(client, messages, named):
    with pytest.raises(InvalidRequestError, match=named):
        client.chat(messages)
