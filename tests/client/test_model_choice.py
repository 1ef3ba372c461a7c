"""The commands against a mock of a server that offers several models."""

import io
import json
import time
from datetime import UTC, datetime
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from support.mock_http import mock_http
from vsgl import EngineError
from vsgl.client.commands import ps
from vsgl.client.commands.batch import run_batch_file
from vsgl.client.commands.chat import answer_once, run_chat
from vsgl.client.commands.remote import Remote
from vsgl.client.commands.status import show_status

ODD = "odd\x1b[2J/na?me"


class Server:
    def __init__(self):
        self.tasks = {"embedder": "embed", "cold": "generate", "warm": "generate", ODD: "generate"}
        self.loaded = {"warm": {"state": "ready"}}
        self.asked = []
        self.listed = []
        self.is_closing = False
        self.only = None  # If set, it is `vsgl-launch` with this model.

    def answer(self, target, body):
        url = urlsplit(target)
        name = (body or {}).get("model") or parse_qs(url.query).get("model", [None])[0]
        name = unquote(url.path.removeprefix("/v1/models/")) if url.path.startswith("/v1/models/") else name
        if self.only:
            return self._answer_as_launch(url.path, name)
        if name == "broken":
            return 500, {"error": {"message": "it broke"}}
        if name is not None and (name := str(name).removesuffix(":latest")) not in self.tasks:
            return 404, {"error": {"message": f"{name} not found"}}
        if body:
            self.asked.append((name, [message["content"] for message in body.get("messages", [])]))
        if body and body["stream"]:
            chunk = json.dumps({"choices": [{"delta": {"content": f"I am {name}"}}]})
            ending = "" if body.get("max_tokens") else "data: [DONE]\n\n"
            return 200, f"data: {chunk}\n\n{ending}".encode(), {"Content-Type": "text/event-stream"}
        if url.path == "/health" and name:
            return 503, {"error": {"message": "not loaded"}}
        if url.path == "/health" and self.is_closing:
            return 503, {"status": "unhealthy", "models": self.loaded}
        return 200, {
            "/v1/models": {"data": [{"id": name, "task": task} for name, task in self.tasks.items()]},
            "/health": {"models": self.loaded},
            "/watch": {"health": {"max_concurrent": 1}},
            "/api/ps": {"models": self.listed},
        }.get(url.path, {"id": name, "model": name})

    def _answer_as_launch(self, path, name):
        if path.startswith("/v1/models/") and name != self.only:
            return 404, {}
        return 200, {"id": self.only, "model": self.only, "max_concurrent": 1, "data": [{"id": self.only}]}


@pytest.fixture
def server():
    server = Server()
    with mock_http(server.answer) as port:
        server.remote = Remote("127.0.0.1", port, None)
        yield server


@pytest.fixture
def typed(monkeypatch):
    def type_in(text, on_terminal=True):
        stdin = io.StringIO(text)
        stdin.isatty = lambda: on_terminal
        monkeypatch.setattr("sys.stdin", stdin)

    return type_in


@pytest.mark.parametrize(("reply", "model"), [("\n", "warm"), ("2\n", "cold"), ("9\n?\ncold:latest\n", "cold")])
def test_a_terminal_gets_a_choice_with_loaded_models_first_and_no_embedder(server, typed, capsys, reply, model):
    typed(reply)
    assert answer_once(server.remote, None, "hi", "Be brief.", True)
    printed, said = capsys.readouterr()
    assert said.startswith("  1  warm (loaded)\n  2  cold\n  3  odd\\x1b[2J/na?me\nWhich model? [1] ")
    assert server.asked == [(model, ["Be brief.", "hi"])] and printed == f"I am {model}"
    assert (f"loading {model}" in said) == (model == "cold")


def test_with_nobody_to_ask_the_error_lists_the_models(server, typed):
    typed("hi\n", on_terminal=False)
    with pytest.raises(EngineError, match="give --model: warm, cold, odd"):
        run_chat(server.remote, None, None, True)
    typed("")
    with pytest.raises(EngineError, match="no model was chosen"):
        run_chat(server.remote, None, None, True)
    server.tasks = {"embedder": "embed"}
    with pytest.raises(EngineError, match="no model to chat with; get one with vsgl pull"):
        run_chat(server.remote, None, None, True)
    with pytest.raises(EngineError, match="it broke"):
        run_chat(server.remote, "broken", None, True)
    assert not server.asked


def test_a_chat_goes_on_with_another_model_by_its_name_or_its_number(server, typed, capsys):
    typed("a\n/model\n/model 2\nb\n/model gone\n/model warm\nc\n", on_terminal=False)
    assert not run_chat(server.remote, ODD, None, True)
    assert [model for model, _ in server.asked] == [ODD, "cold", "warm"]
    assert server.asked[-1][1] == ["a", f"I am {ODD}", "b", "I am cold", "c"]
    printed, said = capsys.readouterr()
    assert "na?me (this chat)" in said and "gone not found" in said and "\x1b" not in printed + said


def test_one_answer_that_is_cut_off_is_a_failure(server, capsys):
    assert not answer_once(server.remote, "warm", "hi", None, True, max_tokens=1)
    assert "the answer was cut off" in capsys.readouterr().err


def test_status_of_a_model_that_is_not_loaded_says_so(server, capsys):
    assert show_status(server.remote, False, "cold:latest")
    assert capsys.readouterr().out == "model      cold\nhealth     not loaded; it starts when a request names it\n"


def run_batch(server, folder, names, model=None):
    bodies = [{"model": name} if name else {} for name in names]
    lines = [{"custom_id": number, "url": "/v1/completions", "body": body} for number, body in enumerate(bodies)]
    (folder / "in.jsonl").write_text("\n".join([*map(json.dumps, lines), "not JSON"]))
    run_batch_file(server.remote, folder / "in.jsonl", folder / "out.jsonl", model=model)
    *rows, _ = sorted(
        map(json.loads, (folder / "out.jsonl").read_text().splitlines()), key=lambda row: str(row["custom_id"])
    )
    return [row["response"]["body"].get("model") or row["response"]["status_code"] for row in rows]


def test_a_batch_runs_each_models_rows_together(server, tmp_path):
    names = ["warm", None, "gone", "warm:latest", "cold", 7]
    assert run_batch(server, tmp_path, names, "cold") == ["warm", "cold", 404, "warm", "cold", 404]
    assert [model for model, _ in server.asked] == ["cold", "cold", "warm", "warm"]


def test_a_batch_whose_rows_need_a_model_is_refused_before_it_writes(server, tmp_path):
    with pytest.raises(EngineError, match="line 2 names no model; give --model with one of embedder, cold"):
        run_batch(server, tmp_path, ["warm", None])
    assert not (tmp_path / "out.jsonl").exists()


def test_a_batch_is_continued_only_by_the_models_that_began_it(server, tmp_path):
    names = [None, "warm", "warm"]
    answers = run_batch(server, tmp_path, names, "cold")
    output = tmp_path / "out.jsonl"
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(EngineError, match="run of cold, but warm would answer it now"):
        run_batch(server, tmp_path, names, "warm")
    assert run_batch(server, tmp_path, names, "cold") == answers and len(server.asked) == 4


def keep_first_rows(folder, count):
    output = folder / "out.jsonl"
    output.write_text(kept := "".join(output.read_text().splitlines(keepends=True)[:count]))
    return kept


def test_a_server_of_one_model_continues_a_batch_of_several_only_if_the_rest_is_for_that_model(server, tmp_path):
    names = ["cold", "cold", "warm"]
    run_batch(server, tmp_path, names)
    kept = keep_first_rows(tmp_path, 2)
    server.only = "cold"
    with pytest.raises(EngineError, match=r"begun on vsgl serve.*line 3 is for warm.*--overwrite"):
        run_batch(server, tmp_path, names)
    assert (tmp_path / "out.jsonl").read_text() == kept

    server.only = None
    (tmp_path / "out.jsonl").unlink()
    run_batch(server, tmp_path, ["gone", "cold", None], "cold")
    keep_first_rows(tmp_path, 2)
    server.only = "cold"
    assert run_batch(server, tmp_path, ["gone", "cold", None]) == [404, "cold", "cold"]


def test_a_server_of_one_model_continues_its_own_batch_whatever_the_lines_name(server, tmp_path):
    server.only = "cold"
    run_batch(server, tmp_path, ["cold", "warm"])
    keep_first_rows(tmp_path, 1)
    assert run_batch(server, tmp_path, ["cold", "warm"]) == ["cold", "cold"]


def test_each_command_says_that_the_server_is_shutting_down(server, tmp_path):
    server.is_closing = True
    with pytest.raises(EngineError, match="shutting down"):
        run_batch(server, tmp_path, ["warm"])
    with pytest.raises(EngineError, match="shutting down"):
        show_status(server.remote, False)
    with pytest.raises(EngineError, match="shutting down"):
        run_chat(server.remote, None, None, True)


def test_ps_says_how_long_each_engine_stays(server, capsys):
    flags = ["--port", str(server.remote.port)]
    assert ps.main(flags) and "No model is loaded" in capsys.readouterr().out
    for name, seconds, context in [("a", 1800, 4096), (ODD, 9e9, None), ("c", -1, 1), ("d", 3 * 3600, 1)]:
        stops = datetime.fromtimestamp(time.time() + seconds, UTC).isoformat()
        model = {"id": name, "state": "ready", "size": 1.5e9, "context_length": context, "expires_at": stops}
        server.listed.append(model)
    assert ps.main(flags)
    assert capsys.readouterr().out.splitlines() == [
        "NAME              STATE  MEMORY  CONTEXT  STOPS",
        "a                 ready  1.5 GB  4,096    in 30 min",
        "odd\\x1b[2J/na?me  ready  1.5 GB  -        never",
        "c                 ready  1.5 GB  1        now",
        "d                 ready  1.5 GB  1        in 3 h",
    ]
