"""Inputs to embed or score. The simulation checks that each gets the state of exactly its own tokens, and no token."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulation import VOCABULARY, Simulation, text
from vsgl.protocol.messages import PAGE_SIZE, Pooling
from vsgl.scheduler_proc.cache.state import SNAPSHOT_INTERVAL


def pool(simulation, prompt, **task):
    return simulation.submit(prompt, max_tokens=0, task=Pooling(**task))


@pytest.mark.slow
@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    pages=st.sampled_from([10, 14, 200]),
    slots=st.sampled_from([(0, 0), (3, 0), (0, 4), (60, 60)]),
    chunked_prefill_size=st.sampled_from([1, 7, 500]),
    max_drafts=st.sampled_from([0, 3]),
)
def test_pooling_and_generating_share_steps_and_pages_whatever_happens(seed, pages, slots, max_drafts, **settings):
    random = Random(seed)
    simulation = Simulation(pages, 1e9, max_drafts, *slots, draft_model="small", **settings)
    common = [random.randrange(VOCABULARY) for _ in range(90)]
    for _ in range(120):
        simulation.step()
        simulation.memory = 30 if random.random() < 0.02 and len(simulation.scheduler.running) > 1 else float("inf")
        prompt = common[: random.randrange(1, 90)] + text(random.randrange(3), random.choice([0, 1, 20]))
        action = random.random()
        if action < 0.12:
            pool(simulation, prompt, shared_tokens=random.randrange(len(prompt) + 1))
        elif action < 0.18:
            simulation.submit(prompt, random.randrange(1, 40))
        elif action < 0.2 and simulation.submits:
            simulation.abort(random.choice(list(simulation.submits)))
    simulation.memory = float("inf")
    simulation.finish()


def test_inputs_run_in_one_step_and_a_lone_token_is_not_decoded():
    simulation = Simulation(100, max_drafts=3, draft_model="small")
    for length in (1, 5, 40):
        pool(simulation, text(length, length))
    step = simulation.step()
    assert [row.kind for row in step.rows] == ["pool"] * 3 and not step.draft_rows and len(simulation.finished) == 3


def test_a_hybrid_model_computes_the_query_of_many_documents_once():
    simulation = Simulation(2000, state_slots=100)
    for name in range(1, 9):
        pool(simulation, text(0, 205) + text(name, 60), shared_tokens=205)
    simulation.finish()
    assert [one.cached_tokens for one in simulation.admissions] == [0] + [192] * 7


@pytest.mark.parametrize("state_slots", [0, 100])
@pytest.mark.parametrize("chunk", [7, 16, 100])
@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_prefill_that_is_abandoned_again_and_again_loses_no_whole_page(state_slots, chunk, is_pooled):
    simulation = Simulation(200, state_slots=state_slots, chunked_prefill_size=chunk)
    done = 0
    for _ in range(4):
        request_id = pool(simulation, text(0, 2500)) if is_pooled else simulation.submit(text(0, 2500))
        for _ in range(5):
            simulation.step()
        assert simulation.admissions[-1].cached_tokens == done
        done = (done + 5 * chunk) // PAGE_SIZE * PAGE_SIZE
        simulation.abort(request_id)
    simulation.finish()


def test_with_no_free_state_slot_an_abandoned_prefill_still_keeps_its_last_interval():
    simulation = Simulation(400, state_slots=3, chunked_prefill_size=500)
    for name in (1, 2):
        simulation.submit(text(name, 40))
        simulation.finish()
    request_id = simulation.submit(text(3, 4000))
    for _ in range(5):
        simulation.step()
    simulation.abort(request_id)
    simulation.submit(text(3, 4000))
    simulation.finish()
    assert simulation.admissions[-1].cached_tokens >= SNAPSHOT_INTERVAL
