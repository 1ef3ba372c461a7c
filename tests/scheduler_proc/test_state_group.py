"""Recurrent state in the scheduler. The simulation checks that each row starts from the state of its own tokens."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulation import STOP, VOCABULARY, Simulation, text
from vsgl.protocol.messages import PAGE_SIZE, Flush, Generation, Grammar, Layering
from vsgl.scheduler_proc.cache.state import SNAPSHOT_INTERVAL

GRAMMAR = Grammar("start: /.*/", (STOP,))


def hybrid(pages=2000, **settings):
    return Simulation(pages, **{"state_slots": 100} | settings)


def cached(simulation, prompt, max_tokens=3, turn_ends=()):
    """Run a request to its end. Returns how many of its tokens were cached, and its output."""
    request_id = simulation.submit(prompt, max_tokens, task=Generation(turn_ends=turn_ends))
    simulation.finish()
    return simulation.admissions[-1].cached_tokens, simulation.outputs[request_id]


def snapshots(simulation):
    return sorted(node.length for node in simulation.state_group.snapshots)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    pages=st.sampled_from([12, 20, 200]),
    slots=st.sampled_from([(3, 0), (5, 3), (0, 4), (12, 12), (60, 0), (60, 60)]),
    state_snapshots=st.sampled_from([0, 1, 3, 64]),
    chunked_prefill_size=st.sampled_from([1, 7, 40, 500]),
    max_drafts=st.sampled_from([0, 3, 20]),
    step_target_ms=st.sampled_from([0, 0, 1]),
    layering=st.just(Layering(9, 100)),
    more=st.sampled_from(
        [{}, {}, {"schedule_policy": "fcfs"}, {"disable_radix_cache": True}, {"max_cache_tokens": 48}]
    ),
)
def test_states_are_right_whatever_happens(seed, pages, slots, max_drafts, more, **settings):
    random = Random(seed)
    draft_model = "small" if slots[1] or seed % 2 else None
    simulation = Simulation(pages, 100, max_drafts, *slots, draft_model=draft_model, **settings | more)
    simulation.right_drafts = 0.8
    simulation.is_late = lambda: random.random() < 0.2
    texts = [[random.randrange(VOCABULARY) for _ in range(90)]]
    for _ in range(150):
        simulation.step()
        simulation.memory = 30 if random.random() < 0.02 and len(simulation.scheduler.running) > 1 else float("inf")
        action = random.random()
        if action < 0.12:
            earlier = [one.prompt + simulation.outputs[one.id] for one in simulation.submits.values()]
            prompt = random.choice(texts + earlier)[: random.randrange(1, 110)] + text(0, random.choice([0, 1, 20]))
            turn_ends = tuple(random.choices(range(len(prompt) + 1), k=2))
            task = Generation(None, random.choice([None, None, 0]), random.choice([None, None, GRAMMAR]), turn_ends)
            simulation.submit(prompt, random.randrange(1, 50), task=task, stop_ids=random.choice([[], [STOP]]))
        elif action < 0.14 and simulation.submits:
            simulation.abort(random.choice(list(simulation.submits)))
        elif action < 0.15:
            simulation.scheduler.receive(Flush())
    simulation.memory = float("inf")
    simulation.finish()


def test_a_request_that_finds_no_slot_for_the_draft_model_goes_on_without_its_drafts():
    def drafted(draft_slots):
        simulation = Simulation(200, 100, 3, 60, draft_slots, draft_model="small")
        for name in range(3):
            simulation.submit(text(name, 20), 40)
        simulation.finish()
        return simulation.drafted

    assert 0 < drafted(4) < drafted(60)


def test_snapshots_are_at_the_turns_the_intervals_and_the_ends_of_prompt_and_output():
    simulation = hybrid(chunked_prefill_size=700)
    cached(simulation, text(0, 4500), max_tokens=100, turn_ends=(100, 4490))
    assert snapshots(simulation) == [96, SNAPSHOT_INTERVAL, 2 * SNAPSHOT_INTERVAL, 4480, 4496, 4592]


def test_a_chat_whose_answers_are_rewritten_recomputes_only_what_changed():
    simulation = hybrid()
    history = text(0, 70)
    for turn in range(1, 11):
        unchanged = len(history) - 25
        history += text(turn, 33)
        hit, _ = cached(simulation, history + text(99, 6), max_tokens=40, turn_ends=(70, len(history)))
        assert turn == 1 or unchanged - PAGE_SIZE < hit <= unchanged
        history += text(50 + turn, 25)
    assert cached(simulation, text(0, 70) + text(77, 30))[0] == 64


def test_a_prompt_that_goes_on_from_an_output_hits_its_end():
    simulation = hybrid(max_drafts=7, draft_model="small")
    _, output = cached(simulation, text(0, 20), max_tokens=100)
    assert cached(simulation, text(0, 20) + output + text(1, 5))[0] == 112
    assert simulation.accepted > 50


def test_the_third_request_on_any_prefix_hits_it():
    simulation = hybrid()
    assert [cached(simulation, text(0, 205) + text(name, 60))[0] for name in (1, 2, 3, 4)] == [0, 0, 192, 192]


def test_requests_that_arrive_together_compute_their_prefix_at_most_twice():
    simulation = hybrid(chunked_prefill_size=150)
    for name in range(1, 9):
        simulation.submit(text(0, 400) + text(name, 60))
    simulation.finish()
    assert [one.cached_tokens for one in simulation.admissions][2:] == [400] * 6


def test_a_prefill_that_is_abandoned_goes_on_from_its_last_chunk():
    simulation = hybrid(chunked_prefill_size=100)
    simulation.submit(text(0, 900))
    for _ in range(3):
        simulation.step()
    simulation.abort(0)
    assert cached(simulation, text(0, 900))[0] == 288


def test_the_snapshot_that_was_used_longest_ago_goes_first():
    simulation = hybrid(state_snapshots=2)
    hits = [cached(simulation, text(name, 40))[0] for name in (0, 1, 0, 2, 0, 1)]
    assert hits == [0, 0, 32, 0, 32, 0]


@pytest.mark.parametrize(
    ("settings", "prompts"),
    [
        ({"state_slots": 9, "max_drafts": 7, "draft_model": "small"}, [text(1, 3), text(2, 3)]),
        ({"state_slots": 9}, [text(name, 3) for name in range(1, 7)]),
        ({"state_snapshots": 4}, [text(1, 3)] * 2),
    ],
    ids=["drafts", "many streams", "two equal outputs"],
)
def test_a_lasting_snapshot_is_not_pushed_out_by(settings, prompts):
    simulation = hybrid(**settings)
    cached(simulation, text(0, 40))
    for prompt in prompts:
        simulation.submit(prompt, max_tokens=200)
    while simulation.step() and not simulation.finished.keys() - {0}:
        assert [node.key for node in simulation.state_group.snapshots].count(tuple(range(16, 32))) == 1
    assert simulation.accepted > 50 or "max_drafts" not in settings


def test_a_long_chat_keeps_the_snapshot_of_its_system_prompt():
    simulation = hybrid(state_snapshots=6)
    history = text(0, 70)
    for turn in range(1, 20):
        history += text(turn, 33)
        cached(simulation, history + text(99, 6), max_tokens=40, turn_ends=(70, len(history)))
    assert len(snapshots(simulation)) == 6 and cached(simulation, text(0, 70) + text(77, 30))[0] == 64


def test_running_requests_take_the_slots_of_snapshots_and_the_rest_wait():
    simulation = hybrid(state_slots=3)
    cached(simulation, text(0, 40))
    for name in range(1, 6):
        simulation.submit(text(name, 40))
    assert len(simulation.step().rows) == 3 and not snapshots(simulation)
    simulation.finish()


def test_decoding_updates_one_slot_in_place_and_is_planned_ahead():
    simulation = hybrid()
    simulation.submit(text(0, 2), max_tokens=12)
    steps = list(iter(simulation.step, None))
    assert {slot for step in steps for row in step.rows for slot in row.states.values()} == {0}
    assert sum(step.is_planned_ahead for step in steps) == 10


@pytest.mark.parametrize("state_slots", [0, 100])
def test_the_snapshots_of_a_hybrid_draft_model_spare_it_the_catching_up(state_slots):
    simulation = hybrid(state_slots=state_slots, draft_slots=100, max_drafts=7, draft_model="small")
    _, output = cached(simulation, text(0, 300), max_tokens=60)
    simulation.submit(text(0, 300) + output + text(1, 5), max_tokens=30)
    _, second = simulation.step(), simulation.step()
    assert second.draft_rows[0].start >= 336 and second.rows[0].kind == "verify"
    simulation.finish()


def test_a_flush_drops_the_snapshots_and_gives_their_memory_back():
    simulation = hybrid(draft_slots=100, max_drafts=3, draft_model="small")
    cached(simulation, text(0, 40), max_tokens=30)
    simulation.scheduler.receive(Flush())
    simulation.step()
    assert not (snapshots(simulation) or simulation.states or simulation.draft_states)
