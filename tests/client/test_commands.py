"""The commands against a server that misbehaves on cue."""

import json
import os
import pty
import runpy
import select
import signal
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

from support.mock_http import mock_http
from support.servers import VSGL, wait_until
from vsgl import EngineError
from vsgl.client.commands.batch import run_batch_file
from vsgl.client.commands.remote import Remote
from vsgl.client.commands.status import show_status

WORD = {"choices": [{"delta": {"content": "Once"}}]}
EVENTS = {"Content-Type": "text/event-stream"}


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        ((200, iter([WORD, {"error": {"message": "out of luck"}}])), "^out of luck$"),
        ((200, b': keep-alive\n\ndata: {"error": {"message": "too late"}}\n\n', EVENTS), "^too late$"),
        ((200, b": keep-alive\n\n", EVENTS), "the answer was cut off"),
        ((200, iter([WORD])), "the answer was cut off"),
        ((404, {"detail": "Not Found"}), "not vsgl.*Not Found"),
    ],
)
def test_a_stream_that_goes_wrong_is_an_error(reply, named):
    with mock_http(lambda *_: reply) as port, pytest.raises(EngineError, match=named):
        list(Remote("127.0.0.1", port, None).stream("/v1/chat/completions", {}))


def test_keep_alives_are_not_chunks_to_the_commands_or_to_the_load_script():
    complete = runpy.run_path(Path(__file__).parents[2] / "scripts/bench/load.py")["complete"]
    chunks = [WORD, {"choices": [], "usage": {"completion_tokens": 1}}]
    stream = "".join(f": keep-alive\n\ndata: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode()
    with mock_http(lambda *_: (200, stream, EVENTS)) as port:
        assert list(Remote("127.0.0.1", port, None).stream("/v1/chat/completions", {})) == chunks
        assert len(complete(port, "mock", [1], 1)[0]) == 1
        stream = b': keep-alive\n\ndata: {"error": {"message": "too late"}}\n\n'
        with pytest.raises(SystemExit, match="too late"):
            complete(port, "mock", [1], 1)


def test_a_batch_never_asks_for_a_stream(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(json.dumps({"url": "/v1/completions", "body": {"stream": True}}))
    with mock_http(lambda _, body: (200, body or {"max_concurrent": 1, "data": [{"id": "mock"}]})) as port:
        assert run_batch_file(Remote("127.0.0.1", port, None), source, output := tmp_path / "out.jsonl")
    assert json.loads(output.read_text())["response"]["body"] == {"stream": False}


def test_a_batch_spares_its_output_if_the_server_is_not_ready_and_waits_if_it_is_full(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"url": "/v1/completions", "body": {}}))
    output.write_text("earlier results")
    replies = {
        "/v1/models": [(200, {"data": [{"id": "mock"}]})] * 2,
        "/health": [(503, {"state": "loading"}), (200, {"max_concurrent": 1})],
        "/v1/completions": [(429, {}), (200, {"id": "at last"})],
    }
    with mock_http(lambda path, _: replies[path].pop(0)) as port:
        remote = Remote("127.0.0.1", port, None)
        with pytest.raises(EngineError, match="its state is loading"):
            run_batch_file(remote, source, output, overwrite=True)
        assert output.read_text() == "earlier results"
        assert run_batch_file(remote, source, output, overwrite=True)
    assert json.loads(output.read_text())["response"]["request_id"] == "at last"


def test_status_says_that_a_restarting_engine_is_loading(capsys):
    health = {"status": "unhealthy", "state": "ready", "model_loaded": False, "last_error": None}
    health |= {"uptime_seconds": 1, "device": "cpu", "processes": []}
    replies = {"/health": (503, health), "/v1/models": (200, {"data": [{"id": "mock"}]})}
    with mock_http(lambda path, _: replies[path]) as port:
        assert not show_status(Remote("127.0.0.1", port, None), False)
    assert "loading again after a fault" in capsys.readouterr().out


def test_on_a_terminal_ctrl_c_stops_an_answer_and_keeps_it_and_at_the_prompt_leaves():
    asked, over = [], threading.Event()

    def words():
        yield WORD
        over.wait()

    def answer(_, body):
        asked.append(body)
        return 200, words() if body else {"data": [{"id": "mock"}]}

    def expect(text):
        shown = b""
        while not shown.endswith(text):
            assert select.select([keyboard], [], [], 30)[0], shown
            shown += os.read(keyboard, 1)
        wait_until(lambda: psutil.Process(chat.pid).status() == psutil.STATUS_SLEEPING)
        return shown

    keyboard, terminal = pty.openpty()
    with mock_http(answer) as port:
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        with subprocess.Popen(
            [VSGL, "chat", "--port", str(port)], env=os.environ | {"TERM": "dumb"}, **streams
        ) as chat:
            try:
                assert b"Ctrl-D leaves" in expect(b"> ")
                for line in (b"one\n", b"two\n"):
                    os.write(keyboard, line)
                    expect(b"Once")
                    chat.send_signal(signal.SIGINT)
                    expect(b"> ")
                chat.send_signal(signal.SIGINT)
                assert chat.wait(20) == 130
            finally:
                chat.kill()
                over.set()
    os.close(keyboard), os.close(terminal)
    assert [message["content"] for message in asked[-1]["messages"]] == ["one", "Once", "two"]
