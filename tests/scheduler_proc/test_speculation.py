"""How many drafts the scheduler asks for, and from which proposer. `test_scheduler.py` has the invariants."""

from array import array
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.simulation import VOCABULARY, Simulation, answer_alone, text
from vsgl.protocol.messages import PLACEHOLDER, Sampling, Submit
from vsgl.scheduler_proc.proposers import NGRAMS, PromptLookup
from vsgl.scheduler_proc.speculation import CATCH_UP_TOKENS


def machine(ridge_point, draft_share=0.05):
    """The seconds of a step, where so many tokens take as long in arithmetic as the weights take to read."""

    def seconds(step):
        return 0.01 * max(1, sum(len(row.tokens) for row in step.rows) / ridge_point)

    return seconds, lambda step: 0.01 * draft_share * step.draft_passes


def drafts_per_step(simulation, steps, seconds, draft_seconds):
    simulation.draft_seconds = draft_seconds
    rows = [simulation.step(seconds).rows for _ in range(steps)]
    return [sum(len(row.tokens) - 1 for row in one if row.kind == "verify") for one in rows]


def with_draft_model(right=1.0, requests=1, prompt=5, **settings):
    simulation = Simulation(1000, max_drafts=7, draft_model="small", **settings)
    simulation.right_drafts = right
    for name in range(requests):
        simulation.submit(text(name, prompt), max_tokens=900)
    return simulation


@given(tokens=st.lists(st.sampled_from([0, 1, 256, 0xD800, 150_000]), min_size=1, max_size=60), limit=st.integers(0, 9))
def test_lookup_drafts_what_followed_the_longest_and_latest_match(tokens, limit):
    matches = [
        (length, end)
        for length in NGRAMS
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    expected = list(tokens)
    for index in range(limit if matches else 0):
        expected.append(expected[max(matches)[1] + index])
    growing = array("i", tokens[:1])
    lookup = PromptLookup(growing)
    lookup.propose(limit)
    growing.extend(tokens[1:])
    assert lookup.propose(limit).drafts == expected[len(tokens) :]


def test_good_drafts_go_up_to_the_cap_while_rows_are_cheap():
    simulation = with_draft_model()
    drafts = drafts_per_step(simulation, 30, *machine(20))[10:]
    assert drafts.count(7) >= 15 and min(drafts) >= 6  # One step in four may try fewer, to learn what they cost.
    assert simulation.accepted == simulation.drafted > 150


@pytest.mark.parametrize(
    ("right", "costs"),
    [(0.0, machine(6)), (0.8, machine(1)), (0.8, machine(20, draft_share=1.5))],
    ids=["the drafts are wrong", "a row costs a whole step", "the draft model is slow"],
)
def test_drafts_that_do_not_pay_cost_a_few_percent(right, costs):
    def seconds_per_token(simulation):
        drafts_per_step(simulation, 40, *costs)
        steps, before = [], len(simulation.outputs[0])
        while len(simulation.outputs[0]) < before + 300:
            steps.append(simulation.step(costs[0]))
        return sum(cost(step) for step in steps for cost in costs) / (len(simulation.outputs[0]) - before)

    assert seconds_per_token(with_draft_model(right)) < 1.05 * 0.01


def test_drafting_comes_back_when_it_pays_again():
    simulation = with_draft_model(right=0.0)
    drafts_per_step(simulation, 100, *machine(1, draft_share=1.5))
    simulation.right_drafts = 1.0
    while drafts_per_step(simulation, 1, *machine(20)) != [7]:
        assert len(simulation.outputs[0]) < 600


def test_the_count_is_near_the_best_for_the_acceptance_and_the_machine():
    simulation = with_draft_model(right=0.7)
    seconds, draft_seconds = machine(4)
    counts = drafts_per_step(simulation, 200, seconds, draft_seconds)

    def speed(drafts):
        return (1 - 0.7 ** (drafts + 1)) / 0.3 / (max(1, (drafts + 1) / 4) + 0.05 * drafts)

    assert mean(map(speed, counts[20:])) > 0.9 * max(map(speed, range(8)))


def test_under_load_there_are_no_drafts_and_the_draft_model_does_not_run():
    simulation = with_draft_model(requests=32)
    steps = [simulation.step(machine(6)[0]) for _ in range(30)]
    assert not simulation.drafted and not any(step.draft_rows for step in steps)
    assert steps[-1].is_planned_ahead


def test_the_draft_model_catches_up_in_chunks_and_its_kv_is_cached_too():
    simulation = with_draft_model(prompt=200, max_concurrent=1)
    steps = [simulation.step() for _ in range(6)]
    assert [len(row.tokens) for step in steps for row in step.draft_rows][:4] == [CATCH_UP_TOKENS] * 3 + [12]
    assert [step.rows[0].kind for step in steps] == ["prefill", "decode", "decode", "decode", "verify", "verify"]
    simulation.abort(0)
    simulation.submit(text(0, 195) + text(1, 3), max_tokens=9)
    _, second = simulation.step(), simulation.step()
    assert (second.draft_rows[0].start, second.rows[0].kind) == (192, "verify")
    simulation.finish()


def test_the_draft_model_does_not_start_on_a_prompt_that_it_cannot_catch_up_on():
    simulation = Simulation(100, max_drafts=7, draft_model="small")
    simulation.submit(text(0, 1000), max_tokens=20)
    assert not any(step.draft_rows for step in iter(simulation.step, None))


def test_the_draft_model_catches_up_on_a_shared_prefix_about_once():
    simulation = Simulation(1000, max_drafts=7, draft_model="small")
    for name in (1, 2):
        simulation.submit(text(0, 640) + text(name, 3), max_tokens=200)
    steps = [simulation.step(machine(20)[0]) for _ in range(30)]
    assert sum(len(row.tokens) for step in steps for row in step.draft_rows if row.start < 640) < 1.1 * 640
    assert {row.id for step in steps for row in step.rows if row.kind == "verify"} == {0, 1}


def test_a_draft_model_that_runs_out_of_memory_fails_no_request():
    simulation = Simulation(100, max_drafts=7, draft_model="small", chunked_prefill_size=32)
    simulation.memory = 40
    simulation.submit(text(0, 100), max_tokens=30)
    simulation.finish()
    assert simulation.preemptions == 1 and len(simulation.outputs[0]) == 30


@pytest.mark.parametrize("slow_step", range(1, 8))
def test_one_slow_step_does_not_stop_the_drafting(slow_step):
    simulation = with_draft_model(right=0.7)
    seconds, draft_seconds = machine(8)
    drafts_per_step(simulation, slow_step, seconds, draft_seconds)
    drafts_per_step(simulation, 1, 0.2, draft_seconds)
    assert mean(drafts_per_step(simulation, 40, seconds, draft_seconds)) > 2


def test_a_long_match_goes_before_the_draft_model(monkeypatch):
    monkeypatch.setattr("support.simulation.choose", lambda tokens, _digest: (tokens[-1] + 1) % VOCABULARY)
    simulation = Simulation(100, max_drafts=7, draft_model="small")
    simulation.submit(list(range(VOCABULARY)) * 2, max_tokens=50)
    steps = [simulation.step() for _ in range(4)]
    assert not any(step.draft_rows or PLACEHOLDER in step.rows[0].tokens for step in steps)
    assert simulation.accepted == simulation.drafted == 21
    simulation.finish()


@pytest.mark.parametrize(("max_tokens", "budget", "longest"), [(4, 100, 4), (50, 3, 3), (50, 1, 1)])
def test_drafts_stay_within_max_tokens_and_the_token_budget(max_tokens, budget, longest):
    simulation = Simulation(100, max_drafts=7, draft_model="small", chunked_prefill_size=budget)
    simulation.submit([5], max_tokens)
    steps = iter(simulation.step, None)
    assert max(len(row.tokens) for step in steps for row in step.rows) == longest
    assert simulation.outputs[0] == answer_alone(Submit(0, [5], Sampling(max_tokens, VOCABULARY)))
