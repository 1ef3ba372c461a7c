from support.stand_ins import kv_pages
from vsgl.protocol.messages import Denoising, Progress, Sampling, StepResult, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.scheduler import Scheduler

MASK = 9


def with_canvases(count, length, **settings):
    scheduler = Scheduler(EngineConfig(**settings), kv_pages(1000))
    plan = Denoising(MASK, True, origin=length - 8, block_length=8, steps_per_block=8, threshold=2, prefix_cache=True)
    for index in range(count):
        scheduler.receive(Submit(index, [1] * (length - 8), Sampling(8, 10), plan))
    return scheduler


def test_passes_stop_adding_up_at_the_budget_but_one_long_pass_keeps_nobody_out():
    scheduler = with_canvases(9, 300, chunked_prefill_size=100, step_target_ms=0)
    for _ in range(9):
        step = scheduler.plan()
        scheduler.commit(step, StepResult([Progress(row.id, block=[MASK] * 8) for row in step.rows], seconds=0.01))
    assert len(scheduler.running) == 2


def test_a_pass_too_large_for_memory_fails_in_the_end():
    scheduler = with_canvases(2, 40, step_target_ms=0)
    for _ in range(20):
        if (step := scheduler.plan()) and step.rows:
            scheduler.commit(step, StepResult([], out_of_memory=True))
    assert (
        scheduler.idle
        and [progress.error.error for progress in scheduler.take_output().progress] == ["GenerationError"] * 2
    )


def test_a_request_that_catches_up_keeps_what_it_released_and_counts_no_pass_twice():
    scheduler = Scheduler(EngineConfig(), kv_pages(9))
    plan = Denoising(MASK, False, origin=0, block_length=4, steps_per_block=4, threshold=2)
    scheduler.receive(Submit(0, [1] * 4, Sampling(4, 10), plan, output=[5, 6], denoise_passes=2))
    for block in ([7, MASK, MASK, MASK], [7, 7, MASK, MASK], [7, 7, MASK, 3], [7, 7, 2, 3]):
        step = scheduler.plan()
        scheduler.commit(step, StepResult([Progress(0, block=block)], seconds=0.01))
    assert step.rows[0].tokens == [5, 6, MASK, 3]
    assert scheduler.take_output().progress == [Progress(0, [2, 3], finish_reason="length", denoise_passes=4)]
