import json
import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import pytest

from support.checkpoints import IM_END, copy_checkpoint
from support.servers import wait_until
from vsgl import InvalidRequestError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import Generation, Grammar, Row, Sampling, Step, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.grammar import GRAMMARS_KEPT, LANE_THREADS, Grammars
from vsgl.worker_proc.startup import load_model, make_runner

CONFIG = EngineConfig(backend="torch", dtype="float32", kv_cache_tokens=480)
ONLY_A = Grammar('start: "a"', (IM_END,))


class HeldCompiler:
    """Notes each grammar that is compiled, and holds those that start with `#` until `go` is set."""

    def __init__(self, monkeypatch):
        self.begun, self.go, usual = [], threading.Event(), Grammars._compile

        def compile_later(grammars, lark):
            self.begun.append(lark)
            assert not lark.startswith("#") or self.go.wait(30)
            return usual(grammars, lark)

        monkeypatch.setattr(Grammars, "_compile", compile_later)


def test_a_grammar_is_compiled_once_and_beside_the_step(tiny, hf_tokenizer, monkeypatch):
    compiler = HeldCompiler(monkeypatch)
    held = replace(ONLY_A, lark=f"#\n{ONLY_A.lark}")
    runner = replace(make_runner(*load_model(CONFIG, Checkpoint(tiny)), CONFIG), grammars=Grammars(Checkpoint(tiny)))
    tasks = [Generation(grammar=held), Generation(grammar=held), Generation()]
    submits = [Submit(index, [5], Sampling(9, 300), task) for index, task in enumerate(tasks)]
    rows = [Row(index, "decode", 0, [5], [index], sample=True) for index in range(3)]
    progress = runner.run(Step(rows, submits)).progress
    assert [(one.deferred, len(one.tokens)) for one in progress] == [(True, 0), (True, 0), (False, 1)]
    assert all(one.deferred for one in runner.run(Step(rows[:2])).progress)
    compiler.go.set()
    runner.tasks[1].matcher.mask.result()
    assert [one.tokens for one in runner.run(Step(rows[:2])).progress] == [hf_tokenizer.encode("a")] * 2
    assert compiler.begun == [held.lark]


def test_a_grammar_needs_no_file_after_the_start_and_ends_with_the_requests_own_eos(tiny, hf_tokenizer, tmp_path):
    grammars = Grammars(Checkpoint(copy_checkpoint(tiny, tmp_path / "model")))
    (tmp_path / "model").rename(tmp_path / "moved")
    matcher = grammars.follow(replace(ONLY_A, eos_ids=(1, 9999)), [])
    assert matcher.mask.result().nonzero()[0].tolist() == hf_tokenizer.encode("a")
    matcher.advance(hf_tokenizer.encode("a"))
    assert matcher.mask.result().nonzero()[0].tolist() == [1]


def test_a_tokenizer_that_cannot_be_constrained_is_a_refusal(tiny, tmp_path):
    (copy_checkpoint(tiny, tmp_path) / "tokenizer.json").write_text("{}")
    with pytest.raises(InvalidRequestError, match="cannot constrain this model's tokenizer"):
        Grammars(Checkpoint(tmp_path)).follow(ONLY_A, []).mask.result()


@pytest.mark.parametrize("stray", [-1, 999_999])
def test_an_eos_id_that_the_model_lacks_does_not_disable_grammars(tiny, hf_tokenizer, tmp_path, stray):
    settings = json.dumps({"eos_token_id": [IM_END, stray]})
    (copy_checkpoint(tiny, tmp_path) / "generation_config.json").write_text(settings)
    matcher = Grammars(Checkpoint(tmp_path)).follow(ONLY_A, hf_tokenizer.encode("a"))
    assert matcher.mask.result().nonzero()[0].tolist() == [IM_END]


@pytest.mark.parametrize("named", ["<|im_end|>", {"content": "<|im_end|>"}])
def test_the_tokenizers_eos_is_indexed_when_no_config_gives_one(tiny, tmp_path, named):
    """Left to guess, llguidance may take token 0 for the EOS, and no grammar could then produce that token."""
    (copy_checkpoint(tiny, tmp_path) / "generation_config.json").write_text('{"eos_token_id": null}')
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": named}))
    assert Grammars(Checkpoint(tmp_path)).vocabulary.eos_tokens == [IM_END]


def numbered(number, comment=""):
    return Grammar(f'{comment}\nstart: "{number}"', (IM_END,))


def test_aborted_requests_leave_no_work_behind_and_hold_up_no_shorter_grammar(tiny, monkeypatch):
    compiler = HeldCompiler(monkeypatch)
    runner = replace(make_runner(*load_model(CONFIG, Checkpoint(tiny)), CONFIG), grammars=Grammars(Checkpoint(tiny)))
    threads_before = set(threading.enumerate())
    # The last two requests have the same grammar.
    costly = [numbered(min(index, 39), "#" * 70_000) for index in range(41)]
    submits = [Submit(index, [5], Sampling(9, 300), Generation(grammar=one)) for index, one in enumerate(costly)]
    runner.run(Step([], submits))
    wait_until(lambda: len(compiler.begun) == LANE_THREADS)
    masks = [task.matcher.mask for task in runner.tasks.values()]
    runner.run(Step(left=list(range(40))))
    # What remains is the lane's threads, and one for each grammar that has begun or is still wanted.
    wait_until(lambda: len(set(threading.enumerate()) - threads_before) == 2 * LANE_THREADS + 1)
    assert runner.grammars.follow(ONLY_A, []).mask.result(30).any()
    compiler.go.set()
    assert masks.pop().result(30).any()
    for mask in masks:
        with pytest.raises(CancelledError):
            mask.result(30)
    assert set(compiler.begun) == {one.lark for one in [*costly[:LANE_THREADS], ONLY_A, costly[-1]]}
    assert runner.grammars.follow(costly[20], []).mask.result(30).any()  # A dropped grammar can be asked for again.


def test_a_long_output_is_followed_no_further_once_its_request_has_left(tiny, hf_tokenizer):
    grammars = Grammars(Checkpoint(tiny))
    matcher = grammars.follow(Grammar("start: /a*/", (IM_END,)), [])
    matcher.mask.result()
    followed = []

    def output():
        asked.wait(30)
        for token in hf_tokenizer.encode("a") * 100:
            followed.append(token)
            if len(followed) == 3:
                grammars.leave(matcher)
            yield token

    asked = threading.Event()
    matcher.advance(output())
    asked.set()
    with pytest.raises(CancelledError):
        matcher.mask.result(30)
    assert len(followed) == 3


def test_grammars_in_use_and_the_latest_others_are_not_compiled_again(tiny, monkeypatch):
    compiler = HeldCompiler(monkeypatch)
    grammars = Grammars(Checkpoint(tiny))

    def answer(grammar):
        matcher = grammars.follow(grammar, [])
        matcher.mask.result()
        grammars.leave(matcher)

    grammars.follow(numbered("running"), [])
    for number in range(2 * GRAMMARS_KEPT):
        answer(numbered("an agent's"))
        answer(numbered(number))
    answer(numbered("running"))
    assert len(compiler.begun) == len(set(compiler.begun))
    answer(numbered(0))
    assert compiler.begun.count(numbered(0).lark) == 2
