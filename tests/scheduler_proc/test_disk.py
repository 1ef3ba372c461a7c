"""The disk tier in the scheduler. The simulation checks that every row finds the KV and the state of its own tokens."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.mishaps import SMALL_DISK_TIER, run_with_mishaps
from support.simulation import VOCABULARY, PretendDisk, Simulation, denoising, text
from vsgl.protocol.disk import DiskReport
from vsgl.protocol.messages import Flush, Pooling, Sampling, StepResult, Submit
from vsgl.scheduler_proc.cache import disk as disk_tier

both_kinds = pytest.mark.parametrize("slots", [0, 50], ids=["dense", "hybrid"])


def hit(simulation, prompt, max_tokens=3, **settings):
    simulation.submit(prompt, max_tokens, **settings)
    simulation.finish()
    return simulation.admissions[-1].cached_tokens


def disk_with(prompt, slots=0, **settings):
    hit(Simulation(400, state_slots=slots, disk=(disk := PretendDisk())), prompt, **settings)
    return disk


@settings(max_examples=50)
@given(
    seed=st.integers(0, 2**32),
    pages=st.sampled_from([14, 24, 200]),
    slots=st.sampled_from([(0, 0), (0, 0), (3, 0), (5, 3), (0, 4), (40, 40)]),
    speed=st.sampled_from([1, 0.5, 0.05]),
    state_snapshots=st.sampled_from([0, 2, 64]),
    chunked_prefill_size=st.sampled_from([7, 40, 500]),
    step_target_ms=st.sampled_from([0, 0, 1]),
    more=st.sampled_from([{}, {}, {"schedule_policy": "fcfs"}, {"max_cache_tokens": 0}, {"max_cache_tokens": 48}]),
)
def test_answers_are_right_whatever_happens_to_the_disk(seed, pages, slots, speed, more, **settings):
    settings |= more | {"state_slots": slots[0], "draft_slots": slots[1], "disk": PretendDisk(seed, speed)}
    with patch.multiple(disk_tier, **SMALL_DISK_TIER):
        run_with_mishaps(seed, pages, max_drafts=3, draft_model="small" if slots[1] or seed % 2 else None, **settings)


@both_kinds
def test_after_a_restart_a_prompt_and_its_output_are_read_and_not_written_again(slots):
    first = Simulation(400, state_slots=slots, disk=(disk := PretendDisk()))
    hit(first, text(0, 1000), max_tokens=200)
    written = disk.written.copy()
    assert written["model attention"] == 74 and written["model state"] == (2 if slots else 0)
    second = Simulation(400, state_slots=slots, disk=disk)
    assert hit(second, text(0, 1000) + first.outputs[0]) == second.counts["disk_cached_tokens"] == 1184
    assert disk.written - written == {"model attention": 1}  # This is the page that the prompt ends with.
    assert hit(second, text(0, 1000)) == 992


@both_kinds
def test_another_salt_reads_nothing(slots):
    disk = disk_with(text(0, 500), slots, salt="ours")
    hits = [hit(Simulation(400, state_slots=slots, disk=disk), text(0, 500), salt=salt) for salt in ("", "ours")]
    assert hits == [0, 496]


@pytest.mark.parametrize(("slots", "expected"), [(0, 2496), (50, 2048)])
def test_a_prefill_that_was_killed_goes_on_from_the_disk(slots, expected):
    first = Simulation(400, state_slots=slots, disk=(disk := PretendDisk()), chunked_prefill_size=500)
    first.submit(text(0, 4000))
    while not first.scheduler.running or first.scheduler.running[0].computed < 3000:
        first.step()
    assert hit(Simulation(400, state_slots=slots, disk=disk), text(0, 4000)) == expected


@pytest.mark.parametrize(("slots", "expected"), [(0, 2080), (50, 2048)])
def test_a_damaged_page_costs_what_follows_it_and_is_written_again(slots, expected):
    disk = disk_with(text(0, 2200), slots)
    disk.files[[name for name in disk.files if name[0] == "model attention"][130]] = None
    assert [hit(Simulation(400, state_slots=slots, disk=disk), text(0, 2200)) for _ in range(2)] == [expected, 2192]


def test_a_server_that_keeps_no_snapshots_reads_anothers_but_does_not_keep_it():
    simulation = Simulation(400, state_slots=50, state_snapshots=0, disk=disk_with(text(0, 500), slots=50))
    assert hit(simulation, text(0, 500)) == 496 and not simulation.state_group.snapshots


def test_a_prefixs_end_counts_as_older_than_its_start_and_a_hit_in_memory_renews_its_files():
    simulation = Simulation(400, disk=(disk := PretendDisk()))
    hit(simulation, text(0, 500))
    before = list(disk.used_at.values())
    hit(simulation, text(0, 600))
    after = list(disk.used_at.values())
    assert after == sorted(after, reverse=True) and all(map(float.__lt__, before, after))


def test_short_requests_and_embeddings_never_touch_the_disk():
    simulation = Simulation(400, disk=PretendDisk())
    simulation.submit(text(0, 200), max_tokens=50)
    simulation.submit(text(1, 2000), 0, task=Pooling())
    assert not any(step.disk for step in iter(simulation.step, None))


@pytest.mark.parametrize("draft_slots", [0, 50])
def test_a_draft_model_need_not_catch_up_after_a_restart(draft_slots):
    def start():
        return Simulation(400, max_drafts=3, draft_slots=draft_slots, draft_model="small", disk=disk)

    disk = PretendDisk()
    hit(start(), text(0, 400), max_tokens=60)
    second = start()
    second.submit(text(0, 400), max_tokens=60)
    assert next(step for step in iter(second.step, None) if step.draft_rows).draft_rows[0].start == 384
    second.finish()


def test_a_diffusion_models_finished_blocks_are_read():
    prompt = [token % VOCABULARY for token in range(403)]
    disk = disk_with(prompt, task=denoising(prompt, False, 4))
    tasks = [denoising(prompt, False, 4), denoising(prompt, False, 8), denoising(prompt, True, 4)]
    assert [hit(Simulation(400, disk=disk), prompt, task=task) for task in tasks] == [400, 0, 0]


def test_a_stored_prompt_passes_a_long_prefill_and_its_other_choices_read_nothing():
    simulation = Simulation(1000, disk=disk_with(text(0, 3000)), chunked_prefill_size=100)
    simulation.submit(text(1, 3000))
    for _ in range(3):
        simulation.step()
    choices = [simulation.submit(text(0, 3000)) for _ in range(4)]
    simulation.finish()
    assert max(simulation.first_token_at[one] for one in choices) <= 8 < simulation.first_token_at[0]
    assert simulation.counts["disk_cached_tokens"] == 2992


@pytest.mark.parametrize("hangs_after", [0, 1], ids=["in the lookup", "in the read"])
def test_a_disk_that_hangs_holds_up_no_stream_and_is_given_up_on(hangs_after):
    simulation = Simulation(400, disk=(disk := disk_with(text(0, 1000))))
    stream = simulation.submit(text(1, 5), max_tokens=240)
    simulation.step()
    simulation.submit(text(0, 1000), max_tokens=1)
    for step in range(60):
        disk.speed = float(step < hangs_after)
        simulation.step(seconds=0.1)
    assert len(simulation.outputs[stream]) >= 60 and 1 in simulation.finished
    assert simulation.admissions[-1].cached_tokens == 0 and simulation.scheduler.disk.pending_writes == 62
    disk.speed = 1
    simulation.finish()


def test_only_a_flush_that_a_user_asks_for_clears_the_files_and_it_is_reported_once_they_have_gone():
    simulation = Simulation(400, disk=(disk := PretendDisk()))
    hit(simulation, text(0, 500))
    simulation.scheduler.receive(Flush())
    assert hit(simulation, text(0, 500)) == 496
    simulation.scheduler.receive(Flush(clears_disk=True))
    assert not simulation.scheduler.take_output().flushes
    simulation.step()
    assert simulation.flushes == 2 and not disk.files


def test_a_flush_fails_in_the_end_if_the_disk_does_not_answer():
    scheduler = Simulation(400, disk=PretendDisk()).scheduler
    scheduler.receive(Flush(clears_disk=True))
    outputs = []
    for _ in range(2):
        scheduler.commit(scheduler.plan(), StepResult([], seconds=20, disk=DiskReport()))
        outputs.append(scheduler.take_output())
    assert [(one.flushes, one.flushes_failed) for one in outputs] == [(0, False), (1, True)]


def test_a_request_that_runs_during_a_flush_leaves_no_files_but_one_that_waits_does():
    simulation = Simulation(400, disk=(disk := PretendDisk()), chunked_prefill_size=100)
    simulation.submit(text(0, 500), max_tokens=100)
    simulation.submit(text(1, 500))
    for _ in range(3):
        simulation.step()
    simulation.scheduler.receive(Flush(clears_disk=True))
    simulation.finish()
    assert len(disk.files) == 31 and hit(Simulation(400, disk=disk), text(1, 500)) == 496


@pytest.mark.parametrize(("speed", "files"), [(0.3, 62), (0, 0)], ids=["a slow disk", "one that hangs"])
def test_a_flush_for_low_memory_waits_a_moment_for_the_writes(speed, files):
    simulation = Simulation(400, disk=(disk := PretendDisk()))
    simulation.submit(text(0, 1000), max_tokens=1)
    while not simulation.finished:
        simulation.step()
    disk.speed = speed
    for _ in range(2):
        simulation.scheduler.receive(Flush())
    simulation.finish()
    assert len(disk.files) == files and not simulation.kv


def test_a_read_that_is_faster_than_computing_is_not_given_up_on():
    scheduler = Simulation(400, disk=PretendDisk()).scheduler  # Computing is taken to need 10 s.
    scheduler.receive(Submit(0, text(0, 1000), Sampling(1, VOCABULARY)))
    scheduler.commit(scheduler.plan(), StepResult([], disk=DiskReport({0: [True] * 62})))
    for second in range(1, 10):
        step = scheduler.plan()
        assert not step.rows
        scheduler.commit(step, StepResult([], seconds=1, disk=DiskReport(shares={1: second / 10})))
    scheduler.commit(scheduler.plan(), StepResult([], seconds=1, disk=DiskReport({1: [True] * 62})))
    assert scheduler.plan().rows[0].start == 992


@both_kinds
@pytest.mark.parametrize("first_turn", [250, 1000])
def test_a_chat_of_short_turns_is_whole_on_disk_even_if_its_files_were_removed_meanwhile(slots, first_turn):
    simulation = Simulation(400, state_slots=slots, disk=(disk := PretendDisk()))
    history = text(0, first_turn)
    for turn in range(30):
        if turn == 10:
            disk.files.clear()
        hit(simulation, history, max_tokens=4)
        history = history + simulation.outputs[turn] + text(1 + turn, 10)
    assert hit(Simulation(400, state_slots=slots, disk=disk), history) >= len(history) - (160 if slots else 32)
