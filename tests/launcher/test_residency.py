"""Who has an engine when, in a simulation with a clock of its own. Sizes are in gigabytes."""

import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from vsgl.launcher.serve.memory import Need
from vsgl.launcher.serve.residency import RECENT_SECONDS, Grant, Refuse, Residency, Start, Stop, Ticket

TICK = 0.25
LOAD_SECONDS = 4
STOP_SECONDS = 1


def need(fixed, least=1, most=1):
    return Need(fixed, floor=min(least, 0.5), least=least, most=most)


class Machine:
    """It does what the residency decides, and checks at each step what must always hold."""

    def __init__(self, memory, limit=math.inf, **needs):
        self.memory = memory
        self.needs = needs
        self.residency = Residency(limit)
        self.now = 0
        self.due = []
        self.engines = {}  # Each one's memory, if its pool were full.
        self.ready = set()
        self.open = Counter()
        self.log = []
        self.work = {}
        self.waits = []

    def later(self, seconds, what):
        self.due.append((self.now + seconds, what))

    def ask(self, model, seconds=1, keep_alive=None, then=lambda: None):
        ticket = Ticket(model, self.needs[model], self.now, keep_alive, usual_keep_alive=300)
        self.work[ticket] = (seconds, then)
        self.residency.ask(ticket)
        self.plan()
        return ticket

    def keep_asking(self, model, seconds, until):
        if self.now < until:
            self.ask(model, seconds, then=lambda: self.keep_asking(model, seconds, until))

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now += TICK
            ripe = [what for at, what in self.due if at <= self.now]
            self.due = [(at, what) for at, what in self.due if at > self.now]
            for what in ripe:
                what()
                self.plan()
            self.plan()
        return self

    def plan(self):
        """Only the weights are in memory, since no pool has been filled."""
        free = self.memory - sum(self.needs[model].fixed for model in self.ready)
        for model in self.ready:
            self.residency.residents[model].in_use = self.needs[model].fixed
        for action in self.residency.plan(self.now, free):
            match action:
                case Start(ticket, pool):
                    self.start(ticket.model, pool)
                case Grant(ticket):
                    self.grant(ticket)
                case Refuse(ticket):
                    del self.work[ticket]
                    self.log.append(f"refuse {ticket.model}")
                case Stop(model):
                    assert not self.open[model]
                    self.log.append(f"stop {model}")
                    self.later(STOP_SECONDS, lambda model=model: self.stopped(model))

    def start(self, model, pool):
        assert model not in self.engines
        self.engines[model] = self.needs[model].fixed + pool
        assert sum(self.engines.values()) <= self.memory + 1e-9
        self.log.append(f"start {model}")
        self.later(LOAD_SECONDS, lambda: (self.ready.add(model), self.residency.on_loaded(model, self.now)))

    def grant(self, ticket):
        assert ticket.model in self.ready
        seconds, then = self.work[ticket]
        self.open[ticket.model] += 1
        self.waits.append((ticket.model, self.now - ticket.asked_at))

        def finish():
            del self.work[ticket]
            self.open[ticket.model] -= 1
            self.residency.release(ticket, self.now)
            self.plan()
            then()

        self.later(seconds, finish)

    def stopped(self, model):
        del self.engines[model]
        self.ready.remove(model)
        self.residency.on_stopped(model)

    def use(self, *models):
        for model in models:
            self.ask(model)
            self.run(20)
        return self


def test_twenty_first_requests_start_one_engine():
    machine = Machine(10, a=need(3))
    for _ in range(20):
        machine.ask("a")
    assert machine.run(10).log == ["start a"]
    assert machine.waits == [("a", LOAD_SECONDS)] * 20


def test_the_idle_engine_that_was_used_longest_ago_makes_room():
    machine = Machine(9, a=need(2), b=need(2), c=need(2), d=need(2)).use("a", "b", "c", "a", "d")
    assert machine.log == ["start a", "start b", "start c", "stop b", "start d"]


def test_an_idle_engine_goes_before_a_busy_one_that_is_older():
    machine = Machine(6, a=need(2), b=need(2), c=need(2))
    machine.ask("a", seconds=100)
    assert machine.use("b", "c").log == ["start a", "start b", "stop b", "start c"]


def test_a_small_engine_stays_if_the_large_one_must_go_anyway():
    machine = Machine(12, small=need(1), large=need(7), other=need(7)).use("small", "large", "other")
    assert machine.log == ["start small", "start large", "stop large", "start other"]


def test_an_engine_stops_when_it_has_been_idle_for_its_keep_alive():
    machine = Machine(10, a=need(1), b=need(1), c=need(1))
    machine.ask("a", seconds=400)
    machine.ask("b", keep_alive=0)
    machine.ask("c", keep_alive=math.inf)
    assert machine.run(10).engines.keys() == {"a", "c"}
    assert machine.run(690).engines.keys() == {"a", "c"}
    assert machine.run(10).engines.keys() == {"c"}


def test_a_request_that_comes_while_its_engine_stops_gets_a_new_one():
    machine = Machine(10, a=need(1))
    machine.ask("a", keep_alive=0, then=lambda: machine.ask("a"))
    assert machine.run(20).log == ["start a", "stop a", "start a"]
    assert not machine.work


def test_models_that_cannot_share_take_turns_and_spend_most_of_the_time_answering():
    machine = Machine(5, a=need(3), b=need(3))
    for model, seconds in [("a", 1), ("a", 1.75), ("a", 0.5), ("b", 1)]:
        machine.keep_asking(model, seconds, until=600)
    machine.run(640)
    assert not machine.work
    assert max(wait for _, wait in machine.waits) < 20
    assert sum(model == "b" for model, _ in machine.waits) > 100


def test_one_of_two_busy_engines_drains_for_a_third_model():
    machine = Machine(8, a=need(3), b=need(3), c=need(3))
    for model, seconds in zip("aaaccc", (5, 7, 11, 6, 8.5, 13), strict=True):
        machine.keep_asking(model, seconds, until=300)
    machine.run(100).ask("b")
    assert dict(machine.run(40).waits)["b"] < 2 * 13 + STOP_SECONDS + LOAD_SECONDS


def test_what_an_engine_has_yet_to_take_is_not_given_out_again():
    machine = Machine(30, small=need(1), b=need(8), c=need(8)).use("small")
    machine.memory = 12  # Another program has grown.
    machine.ask("b")
    machine.ask("c")
    assert machine.run(30).log == ["start small", "start b", "stop b", "start c"]


def test_a_client_that_unloads_a_model_does_not_take_it_from_another_that_is_using_it():
    machine = Machine(10, a=need(1))
    machine.ask("a", seconds=5, keep_alive=0)
    machine.run(6).ask("a")
    assert machine.run(100).log == ["start a"]


def test_an_engine_that_a_long_request_holds_goes_on_taking_short_ones():
    machine = Machine(5, a=need(3), b=need(3))
    machine.ask("a", seconds=100)
    machine.run(20).ask("b")
    machine.run(20).ask("a")
    assert machine.waits[-1] == ("a", 0)
    assert machine.run(80).waits[-1][0] == "b"


def test_a_small_model_does_not_wait_behind_a_large_one_unless_it_would_take_its_memory():
    for memory, starts in [(12, True), (9, False)]:
        machine = Machine(memory, a=need(5), large=need(7), small=need(1))
        machine.ask("a", seconds=100)
        machine.run(10).ask("large")
        machine.ask("small")
        assert ("start small" in machine.log) == starts
        assert not machine.run(150).work


def test_nothing_is_evicted_for_a_request_that_has_left():
    machine = Machine(5, a=need(3), b=need(3))
    machine.ask("a", seconds=30)
    ticket = machine.run(10).ask("b")
    machine.residency.release(ticket, machine.now)
    assert machine.run(60).log == ["start a"]


def test_a_model_that_can_never_fit_is_refused_at_once_and_evicts_nothing():
    machine = Machine(8, a=need(2), huge=need(9)).use("a")
    ticket = machine.ask("huge")
    machine.residency.release(ticket, machine.now)
    assert machine.log == ["start a", "refuse huge"]


def test_a_model_that_fits_only_with_a_short_context_gets_all_that_there_is():
    assert Machine(8, a=need(7, least=3, most=6)).use("a").engines == {"a": 8}


def test_a_pool_takes_half_of_what_is_left_but_no_more_than_it_can_use_or_the_limit_allows():
    assert Machine(20, a=need(4, most=100)).use("a").engines == {"a": 12}
    assert Machine(20, a=need(4, most=3)).use("a").engines == {"a": 7}
    assert Machine(20, limit=10, a=need(4, most=100)).use("a").engines == {"a": 7}


def test_models_that_fit_together_stop_evicting_each_other():
    needs = dict.fromkeys("ab", need(5, least=2, most=100))
    machine = Machine(16, **needs).use(*"ababab")
    assert machine.log == ["start a", "stop a", "start b", "start a"]
    expecting = Machine(16, **needs)
    expecting.residency.expect("b", needs["b"], 0)
    assert expecting.use(*"abab").log == ["start a", "start b"]
    assert expecting.run(RECENT_SECONDS).use("a").engines == {"a": 10.5}


def test_when_another_program_takes_the_memory_idle_engines_stop_oldest_first():
    machine = Machine(12, a=need(2), b=need(2), c=need(2)).use("b", "a", "c")
    machine.memory = 5
    assert machine.run(10).engines.keys() == {"a", "c"}
    machine.memory = 1
    assert machine.run(10).engines.keys() == {"c"}


def test_memory_that_another_program_has_freed_is_found():
    machine = Machine(5, a=need(2), large=need(9)).use("a")
    machine.memory = 10
    assert machine.use("large").log == ["start a", "stop a", "start large"]


def test_an_engine_that_has_failed_is_replaced_and_no_other_is_touched():
    machine = Machine(10, a=need(2), b=need(2)).use("a", "b")
    machine.ask("a", seconds=5)
    machine.residency.on_failed("a")
    machine.ask("a")
    assert machine.run(20).log == ["start a", "start b", "stop a", "start a"]
    assert not machine.work


@settings(max_examples=60)
@given(
    st.lists(st.builds(need, st.integers(1, 9), st.integers(1, 3), st.integers(3, 9)), min_size=4, max_size=4),
    st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 6), st.integers(1, 8), st.booleans()), max_size=12),
)
def test_whatever_is_asked_memory_is_never_overspent_and_every_wait_is_bounded(needs, clients):
    machine = Machine(10, **dict(zip("abcd", needs, strict=True)))
    for model, pause, seconds, is_insistent in clients:
        machine.run(pause)
        if is_insistent:
            machine.keep_asking(model, seconds, until=250)
        else:
            machine.ask(model, seconds, keep_alive=pause)
    assert not machine.run(350).work
    longest_turn = 2 * LOAD_SECONDS + 2 * 8 + STOP_SECONDS + 1
    assert all(wait <= 4 * longest_turn for _, wait in machine.waits)
