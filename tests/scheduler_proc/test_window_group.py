"""The cache group of sliding windows. The simulation checks that every row finds the KV of its own window."""

from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from support.mishaps import SMALL_DISK_TIER, run_with_mishaps
from support.simulation import PretendDisk, Simulation, text
from vsgl.protocol.messages import PAGE_SIZE, Generation, pages_in_window
from vsgl.scheduler_proc.cache import disk as disk_tier
from vsgl.scheduler_proc.cache import window as window_group


def hit(simulation, prompt, max_tokens=3, turn_ends=()):
    simulation.submit(prompt, max_tokens, task=Generation(turn_ends=turn_ends))
    simulation.finish()
    return simulation.admissions[-1].cached_tokens


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    pages=st.sampled_from([16, 24, 200]),
    window=st.sampled_from([1, 5, 17, 40]),
    more_window_pages=st.sampled_from([0, 3, 100]),
    speed=st.sampled_from([0, 0, 1, 0.5, 0.05]),
    chunked_prefill_size=st.sampled_from([7, 40, 500]),
    max_drafts=st.sampled_from([0, 3, 20]),
    step_target_ms=st.sampled_from([0, 0, 1]),
    more=st.sampled_from([{}, {}, {"schedule_policy": "fcfs"}, {"max_cache_tokens": 0}, {"max_cache_tokens": 48}]),
)
def test_windows_are_right_whatever_happens(seed, pages, window, more_window_pages, speed, more, **settings):
    settings |= more | {"window": (window, 2 * pages_in_window(window) + 2 + more_window_pages)}
    disk = PretendDisk(seed, speed) if speed else None
    with (
        patch.multiple(disk_tier, **SMALL_DISK_TIER),
        patch.multiple(window_group, SPARE_PAGES=seed % 3, INTERVAL_PAGES=5, INTERVAL_WINDOWS=2),
    ):
        run_with_mishaps(seed, pages, disk=disk, draft_model="small" if seed % 2 else None, **settings)


def test_requests_that_write_the_same_pages_keep_one_copy():
    def pages_kept(requests):
        simulation = Simulation(100, window=(64, 100))
        for _ in range(requests):
            simulation.submit(text(0, 5), 60)
        simulation.finish()
        pool = simulation.cache.groups["model window"].pool
        return pool.total - pool.free

    assert pages_kept(2) == pages_kept(1) == 4


def test_a_long_prompt_holds_its_window_a_chunk_and_what_the_cache_keeps():
    simulation = Simulation(1100, window=(128, 1100), chunked_prefill_size=512)
    hit(simulation, text(0, 16_000))
    kept = 16 * 128 + window_group.SPARE_PAGES * PAGE_SIZE  # The windows at 15 intervals and at the end, and the spare.
    assert kept <= simulation.most_window_pages * PAGE_SIZE <= kept + 128 + 512
    assert hit(simulation, text(0, 15_500) + text(1, 9)) == 15_488
    assert hit(simulation, text(0, 9000) + text(1, 9)) == 8192
    assert hit(simulation, text(0, 9000) + text(2, 9)) == 8992  # That place is a branch point now.


def test_a_chat_whose_answers_are_rewritten_recomputes_only_what_changed(monkeypatch):
    monkeypatch.setattr(window_group, "SPARE_PAGES", 0)
    simulation = Simulation(1000, window=(64, 40))
    chat = text(0, 300)
    for turn in range(1, 11):
        earlier = len(chat) if turn > 1 else 0
        chat += text(turn, 150)
        cached = hit(simulation, [*chat, 7, 7, 7], max_tokens=100, turn_ends=(300, len(chat)))
        assert earlier - PAGE_SIZE < cached <= earlier


def test_a_flood_of_short_requests_leaves_a_long_prompts_window():
    simulation = Simulation(1000, window=(64, 30))
    hit(simulation, text(0, 5000))
    for name in range(10, 25):
        hit(simulation, text(name, 70))
    assert hit(simulation, text(0, 5000) + text(1, 5)) == 4992


def test_after_a_restart_only_the_last_window_is_read_and_a_damaged_one_falls_back():
    disk = PretendDisk()
    hit(Simulation(400, window=(64, 100), disk=disk), text(0, 1500))
    assert disk.written == {"model attention": 93, "model window": 8}
    assert hit(Simulation(400, window=(64, 10), disk=disk), text(0, 1500)) == 1488
    disk.files[[name for name in disk.files if name[0] == "model window"][-2]] = None
    assert hit(Simulation(400, window=(64, 10), disk=disk), text(0, 1500)) == 1024


def test_the_window_at_the_end_of_an_output_is_on_disk_even_just_after_an_interval():
    first = Simulation(400, window=(256, 100), disk=(disk := PretendDisk()))
    hit(first, text(0, 300), max_tokens=600)
    assert hit(Simulation(400, window=(256, 100), disk=disk), text(0, 300) + first.outputs[0]) == 896


def test_a_long_prompt_does_not_wait_for_a_stream_in_a_small_pool():
    simulation = Simulation(1000, window=(1024, 258), chunked_prefill_size=256)
    simulation.submit(text(0, 100), 300)
    simulation.step()
    late = simulation.submit(text(1, 6000), 1)
    simulation.finish()
    assert simulation.first_token_at[late] < 30 and not simulation.preemptions
