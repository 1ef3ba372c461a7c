"""Chunks that take several steps. The simulation checks that a paused row comes back unchanged, and shares nothing."""

import pytest

from support.simulation import Simulation, text
from vsgl.protocol.messages import Layering, Progress, StepResult
from vsgl.scheduler_proc.snapshot import SnapshotRecorder

MOE = Layering(layers=48, efficient_chunk=512)


def slow(layering=MOE, **settings):
    return Simulation(1000, layering=layering, **{"step_target_ms": 1000} | settings)


def at_100_tokens_a_second(step):
    return sum(len(row.tokens) * ((row.end_layer or 47) - row.first_layer) / 47 for row in step.rows) / 100


def run_until(simulation, request):
    """The steps up to the request's first token."""
    steps = []
    while request not in simulation.first_token_at:
        steps.append(simulation.step(at_100_tokens_a_second))
    return steps


def chunks(steps, request):
    return [len(row.tokens) for step in steps for row in step.rows if row.id == request and not row.first_layer]


@pytest.mark.parametrize(("length", "expected"), [(50, [50]), (200, [200]), (3100, [1024, 1024, 1052])])
def test_chunks_are_large_from_the_first_step_and_no_step_is_long(length, expected):
    simulation = slow()
    steps = run_until(simulation, simulation.submit(text(0, length)))
    assert chunks(steps, 0) == expected
    assert max(map(at_100_tokens_a_second, steps)) <= 1
    assert len(steps) <= 1 + 1.2 * length / 100
    simulation.finish()


def test_a_chunk_is_no_larger_than_leaves_time_for_one_layer():
    simulation = slow(Layering(layers=5, efficient_chunk=512))
    simulation.submit(text(0, 3000))
    (row,) = simulation.step().rows
    assert (len(row.tokens), row.end_layer) == (4 * 64, 1)


@pytest.mark.parametrize(
    ("settings", "submit", "expected"),
    [({"chunked_prefill_size": 50}, {}, 50), ({}, {"max_chunk": 5}, 5), ({}, {"prompt_logprobs": 0}, 64)],
)
def test_a_chunk_that_is_small_for_another_reason_than_time_goes_through_all_layers(settings, submit, expected):
    simulation = slow(**settings)
    simulation.submit(text(0, 3000), **submit)
    (row,) = simulation.step().rows
    assert len(row.tokens) == expected and not row.is_layered


def test_a_model_with_time_for_efficient_chunks_soon_stops_layering():
    simulation = slow()
    simulation.submit(text(0, 9000))
    assert [simulation.step(0.02).rows[0].is_layered for _ in range(4)] == [True, True, False, False]


def test_a_quick_step_of_a_few_layers_does_not_make_the_model_look_small():
    simulation = slow(Layering(layers=481, efficient_chunk=512))
    simulation.submit(text(0, 65), max_tokens=1)
    assert [simulation.step(seconds).rows[0].end_layer for seconds in (0.64, 0.002)] == [472, None]
    simulation.submit(text(1, 9000))
    assert [simulation.step(0.5).rows[0].end_layer for _ in range(2)] == [46, 138]


def test_the_page_shows_a_chunks_tokens_once_over_its_steps():
    simulation = slow(Layering(layers=5, efficient_chunk=512))
    recorder = SnapshotRecorder(simulation.scheduler)
    recorder.request()
    simulation.submit(text(0, 256))
    for _ in range(4):
        recorder.record(simulation.step(1), StepResult([Progress(0)]))
    assert [row.tokens for step in recorder.take().steps for row in step.rows] == [64] * 4


@pytest.mark.parametrize("shared", [0, 32])
def test_a_newcomer_has_a_token_from_every_step_though_it_starts_as_the_long_prompt_does(shared):
    simulation = slow()
    long = simulation.submit(text(0, 3000))
    simulation.step(at_100_tokens_a_second)
    short = simulation.submit(text(0, shared) + text(9, 5), max_tokens=3)
    for count in (1, 2, 3):
        assert at_100_tokens_a_second(simulation.step(at_100_tokens_a_second)) <= 1
        assert len(simulation.outputs[short]) == count
    assert simulation.scheduler.requests[long].computed == 0
    simulation.finish()


def test_a_newcomer_goes_on_though_the_budget_falls_below_one_layer_of_its_chunk():
    simulation = slow(Layering(layers=5, efficient_chunk=512))
    simulation.submit(text(0, 9000))
    simulation.step(0.4)
    short = simulation.submit(text(20, 300))
    for _ in range(4):
        simulation.step(60)
    assert list(simulation.first_token_at) == [short]


def test_a_request_that_has_most_of_a_chunk_waits_for_its_pages():
    simulation = slow()
    simulation.submit(text(0, 1000))
    simulation.step(at_100_tokens_a_second)
    run_until(simulation, simulation.submit(text(0, 800) + text(9, 5)))
    assert simulation.admissions[-1].cached_tokens == 800


def test_a_flood_of_newcomers_neither_starves_a_long_prompt_nor_wastes_its_work():
    simulation = slow()
    long = simulation.submit(text(0, 2048))
    steps = []
    while long not in simulation.first_token_at:
        steps.append(simulation.step(at_100_tokens_a_second))
        for _ in range(3):
            simulation.submit(text(10 + len(simulation.submits), 90), max_tokens=1)
    assert chunks(steps, long) == [1024, 1024] and len(simulation.finished) > 10
    assert len(steps) <= 2.5 * 2048 / 100 and max(map(at_100_tokens_a_second, steps)) <= 1
    simulation.finish()


def test_an_abort_in_the_middle_of_a_chunk_leaves_only_the_chunks_before_it():
    simulation = slow()
    request = simulation.submit(text(0, 3000))
    while simulation.step(at_100_tokens_a_second).rows[0].start == 0:
        pass
    simulation.abort(request)
    assert not simulation.step().rows and not simulation.paused
    simulation.submit(text(0, 3000))
    simulation.finish()
    assert simulation.admissions[-1].cached_tokens == 1024
