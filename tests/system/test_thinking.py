"""The thinking budget, and stop strings beside a thought."""

import os
import signal

import pytest

from support.agents import SCHEMA, Weather, saying
from support.checkpoints import END_THINK, IM_END, THINK
from support.servers import KEY
from vsgl import SamplingParams
from vsgl.protocol.outputs import join

QUESTION = [{"role": "user", "content": "hello world"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
OPENED = {"chat_template_kwargs": {"opening": "<think>\n"}}
ENDLESS = {"seed": 0, "logit_bias": {END_THINK: -100}}  # Left alone, it never closes a thought.
LETTER = 70


def thought_tokens(ids):
    return ids.index(END_THINK) - (ids[0] == THINK)


def test_at_the_cap_the_thought_is_closed_and_the_answer_is_the_one_that_follows_it(agent):
    client = agent.client
    greedy = {"temperature": 0, "logit_bias": {END_THINK: -100}, "ignore_eos": True}
    free = client.chat(QUESTION, SamplingParams(max_tokens=9, **greedy), **OPENED)
    (capped,) = client.chat(QUESTION, SamplingParams(max_tokens=30, thinking_budget=10, **greedy), **OPENED).outputs
    closed = free.outputs[0].token_ids + client.tokenize("\n</think>\n\n")
    answer = client.generate(free.prompt_token_ids + closed, SamplingParams(max_tokens=30 - len(closed), **greedy))
    assert capped.token_ids == closed + answer.outputs[0].token_ids
    assert (capped.reasoning, capped.content) == (free.outputs[0].text, answer.outputs[0].text)


@pytest.mark.parametrize("text", ["<think>\nhm\n</think>\n\nyes, and so on", "no <think> thought at all, and so on"])
def test_a_thought_that_ends_in_time_and_an_answer_with_none_are_left_alone(agent, text):
    (output,) = agent.client.chat(QUESTION, SamplingParams(**saying(text)["extra_body"], thinking_budget=14)).outputs
    assert output.text == text


def test_a_thought_that_the_client_began_is_capped_and_one_in_an_earlier_turn_is_not(agent):
    params = SamplingParams(max_tokens=5, thinking_budget=3, logit_bias={LETTER: 100})
    assert agent.client.generate("<think>\nOkay", params).outputs[0].token_ids.index(END_THINK) == 3
    assert (
        agent.client.chat([{"role": "user", "content": "<think>\nOkay"}], params).outputs[0].token_ids == [LETTER] * 5
    )


def test_a_budget_of_zero_turns_thinking_off(agent):
    params = SamplingParams(max_tokens=5, thinking_budget=0, **ENDLESS)
    assert agent.client.chat(QUESTION, params).prompt.endswith("<think>\n\n</think>\n\n")
    assert agent.client.generate("<think>", params).outputs[0].text.startswith("</think>\n\n")


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_budget": 6},
        {"thinking_token_budget": 6},
        {"thinking_budget_tokens": 6},
        {"reasoning": {"max_tokens": 6}},
        {"thinking": {"type": "enabled", "budget_tokens": 6}},
    ],
    ids=str,
)
def test_every_api_takes_the_budget_under_each_name(agent, fields):
    request = fields | {"max_tokens": 12, "logit_bias": {LETTER: 100}, **OPENED}
    letter = agent.client.detokenize([LETTER])
    message = agent.chat(messages=QUESTION, **request)[1]["choices"][0]["message"]
    items = agent.call("POST", "/v1/responses", request | {"input": QUESTION})[1]["output"]
    thought, text = agent.call("POST", "/v1/messages", request | {"messages": QUESTION})[1]["content"]
    assert [message["reasoning"], message["content"]] == [letter * 5, letter * 3]
    assert (
        [item["content"][0]["text"] for item in items]
        == [thought["thinking"], text["text"]]
        == [letter * 5, letter * 3]
    )


def test_a_schema_or_a_forced_call_follows_a_capped_thought(agent):
    bias = {"seed": 0, "logit_bias": {THINK: 100, END_THINK: -100, IM_END: 100}, "n": 4, "thinking_budget": 12}
    for output in agent.client.chat(QUESTION, SamplingParams(json_schema=SCHEMA, **bias)).outputs:
        # A grammar lets the model finish a character first.
        assert Weather.model_validate_json(output.content) and 12 <= thought_tokens(output.token_ids) <= 15
    for output in agent.client.chat(QUESTION, SamplingParams(**bias), tools=TOOLS, tool_choice="required").outputs:
        assert output.reasoning and Weather.model_validate_json(output.tool_calls[0]["function"]["arguments"])


def test_the_cap_falls_on_the_same_token_with_drafts_and_across_a_recovery(agent):
    client = agent.client
    params = SamplingParams(max_tokens=900, thinking_budget=803, logit_bias={LETTER: 100})
    closing = client.tokenize("\n</think>\n\n")
    before = client.get_stats()
    stream = client.chat(QUESTION, params, stream=True, **OPENED)
    first = next(stream)
    os.kill(agent.child("worker"), signal.SIGKILL)
    assert join([first, *stream]).outputs[0].token_ids == [LETTER] * 802 + closing + [LETTER] * (98 - len(closing))
    after = client.get_stats()
    assert after.restarts > before.restarts and after.draft_tokens_accepted > before.draft_tokens_accepted


@pytest.mark.parametrize("stop", ["STOP", "\n", "<", "\n\n"])
def test_stop_strings_apply_to_the_answer_and_not_to_the_thought(agent, stop):
    said = saying(f"<think>\na{stop}b\n</think>\n\nyes{stop}no")
    with agent.openai(KEY) as official:
        choice = official.chat.completions.create(model="any", messages=QUESTION, stop=stop, **said).choices[0]
    assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == (f"a{stop}b", "yes", "stop")
    (output,) = agent.client.chat(QUESTION, SamplingParams(stop=stop, **saying(f"\t\t{stop}no")["extra_body"])).outputs
    assert output.text == "\t\t"


def test_a_thought_that_the_prompt_opened_has_no_stop_strings_either(agent):
    letter = agent.client.detokenize([LETTER])
    params = SamplingParams(stop=letter * 2, logit_bias={LETTER: 100}, thinking_budget=6)
    (output,) = agent.client.chat(QUESTION, params, **OPENED).outputs
    assert (output.reasoning, output.content, output.finish_reason) == (letter * 5, "", "stop")
