"""`vsgl run` and `vsgl launch`, and the life of the server that they start. The agents here are stand-ins."""

import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from support.mock_http import mock_http
from support.servers import KEY, VSGL, home_with_no_models, is_gone, wait_until
from support.stores import put_in_ollama
from support.vision import image_part, picture
from vsgl.launcher.commands import activity, launch, model_server, run
from vsgl.launcher.commands.agents import AGENTS
from vsgl.launcher.commands.serve import ServeParser
from vsgl.launcher.commands.users_lock import UsersLock
from vsgl.protocol.errors import EngineError
from vsgl.runtime.log_writer import CONTROLS

GREEDY = ["--temperature", "0", "--max-tokens", "6"]
# It finds its server, model and key where the agent of its name does, asks for a token, and records all that it saw.
STAND_IN = """
import json, os, signal, sys, tomllib, urllib.request
name, arguments, env = os.path.basename(sys.argv[0]), sys.argv[1:], dict(os.environ)
body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
if name == "codex":
    settings = tomllib.loads("\\n".join(one[9:] for one in arguments if one.startswith("--config=")))
    provider = settings["model_providers"][settings["model_provider"]]
    url, model, key = provider["base_url"] + "/responses", settings["model"], env[provider["env_key"]]
    body, context = {"input": "Hi", "max_output_tokens": 1}, settings["model_context_window"]
elif name == "claude":
    settings = json.load(open(arguments[arguments.index("--settings") + 1]))
    own = env | settings["env"]
    url, model, key = own["ANTHROPIC_BASE_URL"] + "/v1/messages", own["ANTHROPIC_MODEL"], own["ANTHROPIC_AUTH_TOKEN"]
    context = int(own["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
elif name == "opencode":
    settings = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    provider, model = settings["model"].split("/", 1)
    provider = settings["provider"][provider]
    url, key = provider["options"]["baseURL"] + "/chat/completions", provider["options"]["apiKey"]
    context = provider["models"][model]["limit"]["context"]
else:
    settings = json.load(open(env["QWEN_CODE_SYSTEM_SETTINGS_PATH"]))
    model = settings["model"]["name"]
    (provider,) = (one for one in settings["modelProviders"]["openai"] if one["id"] == model)
    url, key = provider["baseUrl"] + "/chat/completions", env[provider["envKey"]]
    context = provider["generationConfig"]["contextWindowSize"]
request = urllib.request.Request(url, json.dumps(body | {"model": model}).encode(), {"Authorization": "Bearer " + key})
answer = json.load(urllib.request.urlopen(request))
with open(sys.argv[0] + ".json", "w") as record:
    json.dump({"arguments": arguments, "env": env, "settings": settings, "context": context, "answer": answer}, record)
if "stay" in arguments:
    signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
    os.write(1, b"working\\n")
    sys.stdin.read()
sys.exit(7)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """This process and its children have no models, and the stand-ins are the only agents that they can find."""
    (tmp_path / "bin").mkdir()
    for name in AGENTS:
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable} -IS\n{STAND_IN}")
        (tmp_path / "bin" / name).chmod(0o755)
    environment = home_with_no_models(tmp_path)
    kernels = environment.get("NUMBA_CACHE_DIR") or f"{environment['XDG_CACHE_HOME']}/vsgl"
    own = {"PATH": tmp_path / "bin", "XDG_CACHE_HOME": tmp_path / "cache", "NUMBA_CACHE_DIR": kernels, "TERM": "xterm"}
    for name, value in (environment | own | {"QWEN_CODE_SYSTEM_SETTINGS_PATH": tmp_path / "qwen.json"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(model_server, "start_logging", lambda _: None)  # It would outlast the test.
    return tmp_path


def launched(home, agent, *arguments):
    """What the stand-in saw."""
    with pytest.raises(SystemExit) as ended:
        launch.main([agent, *map(str, arguments)])
    assert ended.value.code == 7
    return SimpleNamespace(**json.loads((home / "bin" / f"{agent}.json").read_text()))


def pipe_in(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def server_with(model, *flags):
    parser = ServeParser("test", "")
    parser.add_serve_flags()
    flags = list(map(str, flags))
    return model_server.server_with(str(model), parser.take_options(parser.read(flags), flags), {})


def server_at(port):
    return psutil.Process(int(UsersLock("127.0.0.1", port).path.read_text()))


def read_until(screen, words):
    shown = b""
    while words not in shown:
        assert select.select([screen], [], [], 100)[0], shown
        shown += os.read(screen, 2**16)
    return shown.decode(errors="replace")


@contextmanager
def running(*arguments, **streams):
    """A command in a process group of its own, as a shell starts it."""
    with subprocess.Popen([VSGL, *map(str, arguments)], process_group=0, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def terminal():
    screen, device = pty.openpty()
    with open(device, "w") as stream, open(screen, "rb"):
        yield screen, stream


@contextmanager
def mock_server(**card):
    with mock_http(lambda *_: (200, {"id": "mock", "owned_by": "vsgl", **card})) as port:
        yield port


def test_a_started_server_ignores_ctrl_c_and_stays_until_its_last_user_has_gone(home, tiny_long, unused_port):
    """The agent's command starts it, and a chat in a terminal joins it, outlives the agent and is killed."""
    address = ["--port", unused_port, "--api-key", KEY]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with ExitStack() as held:
        flags = ["--model", tiny_long.name, *address, "--threads", 1, "--kv-cache-tokens", 40_000, "--", "stay"]
        agent = held.enter_context(running("launch", "claude", *flags, cwd=tiny_long.parent, text=True, **pipes))
        assert agent.stdout.readline() == "working\n", agent.stderr.read()
        server = server_at(unused_port)
        assert KEY not in " ".join(server.cmdline()) and "--context-length=65536" in server.cmdline()
        seen = json.loads((home / "bin/claude.json").read_text())
        assert seen["context"] == 40_000 and KEY not in " ".join(seen["arguments"])
        os.killpg(agent.pid, signal.SIGINT)
        assert agent.stdout.readline() == "interrupted\n"

        screen, device = held.enter_context(terminal())
        chat = held.enter_context(running("run", tiny_long, *address, *GREEDY, **dict.fromkeys(pipes, device)))
        shown = read_until(screen, b"> ")
        assert shown.index("[0 s] starting") < shown.index("using the server at") < shown.index("disk cache")

        agent.terminate()
        assert agent.wait(30) == 128 + signal.SIGTERM
        said = agent.stderr.read()
        assert f"the disk cache is in {home}/cache/vsgl/kv; its files reveal" in said
        assert (home / "cache/vsgl/kv").is_dir() and not Path(seen["arguments"][1]).exists()
        log = Path(re.search(r"log, .* is (\S+)", said)[1])
        os.write(screen, b"Hello\r")
        read_until(screen, b"cached]")
        assert "stopping" not in log.read_text()

        processes = [server, *server.children(recursive=True)]
        chat.kill()
        wait_until(lambda: all(is_gone(process.pid) for process in processes), 60)
        assert "Traceback" not in log.read_text()


def test_a_server_that_was_started_with_no_flags_has_the_other_models_too(home, tiny_gguf, unused_port):
    for name in ("first", "second"):
        put_in_ollama(home / "ollama", f"registry.ollama.ai/library/{name}/latest", tiny_gguf)
    with server_with("first", "--port", unused_port) as first, server_with("second", "--port", unused_port) as second:
        assert (first.is_new, second.is_new, second.model) == (True, False, "second:latest")
        assert second.remote.log == first.remote.log and not second.card()["disk_cache"]
        server = server_at(unused_port)
    server.wait(60)


def test_a_server_that_lacks_the_model_is_left_alone_and_the_new_one_gets_the_flags(home, server, tiny, capsys):
    """`vsgl-launch` would have answered to this name, with its own model."""
    (home / "models.toml").touch()
    flags = ["--keep-alive=inf", "--memory-gb=3.0", f"--config={home}/models.toml", "--disable-radix-cache"]
    flags += ["--system-prompt=-a b", "--allowed-origins=https://a.example", "--allowed-origins=https://b.example"]
    with server_with(tiny, "--port", server.port, "-c", 0, *flags) as started:
        assert started.remote.port != server.port and [card["id"] for card in started.remote.models()] == [str(tiny)]
        process = server_at(started.remote.port)
        assert set(flags) <= set(process.cmdline()) and "--context-length" not in " ".join(process.cmdline())
    assert f"port {server.port} is taken" in capsys.readouterr().err
    process.wait(60)


def test_a_server_that_cannot_start_gives_its_reason(home, tiny):
    with pytest.raises(EngineError, match="did not start: --kv-cache-dir-gb needs --kv-cache-dir"):
        server_with(tiny, "--port", 0, "--kv-cache-dir-gb", 1).__enter__()


def test_a_model_that_cannot_run_starts_no_server(home):
    (home / "empty.gguf").touch()
    with pytest.raises(EngineError, match=r"cannot run .*empty\.gguf"):
        server_with(home / "empty.gguf", "--port", 0).__enter__()


def test_a_server_that_has_the_model_once_it_is_downloaded_is_used(home, tiny):
    answers = iter([(404, {}), (200, {"id": "mock", "owned_by": "vsgl"})])
    with mock_http(lambda *_: next(answers)) as port, server_with(tiny, "--port", port) as found:
        assert found.remote.port == port and not found.is_new


def test_another_users_server_on_the_usual_port_gets_nothing_unless_the_port_is_named(home, monkeypatch):
    asked = []
    with mock_http(lambda *call: asked.append(call) or (200, {"id": "mock", "owned_by": "vsgl"})) as port:
        monkeypatch.setattr("vsgl.launcher.commands.serve.DEFAULT_PORT", port)
        monkeypatch.setattr(model_server, "_provide", lambda *_: SimpleNamespace(is_new=True))
        with monkeypatch.context() as patch:
            patch.setattr(psutil.Process, "uids", lambda _: SimpleNamespace(real=os.getuid() + 1))
            with server_with("mock") as server:
                assert server.is_new and not asked
            with server_with("mock", "--port", port) as server:
                assert not server.is_new
        with server_with("mock") as server:
            assert not server.is_new
        monkeypatch.setattr(psutil, "net_connections", Mock(side_effect=psutil.AccessDenied))
        with server_with("mock") as server:
            assert not server.is_new


def test_an_empty_name_is_refused(home):
    with pytest.raises(EngineError, match="name is empty"):
        server_with("").__enter__()


def test_opencode_keeps_the_settings_of_the_users_own_variable(home, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps({"permission": {"bash": "deny"}, "model": "a/b"}))
    with mock_server(context_length=40_000) as port:
        seen = launched(home, "opencode", "--model", "mock", "--port", port)
    assert (seen.settings["permission"], seen.settings["model"]) == ({"bash": "deny"}, "vsgl-launch/mock")


@pytest.mark.parametrize("sees", [False, True])
def test_the_agents_that_must_be_told_know_whether_the_model_sees(home, sees):
    with mock_server(context_length=40_000, capabilities=["completion", *["vision"] * sees]) as port:
        opencode, qwen = (launched(home, name, "--model", "mock", "--port", port) for name in ("opencode", "qwen"))
    modalities = opencode.settings["provider"]["vsgl-launch"]["models"]["mock"]["modalities"]
    assert ("image" in modalities["input"]) == sees
    assert qwen.settings["modelProviders"]["openai"][0]["generationConfig"]["modalities"] == {"image": sees}


def test_run_answers_about_a_picture(home, seeing, monkeypatch, capsys):
    picture(40, 24).save(home / "cat.png")
    pipe_in(monkeypatch, "")
    name = seeing.get("/v1/models")[1]["data"][0]["id"]
    assert run.main([name, "hello", "--image", str(home / "cat.png"), "--port", str(seeing.port), *GREEDY])
    asked = [{"role": "user", "content": [image_part(picture(40, 24)), {"type": "text", "text": "hello"}]}]
    _, answer = seeing.chat(messages=asked, temperature=0, max_tokens=6)
    assert capsys.readouterr().out == CONTROLS.sub("", answer["choices"][0]["message"]["content"]) + "\n"


def test_a_server_that_refuses_the_key_is_not_doubled(home, agent):
    with pytest.raises(EngineError, match=r"API key is missing or wrong.*--port 0"):
        server_with("agent", "--port", agent.port).__enter__()


def test_a_model_that_fails_to_load_gives_the_servers_reason(home):
    def answer(_, body):
        return (500, {"error": {"message": "no room"}}) if body else (200, {"id": "mock", "owned_by": "vsgl"})

    with mock_http(answer) as port, pytest.raises(EngineError, match="no room"):
        launch.main(["codex", "--model", "mock", "--port", str(port)])


def test_an_embedder_is_refused_before_it_is_loaded(home):
    with mock_server(task="embed") as port, pytest.raises(EngineError, match="cannot chat"):
        launch.main(["codex", "--model", "mock", "--port", str(port)])


@pytest.mark.parametrize(
    ("piped", "words", "message"),
    [("", ["Hello", "there"], "Hello there"), ("a\n\nb\n", [], "a\n\nb"), ("/exit\n", ["Why?"], "/exit\n\nWhy?")],
)
def test_run_prints_the_answer_that_the_official_client_gets(home, served, monkeypatch, capsys, piped, words, message):
    pipe_in(monkeypatch, piped)
    assert run.main(["one", *words, "--port", str(served.port), *GREEDY, "-t", "3"])
    messages = [{"role": "user", "content": message}]
    answer = served.openai().chat.completions.create(model="one", messages=messages, temperature=0, max_tokens=6)
    printed, said = capsys.readouterr()
    assert printed == re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", answer.choices[0].message.content) + "\n"
    assert f"of {answer.usage.prompt_tokens} prompt tokens" in said and "own settings in place of --threads;" in said


def test_in_a_terminal_run_answers_a_prompt_or_else_chats(home, agent, monkeypatch, capsys):
    flags = ["--port", str(agent.port), "--api-key", KEY, *GREEDY]
    with terminal() as (screen, device):
        monkeypatch.setattr(sys, "stdin", device)
        assert run.main(["agent", "Hello", *flags])
        said = capsys.readouterr().err
        assert "cached]" in said and "disk cache" not in said
        with running("run", "agent", *flags, stdin=device, stdout=device, stderr=device) as chat:
            read_until(screen, b"> ")
            os.write(screen, b"/exit\r")
            assert chat.wait(30) == 0


def test_run_refuses_empty_input_before_it_starts_anything(home, monkeypatch, capsys):
    pipe_in(monkeypatch, " \n")
    with pytest.raises(SystemExit):
        run.main(["one", "--port", "0"])
    assert "nothing to answer" in capsys.readouterr().err


def test_a_terminal_shows_a_prompts_progress_until_the_answer_begins(home, monkeypatch):
    log = home / "log"
    log.write_text("10:00:00 WARNING long ago\n")
    progress = f"one: reading a prompt: \x1b[31m{'m' * 90} 10 of 90 tokens"

    def chunks():
        yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        with log.open("a") as file:
            file.write(f"10:00:01 INFO idle\n10:00:01 WARNING low memory\n10:00:01 INFO {progress}\n10:00:02 WARNING a")
        shown.append(read_until(screen, b"10 of 90 tokens"))
        yield {"choices": [{"delta": {"content": "Once"}}]}

    shown = []
    monkeypatch.setattr(model_server, "QUIET_SECONDS", 0)
    with terminal() as (screen, device), mock_http(lambda *_: (200, chunks())) as port:
        monkeypatch.setattr(sys, "stderr", device)
        remote = model_server.WatchedRemote("127.0.0.1", port, None)
        remote.log = log
        stream = remote.stream("/v1/chat/completions", {})
        next(stream)
        print(next(stream)["choices"][0]["delta"]["content"], file=device, flush=True)
        whole = shown[0] + read_until(screen, b"Once")
        stream.close()
    assert f"{activity.ERASE}Once" in whole and "\x1b[31m" not in whole and "m" * 80 not in whole
    assert re.findall("warning: (.*)\r", whole) == ["low memory"] and "idle" not in whole


def test_without_a_terminal_progress_comes_as_plain_lines(tmp_path, capsys):
    with activity.showing("loading", tmp_path / "log"):
        (tmp_path / "log").write_text("10:00:01 INFO one: reading a prompt: half\n")
    assert capsys.readouterr().err == "loading\none: reading a prompt: half\n"


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_reaches_the_model_and_gets_no_key_of_the_users(home, served, monkeypatch, capsys, unused_port, name):
    keys = {"codex": "OPENAI_API_KEY", "claude": "ANTHROPIC_API_KEY", "qwen": "OPENAI_API_KEY"}
    if name in keys:
        monkeypatch.setenv(keys[name], "the-real-key")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{unused_port}")  # A request that went this way would fail.
    monkeypatch.setenv("no_proxy", "intranet")
    seen = launched(home, name, "--model", "ONE", "--port", served.port, "--", "--model", "--", "a b")
    assert seen.answer["model"] == "one" and seen.context == served.get("/v1/models/one")[1]["context_length"]
    assert seen.arguments[-3:] == ["--model", "--", "a b"] and "the-real-key" not in seen.env.values()
    assert seen.env["NO_PROXY"] == "intranet,127.0.0.1"
    named = re.findall(r'(?i)model": "([^"]+)"', json.dumps(seen.settings))
    assert {model.removeprefix("vsgl-launch/") for model in named} <= {"one"}
    assert "its files reveal the prompts" in capsys.readouterr().err
    assert [path.name for path in home.iterdir()] == ["bin"]


def test_any_models_name_survives_codexs_toml(home):
    name = 'a"b\\c=語😀'
    with mock_server(id=name, context_length=40_000) as port:
        seen = launched(home, "codex", "--model", name, "--port", port)
    assert seen.settings["model"] == name
    assert seen.settings["model_auto_compact_token_limit"] == 30_000


def test_qwen_code_keeps_the_systems_settings(home):
    system = home / "qwen.json"
    system.write_text(json.dumps({"security": {"folderTrust": {"enabled": True}}, "model": "theirs"}))
    with mock_server(context_length=40_000) as port:
        seen = launched(home, "qwen", "--model", "mock", "--port", port)
        assert seen.settings["security"] == {"folderTrust": {"enabled": True}, "auth": {"selectedType": "openai"}}
        assert seen.env["QWEN_CODE_SYSTEM_DEFAULTS_PATH"] == str(home / "system-defaults.json")
        system.write_text("{")
        with pytest.raises(EngineError, match=r"qwen\.json, which must be plain JSON"):
            launch.main(["qwen", "--model", "mock", "--port", str(port)])


def test_a_context_that_is_too_short_is_refused_and_a_tight_one_gets_a_warning(home, agent, capsys):
    with pytest.raises(EngineError, match=r"context of 5,000 tokens, and Codex's first prompt takes about 8,700"):
        launch.main(["codex", "--model", "agent", "--port", str(agent.port), "--api-key", KEY])
    with mock_server(context_length=20_000) as port:
        launched(home, "codex", "--model", "mock", "--port", port, "--no-disk-cache")
    said = capsys.readouterr().err
    assert "warning: mock has a context of 20,000" in said and "has no disk cache" in said


def test_no_disk_cache_is_honoured_or_refused(home, served, capsys):
    command = ["codex", "--model", "one", "--port", str(served.port), "--no-disk-cache"]
    with pytest.raises(EngineError, match="has a disk cache"):
        launch.main(command)
    with pytest.raises(SystemExit):
        launch.main([*command, "--kv-cache-dir", str(home)])
    assert "contradict" in capsys.readouterr().err


def test_an_agent_that_is_not_installed_is_named_before_anything_starts(home):
    (home / "bin/opencode").unlink()
    with pytest.raises(EngineError, match="npm install -g opencode-ai"):
        launch.main(["opencode", "--model", str(home / "missing"), "--port", "0"])
