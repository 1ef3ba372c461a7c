import pytest

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Generate
from vsgl.protocol.codec import PackedIds
from vsgl.protocol.messages import Abort, Generation, Sampling
from vsgl.tokenizer_proc.inputs.processor import TokenizedRequest
from vsgl.tokenizer_proc.recovery import QUARANTINE_CHUNK, ReplayLog
from vsgl.tokenizer_proc.requests.generation import Choice, GenerationRequest
from vsgl.tokenizer_proc.requests.request import Caller, Prompt
from vsgl.tokenizer_proc.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Checkpoint(tiny))


class EngineCore:
    """It stands for the scheduler. A choice is known by its prompt's one token."""

    def __init__(self, count, tokenizer):
        request = GenerationRequest(Caller(b"", b""), Generate("", ""))
        prompts = [
            TokenizedRequest("", "", PackedIds("i", [name]), Sampling(9, 9), Generation()) for name in range(count)
        ]
        self.has = {}
        self.log = ReplayLog(self.receive)
        self.choices = [Choice(request, 0, Prompt(one.ids), one, tokenizer) for one in prompts]
        for choice in self.choices:
            self.log.add(choice)
        self.log.on_new_engine_core()

    def receive(self, message):
        if isinstance(message, Abort):
            del self.has[message.id]
        else:
            self.has[message.id] = message

    def names(self):
        return [submit.prompt[0] for submit in self.has.values()]

    def max_chunks(self):
        return [submit.max_chunk for submit in self.has.values()]

    def crash(self, *running):
        for name in running:
            self.log.on_admitted(self.choices[name])
        failed = self.log.on_crash()
        for choice in failed:
            self.log.remove(choice)
        self.has = {}
        self.log.on_new_engine_core()
        return [choice.prompt.ids[0] for choice in failed]


def test_choices_are_submitted_again_with_their_output_under_new_ids(tokenizer):
    engine = EngineCore(2, tokenizer)
    old_ids = set(engine.has)
    engine.choices[1].tokens += [7, 8]
    engine.crash(0, 1)
    assert [submit.output for submit in engine.has.values()] == [[], [7, 8]] and not old_ids & set(engine.has)


def test_a_choice_that_gets_further_between_crashes_is_never_quarantined(tokenizer):
    engine = EngineCore(2, tokenizer)
    for _ in range(10):
        assert engine.crash(0) == [] and engine.names() == [0, 1]
        engine.log.on_progress(engine.choices[0])


def test_quarantined_choices_run_alone_and_only_the_poison_request_fails(tokenizer):
    engine = EngineCore(4, tokenizer)  # The second is the poison request, and the last is only queued.
    assert engine.crash(0, 1, 2) == engine.crash(0, 1, 2) == []
    assert engine.names() == [0] and engine.max_chunks() == [QUARANTINE_CHUNK]
    engine.log.on_progress(engine.choices[0])
    assert engine.names() == [1]
    assert [engine.crash(), engine.crash(1)] == [[], [1]]
    assert engine.names() == [2]
    engine.log.remove(engine.choices[2])
    assert engine.names() == [0, 3] and engine.max_chunks() == [QUARANTINE_CHUNK, None]
