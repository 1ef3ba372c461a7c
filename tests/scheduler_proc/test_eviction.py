"""Eviction by worth, for pages and for snapshots."""

from random import Random

import pytest

from support.simulation import Simulation, text
from vsgl.protocol.messages import Flush, Generation, Pooling
from vsgl.scheduler_proc.cache import radix_tree
from vsgl.scheduler_proc.cache.eviction import EvictionQueue


def hit(simulation, prompt, max_tokens=3, task=None):
    simulation.submit(prompt, max_tokens, task=task)
    while not simulation.scheduler.idle:
        simulation.step()
    return simulation.admissions[-1].cached_tokens


@pytest.mark.parametrize("state_slots", [0, 100], ids=["pages", "pages and snapshots"])
def test_a_long_prompt_outlasts_many_times_the_pool_in_short_requests_but_not_newer_long_ones(state_slots):
    simulation = Simulation(150, state_slots=state_slots, state_snapshots=16)
    hit(simulation, text(0, 1000))
    for name in range(1, 151):
        hit(simulation, text(name, 50), task=Generation(turn_ends=(35, 49)))
        hit(simulation, text(1000 + name, 40), 0, Pooling())
    assert simulation.counts["pages_evicted"] > 500 and (simulation.counts["snapshots_evicted"] > 200) == bool(
        state_slots
    )
    assert hit(simulation, text(0, 1000)) == 992
    assert [hit(simulation, text(name, 1000)) for name in (2001, 2002, 2003, 2003, 2002)] == [0, 0, 0, 992, 992]
    assert hit(simulation, text(0, 1000)) < 500
    simulation.finish()


@pytest.mark.parametrize("state_slots", [0, 100], ids=["pages", "pages and snapshots"])
def test_two_short_chats_keep_their_place_in_a_pool_that_old_long_prompts_have_filled(state_slots):
    simulation = Simulation(250, state_slots=state_slots, state_snapshots=8)
    for name in range(10):
        hit(simulation, text(name, 500))
    for length in range(100, 400, 48):
        hits = [hit(simulation, text(name, length)) for name in (20, 21)]
        assert length == 100 or min(hits) >= length - 48 - 16


@pytest.mark.parametrize("ghosts", [radix_tree.MAX_GHOSTS, 100])
def test_chats_that_are_going_on_soon_win_room_from_a_long_prompt_that_is_never_used_again(monkeypatch, ghosts):
    monkeypatch.setattr(radix_tree, "MAX_GHOSTS", ghosts)
    simulation = Simulation(560, attention_doubles_at=4000)
    hit(simulation, text(0, 8000))
    rounds = [[hit(simulation, text(name, 300)) for name in range(10, 16)] for _ in range(4)]
    assert rounds[-1] == [288] * 6 and hit(simulation, text(0, 8000)) > 6500
    assert len(simulation.cache.tree.ghosts) <= ghosts


def test_short_chats_gain_no_worth_from_the_long_system_prompt_that_they_share():
    simulation = Simulation(500)
    hit(simulation, text(0, 3000))
    for name in range(20, 80):
        hit(simulation, text(10, 4000) + text(name, 64))
    assert simulation.counts["pages_evicted"] > 150 and hit(simulation, text(0, 3000)) == 2992


def test_the_end_of_a_long_prompt_outlasts_the_snapshots_at_its_intervals():
    simulation = Simulation(2000, state_slots=100, state_snapshots=4)
    hit(simulation, text(0, 4200))
    for name in range(10, 70):
        hit(simulation, text(name, 100))
    assert max(node.length for node in simulation.state_group.snapshots) == 4192
    assert sum(node.length > 100 for node in simulation.state_group.snapshots) == 1


def test_no_snapshot_is_kept_of_one_page():
    simulation = Simulation(100, state_slots=100)
    hit(simulation, text(0, 20), max_tokens=8)
    assert not simulation.state_group.snapshots


def test_a_flood_of_embeddings_does_not_take_the_snapshot_of_a_prompt_of_their_own_length():
    simulation = Simulation(2000, state_slots=100, state_snapshots=8)
    hit(simulation, text(0, 200))
    assert [hit(simulation, text(1, 208), 0, Pooling()) for _ in range(2)] == [0, 192]
    for name in range(2, 50):
        hit(simulation, text(name, 200), 0, Pooling())
    assert hit(simulation, text(0, 200)) == 192 and simulation.counts["snapshots_evicted"] > 40


def test_a_flush_does_not_count_as_evicting():
    simulation = Simulation(100, state_slots=100)
    hit(simulation, text(0, 200))
    simulation.scheduler.receive(Flush())
    simulation.step()
    assert not simulation.cache.tree.size
    assert simulation.counts["pages_evicted"] == simulation.counts["snapshots_evicted"] == 0


def test_the_queue_gives_the_entry_of_least_worth_and_stays_small():
    """Entries whose work is a power of two are in no heap with others, so the order is exact."""
    random = Random(0)
    queue, used_at = EvictionQueue(lambda entry: 2 ** (entry % 7)), {}
    for now in range(3000):
        entry = random.randrange(60)
        queue.discard(entry)
        used_at[entry] = now
        queue.add(entry, now)
        if random.random() < 0.1:
            worths = {one: 2 ** (one % 7) / (1 + now - at) for one, at in used_at.items()}
            victim = queue.pop(now)
            assert worths[victim] == min(worths.values())
            del used_at[victim]
        assert sum(map(len, queue.heaps.values())) <= 3 * 60 + 1
