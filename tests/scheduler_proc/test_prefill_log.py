"""The log's lines about a long prompt, against the time that the rest of it then takes on a pretend clock."""

import logging
import re
from itertools import pairwise

import pytest

from support.simulation import Simulation, text
from vsgl.protocol.messages import Layering

LINE = r"reading a prompt: ([\d,]+) of ([\d,]+) tokens \((\d+)%\), ([\d,.]+) tokens/s, about ([\d.]+) (s|min|h) left"
UNITS = {"s": 1, "min": 60, "h": 3600}
DOUBLES_AT = 400


class Clocked:
    """A machine on which a token takes longer by its position, and a chunk by the layers that it passes."""

    def __init__(self, caplog, first_token_seconds, **settings):
        caplog.set_level(logging.INFO, "vsgl")
        self.caplog, self.first_token_seconds = caplog, first_token_seconds
        self.simulation = Simulation(300, DOUBLES_AT, **{"chunked_prefill_size": 64} | settings)
        self.now, self.lines = 0.0, []  # Each line is its time, the tokens done, their total, the speed and the rest.

    def seconds(self, step):
        total = 0.0
        for row in step.rows:
            layers = ((row.end_layer or 47) - row.first_layer) / 47
            total += layers * sum(1 + at / DOUBLES_AT for at in range(row.start, row.start + len(row.tokens)))
        self.now += total * self.first_token_seconds
        return total * self.first_token_seconds

    def step(self):
        self.caplog.clear()
        self.simulation.step(self.seconds)
        for message in self.caplog.messages:
            *numbers, unit = re.fullmatch(LINE, message).groups()
            done, total, percent, speed, left = (float(number.replace(",", "")) for number in numbers)
            assert percent == pytest.approx(100 * done / total, abs=1.1)
            self.lines.append((self.now, done, total, speed, left * UNITS[unit]))

    def read(self, prompt):
        request = self.simulation.submit(prompt, max_tokens=1)
        while request not in self.simulation.finished:
            self.step()


@pytest.mark.parametrize(
    "settings",
    [{}, {"layering": Layering(48, 512), "step_target_ms": 1000, "chunked_prefill_size": 2048}],
    ids=["chunked", "layered"],
)
def test_the_time_left_is_what_the_rest_takes_though_tokens_get_slower(caplog, settings):
    machine = Clocked(caplog, 0.01, **settings)
    machine.read(text(0, 2000))
    times = [0, *(line[0] for line in machine.lines)]
    assert all(5 <= later - earlier <= 10 for earlier, later in pairwise(times))
    assert machine.now - times[-1] <= 10 and machine.now > 60
    for at, _, total, _, left in machine.lines:
        assert total == 2000 and left == pytest.approx(machine.now - at, abs=1)
    at, done, _, speed, left = machine.lines[0]
    assert speed == pytest.approx(done / at, rel=0.02) and (2000 - done) / speed < 0.75 * left


@pytest.mark.parametrize("first_token_seconds", [1, 20])
def test_a_slow_machines_time_is_in_minutes_or_hours(caplog, first_token_seconds):
    machine = Clocked(caplog, first_token_seconds)
    machine.read(text(0, 500))
    at, *_, left = machine.lines[0]
    assert left == pytest.approx(machine.now - at, rel=0.05)


def test_short_prompts_and_long_answers_have_no_line(caplog):
    machine = Clocked(caplog, 0.01)
    for name in range(4):
        machine.read(text(name, 300))
    machine.simulation.submit(text(9, 5), max_tokens=400)
    while not machine.simulation.scheduler.idle:
        machine.step()
    assert machine.now > 20 and not machine.lines and not machine.simulation.scheduler.prefill_log.marks


def test_cached_tokens_count_as_read_but_not_toward_the_speed(caplog):
    machine = Clocked(caplog, 0.01)
    machine.read(text(0, 800))
    machine.lines.clear()
    machine.read(text(0, 1400))
    at, done, _, speed, left = machine.lines[0]
    assert done > 800 and speed < 100 / 3 and left == pytest.approx(machine.now - at, abs=1)


def test_prompts_that_share_steps_share_one_line_in_five_seconds(caplog):
    machine = Clocked(caplog, 0.01)
    oldest = machine.simulation.submit(text(0, 2000))
    machine.step()
    machine.read(text(5, 700))
    times = [line[0] for line in machine.lines]
    assert len(times) > 3 and all(later - earlier >= 5 for earlier, later in pairwise(times))
    assert {line[2] for line in machine.lines} == {2000}
    machine.simulation.abort(oldest)
    assert not machine.simulation.scheduler.prefill_log.marks
