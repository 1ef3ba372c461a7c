"""The files that flags name are edited, and the engine's own are cleaned out of /tmp. Then a process dies."""

import os
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from support.checkpoints import copy_checkpoint, edit_json
from support.servers import wait_until
from support.stand_ins import make_args
from vsgl import Client, Engine, EngineUnavailableError, ModelLoadError, SamplingParams
from vsgl.launcher.pinning import pin_checkpoints, pin_user_files, read_user_files
from vsgl.launcher.server import Server
from vsgl.runtime import host
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.endpoint_lock import is_claimed
from vsgl.scheduler_proc.policy import make_policy

HELLO = [{"role": "user", "content": "hello"}]
SEEDED = SamplingParams(max_tokens=8, seed=0, ignore_eos=True)
POLICY = """
from __future__ import annotations
import dataclasses, pathlib
@dataclasses.dataclass
class Mine:
    unused: int = 0
    def order(self, waiting, running):
        pathlib.Path(__file__ + ".ran").touch()
        return waiting
"""


@pytest.fixture
def own_tmp(monkeypatch):
    """A short folder that stands for /tmp, since other servers have their files in the real one."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(host, "TMP", Path(folder))
        yield Path(folder)


def test_an_engine_goes_on_as_it_started_when_all_its_files_are_gone(tiny, tmp_path, own_tmp, hf_tokenizer):
    (template := tmp_path / "chat_template.json").write_text('{"chat_template": "mine: {{ messages[0].content }}"}')
    (policy := tmp_path / "policy.py").write_text(POLICY)
    settings = {"chat_template": str(template), "schedule_policy": f"{policy}:Mine", "threads": 1, "port": 0}
    server = Server(EngineConfig(model=str(tiny), **settings))

    def ask():
        with suppress(EngineUnavailableError), Client(port=server.port) as client:
            return client.chat(HELLO, SEEDED, timeout=120)

    with ExitStack() as held:
        server.start(findable=True)
        held.callback(server.stop, 0)
        expected = ask()
        assert expected.prompt_token_ids == hf_tokenizer.encode("mine: hello")
        template.write_text('{"chat_template": "another: {{ messages[0].content }}"}')
        policy.unlink()
        for restarts, role in enumerate(["worker", "tokenizer"]):
            host.user_folder().rename(own_tmp / f"removed-{role}")
            assert wait_until(ask).outputs == expected.outputs
            assert is_claimed(server.endpoint) and server.status.restarts == restarts
            (tmp_path / "policy.py.ran").unlink()
            os.kill(next(child.pid for child in server.status.processes if child.role == role), signal.SIGKILL)
            wait_until(lambda: server.status.restarts > restarts and server.status.scheduler, 120)  # noqa: B023
            answer = wait_until(ask, 120)
            assert (answer.prompt_token_ids, answer.outputs) == (expected.prompt_token_ids, expected.outputs)
            assert (tmp_path / "policy.py.ran").exists()
    assert [path.suffix for path in host.user_folder().iterdir()] == [".lock"]


def pinned(tmp_path, checkpoint, held, **settings):
    args = make_args(tmp_path / "run", checkpoint, **settings)
    return pin_user_files(pin_checkpoints(args, held), read_user_files(args.config))


def test_the_given_template_replaces_every_one_that_the_model_has(tiny, tmp_path):
    folder = copy_checkpoint(tiny, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("the model's, for tools")
    edit_json(folder / "tokenizer_config.json", chat_template="the model's")
    with ExitStack() as held:
        args = pinned(tmp_path, folder, held, chat_template="é{{ messages }}")
        assert PreTrainedTokenizerFast.from_pretrained(args.checkpoint).chat_template == "é{{ messages }}"


def test_errors_name_the_users_own_policy_file(tiny, tmp_path):
    with pytest.raises(ModelLoadError, match=f"{tmp_path}/mine.py:Mine: No such file"):
        Engine("./not-looked-for-yet", schedule_policy=f"{tmp_path}/mine.py:Mine")
    (tmp_path / "mine.py").write_text("(")
    with ExitStack() as held, pytest.raises(ModelLoadError, match=rf"{tmp_path}/mine.py:Mine: Syntax.*\(mine.py, line"):
        make_policy(pinned(tmp_path, tiny, held, schedule_policy=f"{tmp_path}/mine.py:Mine").config)
