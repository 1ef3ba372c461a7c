"""Images and encoders' inputs in the scheduler. The pretend worker checks that it holds each image that a row reads."""

from random import Random

import pytest

from support.simulation import PretendDisk, Simulation, text
from vsgl.protocol.images import Image
from vsgl.protocol.messages import Flush, Layering, Pooling
from vsgl.scheduler_proc.cache.images import KEPT_TOKENS

PAD = 7
WHOLE = Pooling(modes=("mean",), full_attention=True)


def chat(*parts, work=1.0):
    """A prompt's arguments, from lists of tokens and from each image's (name, tokens)."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, tuple):
            images.append(Image(len(prompt), 1, part[1], str(part[0]), pieces=12, work=work, pixels=b"rgb"))
        prompt += [PAD] * part[1] if isinstance(part, tuple) else part
    return {"prompt": prompt, "images": images}


def encoded(simulation, **request):
    before = simulation.counts["image_tokens_encoded"]
    simulation.submit(**request)
    simulation.finish()
    return simulation.counts["image_tokens_encoded"] - before


def test_two_images_share_no_page_and_a_later_turn_encodes_only_its_own():
    simulation = Simulation(100)
    assert encoded(simulation, **chat(text(0, 20), (1, 50), text(1, 3))) == 50
    assert encoded(simulation, **chat(text(0, 20), (2, 50), text(1, 3))) == 50
    assert encoded(simulation, **chat(text(0, 20), (1, 50), text(1, 30), (3, 9), text(2, 3))) == 9
    # The last prefix ends inside the first image, whose embeddings have been kept for that.
    assert [admission.cached_tokens for admission in simulation.admissions] == [0, 16, 64]


def test_an_image_that_a_prompt_has_twice_is_encoded_once_even_as_its_last_token():
    assert encoded(Simulation(100), **chat([1], (1, 20), [2], (1, 20))) == 20
    assert encoded(Simulation(100), **chat((1, 1))) == 1


def test_embeddings_are_kept_within_a_limit_and_not_past_a_flush_or_without_the_cache():
    simulation = Simulation(2000)
    for name in (1, 2, 1, 3):
        encoded(simulation, **chat([name], (name, KEPT_TOKENS // 2), [1]))
    assert simulation.embeddings == {"1", "3"}
    simulation.scheduler.receive(Flush())
    simulation.finish()
    assert not simulation.embeddings
    uncached = Simulation(100, disable_radix_cache=True)
    assert [encoded(uncached, **chat([1], (1, 20), [2])) for _ in range(2)] == [20, 20]


def test_only_a_request_with_the_same_image_waits_for_one_that_is_being_encoded():
    simulation = Simulation(100, step_target_ms=1000)
    for parts in [[(1, 30)], [(1, 30)], []]:
        simulation.submit(**chat(text(0, 20), *parts, [2], work=5000))
    assert [submit.id for submit in simulation.step().joined] == [0, 2]
    simulation.finish()
    assert simulation.counts["image_tokens_encoded"] == 30


def at_100_a_second(step):
    return sum(row.encoding.work if row.encoding else len(row.tokens) * row.depth(13) for row in step.rows) / 100


def test_a_large_image_takes_many_short_steps_in_which_others_go_on():
    simulation = Simulation(100, step_target_ms=1000)
    stream = simulation.submit(text(0, 5), max_tokens=200)
    seeing = simulation.submit(**chat([1], (1, 30), [2], work=500))
    steps = [simulation.step(at_100_a_second) for _ in range(2)]
    short = simulation.submit(text(1, 20))
    while seeing not in simulation.first_token_at:
        steps.append(simulation.step(at_100_a_second))
    assert len(steps) > 5 and max(map(at_100_a_second, steps)) <= 1.01
    assert len(simulation.outputs[stream]) == len(steps) and simulation.first_token_at[short] == 3
    simulation.finish()


@pytest.mark.parametrize("seed", range(12))
def test_images_survive_preemption_aborts_layering_drafts_and_the_disk(seed):
    random = Random(seed)
    settings = {"chunked_prefill_size": random.choice([13, 200]), "step_target_ms": 1000, "max_drafts": 3}
    settings |= {"state_slots": 12 * (seed % 2), "disk": PretendDisk(seed) if seed % 3 == 0 else None}
    settings |= {"draft_model": "small"} if seed % 4 == 0 else {}
    simulation = Simulation(40, layering=Layering(13, 128), **settings)
    simulation.scheduler.images.kept_tokens = 60
    for _ in range(14):
        names = random.choices([1, 2, 3], k=random.randrange(4))
        parts = [part for name in names for part in ((name, 45 * name), text(0, random.choice([0, 5])))]
        request = simulation.submit(**chat(text(0, 20), *parts, work=200), max_tokens=random.randrange(1, 40))
        for _ in range(random.randrange(8)):
            simulation.step(at_100_a_second)
        if random.random() < 0.2:
            simulation.abort(request)
        if random.random() < 0.1:
            simulation.scheduler.receive(Flush())
    simulation.finish()


def test_an_encoders_input_is_one_row_that_shares_nothing_and_a_long_one_is_layered():
    simulation = Simulation(200, step_target_ms=1000, layering=Layering(13), chunked_prefill_size=500)
    for length in (30, 30, 900, 40):
        simulation.submit(text(0, length), max_tokens=0, task=WHOLE)
    steps = []
    while len(simulation.finished) < 4:
        steps.append(simulation.step(at_100_a_second))
    rows = [row for step in steps for row in step.rows]
    assert all(row.kind == "pool" and row.block_length == len(row.tokens) for row in rows)
    assert {row.id for row in rows if row.is_layered} == {2} and list(simulation.finished)[-1] == 2
    assert max(map(at_100_a_second, steps)) < 1.5 and not simulation.cache.tree.size
    simulation.finish()
