import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulation import STOP, Simulation, denoising, text
from vsgl.protocol.messages import PAGE_SIZE, Flush, Layering
from vsgl.scheduler_proc.policy import MAX_OVERTAKEN


def cached(simulation):
    return [(admission.id, admission.cached_tokens) for admission in simulation.admissions]


@pytest.mark.slow
@settings(max_examples=200)
@given(
    random=st.randoms(use_true_random=True),
    pages=st.integers(1, 30),
    family=st.sampled_from(["qwen", "qwen", "sdar", "llada"]),
    config=st.fixed_dictionaries(
        {
            "schedule_policy": st.sampled_from(["lpm", "fcfs"]),
            "chunked_prefill_size": st.sampled_from([1, 7, 16, 50, 8192]),
            "step_target_ms": st.sampled_from([0, 10]),
            "layering": st.sampled_from([Layering(), Layering(9, 40), Layering(30, 512)]),
            "max_concurrent": st.integers(1, 8),
            "max_cache_tokens": st.sampled_from([None, None, 0, 40]),
            "disable_radix_cache": st.sampled_from([False, False, False, True]),
            "draft_model": st.sampled_from([None, "small", "small"]),
        }
    ),
)
def test_invariants_hold_under_random_arrivals_aborts_and_pool_sizes(random, pages, family, config):
    max_drafts = random.choice([0, 3, 20]) if family == "qwen" else 0
    simulation, pool = Simulation(pages, random.choice([20, 2000]), max_drafts, **config), pages * PAGE_SIZE
    simulation.right_drafts = random.choice([0.3, 0.9, 1])
    simulation.is_late = lambda: random.random() < 0.1
    for _ in range(60):
        action = random.random()
        if action < 0.3:
            shared = text(random.randrange(2), random.choice([0, 16, 32, 45, 70]))
            prompt = (shared + text(random.randrange(2, 5), random.choice([0, 1, 16, 30])))[: pool - 1] or [1]
            task, max_tokens = None, min(random.randrange(50), pool - len(prompt))
            if family != "qwen":
                task = denoising(prompt, family == "llada", random.choice([1, 4, 6, 32]), random.random() < 0.5)
                max_tokens = min(max_tokens, task.block_at(pool).start - len(prompt))
                if max_tokens < 1:
                    continue
            simulation.submit(
                prompt,
                max_tokens,
                task=task,
                max_chunk=random.choice([None, None, None, 5]),
                stop_ids=random.choice([[], [STOP]]),
                prompt_logprobs=random.choice([None, None, 0]),
            )
        elif action < 0.38 and simulation.submits:
            simulation.abort(random.randrange(len(simulation.submits)))
        elif action < 0.4:
            simulation.scheduler.receive(Flush())
        elif action < 0.42:  # A denoising pass cannot be split, so the longest one has to fit.
            simulation.memory = random.choice([1, 5, 40, 1000] if family == "qwen" else [200, 1000])
        else:
            simulation.step()
    simulation.finish()


def test_a_chunked_prefill_shares_steps_with_decoding():
    simulation = Simulation(100, chunked_prefill_size=100)
    simulation.submit(text(0, 5), max_tokens=20)
    simulation.step()
    simulation.submit(text(1, 250))
    sizes = [[len(row.tokens) for row in simulation.step().rows] for _ in range(4)]
    assert sizes == [[1, 99], [1, 99], [1, 52], [1, 1]]


def test_short_decode_steps_are_planned_ahead_until_a_request_comes_or_is_about_to_end():
    simulation = Simulation(100)
    simulation.submit(text(0, 14), max_tokens=9)
    ahead = [simulation.step().is_planned_ahead for _ in range(4)]
    simulation.submit(text(1, 5), max_tokens=9)
    ahead += [simulation.step().is_planned_ahead for _ in range(7)]
    assert ahead == [False, False, True, True, True, False, False, True, True, False, True]
    assert simulation.first_token_at[1] - simulation.submitted_at[1] == 2
    simulation.finish()


def test_long_steps_are_not_planned_ahead():
    simulation = Simulation(100)
    simulation.submit(text(0, 14), max_tokens=9)
    assert not any(simulation.step(seconds=0.2).is_planned_ahead for _ in range(9))


def test_chunks_follow_the_measured_speed():
    simulation = Simulation(200, step_target_ms=1000, chunked_prefill_size=1000)
    simulation.submit(text(0, 3000))
    sizes = [len(simulation.step(seconds).rows[0].tokens) for seconds in (0.25, 2, 60, 0.001, 1)]
    assert sizes == [64, 256, 128, 64, 1000]


def test_a_step_that_runs_out_of_memory_is_halved_and_later_grows_again():
    simulation = Simulation(2000)
    simulation.memory = 30
    simulation.submit(text(0, 200), max_tokens=400)
    assert [len(simulation.step().rows[0].tokens) for _ in range(5)] == [200, 100, 50, 25, 25]
    simulation.finish()
    simulation.memory = 1000
    simulation.submit(text(1, 200))
    assert len(simulation.step().rows[0].tokens) == 50


def test_a_request_fails_if_not_even_one_token_fits_in_memory():
    simulation = Simulation(10)
    simulation.memory = 0
    simulation.submit(text(0, 4))
    assert [len(simulation.step().rows[0].tokens) for _ in range(3)] == [4, 2, 1]
    assert not simulation.scheduler.requests and simulation.cache.pages.pool.free == 10


def test_the_least_recently_used_leaves_are_evicted_first():
    simulation = Simulation(7)
    for name in (0, 1, 0, 2, 2, 0, 1):  # Three pages each, and one being written.
        simulation.submit(text(name, 49), max_tokens=1)
        simulation.finish()
    assert [tokens for _, tokens in cached(simulation)] == [0, 0, 48, 0, 48, 48, 0]


def test_the_newest_request_is_preempted():
    simulation = Simulation(4)
    first, _ = (simulation.submit(text(name, 10), max_tokens=50) for name in range(2))
    while not simulation.preemptions:
        step = simulation.step()
    assert [row.id for row in step.rows] == [first]
    simulation.finish()


@pytest.mark.parametrize(
    ("policy", "expected"), [("lpm", [(0, 0), (2, 0), (1, 64)]), ("fcfs", [(0, 0), (1, 0), (2, 0)])]
)
def test_lpm_holds_back_a_request_whose_prefix_is_being_computed(policy, expected):
    simulation = Simulation(100, schedule_policy=policy)
    for prompt in (text(0, 70), text(0, 64) + text(1, 9), text(2, 70)):
        simulation.submit(prompt)
    simulation.finish()
    assert cached(simulation) == expected


def test_lpm_prefers_cached_prefixes_but_starves_nobody():
    simulation = Simulation(100, max_concurrent=1)
    simulation.submit(text(0, 40), max_tokens=1)
    simulation.finish()
    stranger = simulation.submit(text(1, 40), max_tokens=1)
    for _ in range(2 * MAX_OVERTAKEN):
        simulation.submit(text(0, 40), max_tokens=1)
        simulation.step()
    assert [request_id for request_id, _ in cached(simulation)].index(stranger) == 1 + MAX_OVERTAKEN


@pytest.mark.parametrize(
    ("config", "hit"), [({}, 96), ({"max_cache_tokens": 40}, 32), ({"disable_radix_cache": True}, 0)]
)
def test_the_cache_can_be_capped_or_turned_off(config, hit):
    simulation = Simulation(100, **config)
    for _ in range(2):
        simulation.submit(text(0, 100))
        simulation.finish()
    assert cached(simulation) == [(0, 0), (1, hit)]
