import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from support.checkpoints import THINK
from support.servers import KEY, VSGL, wait_until
from vsgl import EngineError, SamplingParams
from vsgl.client.commands.chat import run_chat
from vsgl.client.commands.remote import Remote
from vsgl.client.commands.status import show_status
from vsgl.runtime.log_writer import CONTROLS

MESSAGES = [{"role": "user", "content": "héllo"}]
LINES = [
    {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "語\u2028", "seed": 0}},
    {"custom_id": "b", "url": "/v1/chat/completions", "body": {"messages": MESSAGES, "seed": 0, "max_tokens": 4}},
]


def vsgl(server, *arguments, **options):
    command = [VSGL, *map(str, arguments), "--port", str(server.port)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def test_status_shows_the_server_and_needs_its_key(agent):
    refused = vsgl(agent, "status")
    assert refused.returncode == 1 and "--api-key" in refused.stderr
    shown = vsgl(agent, "status", "--api-key", KEY)
    assert shown.returncode == 0 and "healthy" in shown.stdout and f"worker {agent.child('worker-0')}" in shown.stdout
    fields = json.loads(vsgl(agent, "status", "--json", env=os.environ | {"VSGL_API_KEY": KEY}).stdout)
    assert fields["stats"]["pages_total"] == agent.client.get_stats().pages_total


def test_a_server_of_one_model_refuses_the_name_of_another(agent):
    remote = Remote("127.0.0.1", agent.port, KEY)
    assert remote.find_model("agent") == "agent"
    with pytest.raises(EngineError, match="the server has only agent, and not other"):
        remote.find_model("other")


def test_the_commands_choose_among_the_models_of_vsgl_serve_and_load_no_other(served, tmp_path, capsys):
    others = set(served.loaded()) - {"one"}
    remote = Remote("127.0.0.1", served.port, None)
    body = {"messages": MESSAGES, "max_tokens": 4, "temperature": 0}
    chatted = vsgl(served, "chat", "--model", "ONE:latest", "--max-tokens", 4, "--temperature", 0, input="héllo\n")
    expected = served.openai().chat.completions.create(model="one", **body).choices[0].message.content
    assert chatted.returncode == 0 and chatted.stdout == CONTROLS.sub("", expected) + "\n"
    source = tmp_path / "in.jsonl"
    source.write_text(
        json.dumps([LINES[1] | {"body": body | named} for named in ({}, {"model": "One"}, {"model": "x"})])
    )
    *answered, refused = rows_of(vsgl(served, "batch", source, "--model", "one").stdout)
    assert [row["response"]["body"]["choices"][0]["message"]["content"] for row in answered] == [expected] * 2
    assert refused["response"]["status_code"] == 404
    assert show_status(remote, True, "two") and json.loads(capsys.readouterr().out)["model"] == "two"
    assert show_status(remote, True) and "two" in json.loads(capsys.readouterr().out)["offered"]
    assert show_status(remote, False) and "model      one\nhealth     healthy (ready)" in capsys.readouterr().out
    assert re.search(r"^one +ready +[\d.,]+ [MG]B +65,536 +in \d+ min$", vsgl(served, "ps").stdout, re.M)
    assert set(served.loaded()) - {"one"} <= others


def test_with_no_server_the_error_says_how_to_start_one(unused_port):
    result = subprocess.run([VSGL, "chat", "--port", str(unused_port)], capture_output=True, text=True)
    assert result.returncode == 1 and "vsgl serve" in result.stderr and "Traceback" not in result.stderr


def test_chat_keeps_the_conversation_and_goes_on_after_an_error(server, client):
    first = "the quick brown fox " * 9
    expected = client.chat([{"role": "user", "content": first}], SamplingParams(max_tokens=3, temperature=0))
    client.flush_cache()
    typed = f"{first}\n\n{'~' * 100_001}\nmore\n/clear\nhi\n"
    result = vsgl(server, "chat", "--max-tokens", 3, "--temperature", 0, input=typed)
    one, error, two, fresh = result.stderr.splitlines()
    assert result.returncode == 1 and "the context holds" in error and "3 tokens, cut off by" in one
    count = len(expected.prompt_token_ids)
    assert f"0 of {count} prompt" in one and f" {count // 16 * 16} of " in two and "; 0 of " in fresh
    assert result.stdout.splitlines()[0] == "".join(c for c in expected.outputs[0].text if c >= " ").splitlines()[0]


def test_chat_dims_the_thought_on_a_terminal_and_drops_control_codes(agent, monkeypatch):
    reader, writer = pty.openpty()
    lines = iter(["hello"])

    def typed():
        with suppress(StopIteration):
            return next(lines)
        raise EOFError

    with open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr("builtins.input", typed)
        patch.setattr("sys.stdout", terminal)
        script = {"regex": "<think>Z</think>Y\x1b!", "logit_bias": {THINK: -100}}
        assert run_chat(Remote("127.0.0.1", agent.port, KEY), None, None, True, **script)
        shown = b""
        while not shown.endswith(b"!\r\n"):
            shown += os.read(reader, 1000)
    os.close(reader)
    assert shown == b"\x1b[2mZ\x1b[0m\r\n\r\nY!\r\n"


def rows_of(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda row: (row["error"] or {}).get("line", 0))


@pytest.mark.parametrize("layout", ["{}\n{}\n", "\ufeff{}\r\n\r\n  \r\n{}", "\ufeff\n{}\n{}\n\n"])
def test_a_batch_file_gives_the_servers_answers_however_it_was_saved(server, tmp_path, layout):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(layout.format(*(json.dumps(line, ensure_ascii=False) for line in LINES)).encode())
    result = vsgl(server, "batch", source, "-o", output)
    assert result.returncode == 0 and "2/2" in result.stderr
    found = {row["custom_id"]: row["response"]["body"]["choices"] for row in rows_of(output.read_text())}
    assert found == {line["custom_id"]: server.call("POST", line["url"], line["body"])[1]["choices"] for line in LINES}


def test_only_overwrite_replaces_a_file_and_a_finished_batch_says_that_it_is_done(server, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps(LINES))
    output.write_text("my thesis")
    refused = vsgl(server, "batch", source, "-o", output)
    assert refused.returncode == 1 and "--overwrite" in refused.stderr and output.read_text() == "my thesis"
    assert vsgl(server, "batch", source, "-o", output, "--overwrite").returncode == 0
    rows = output.read_text()
    again = vsgl(server, "batch", source, "-o", output)
    assert again.returncode == 0 and "already done" in again.stderr
    assert output.read_text() == rows and len(rows_of(rows)) == 2


@pytest.mark.parametrize("output", [[], ["-o", "/dev/stdout"]])
def test_a_bad_line_gets_a_row_with_its_number_and_the_rest_go_on(server, tmp_path, output):
    good, source = LINES[0], tmp_path / "in.jsonl"
    bad = [[], good | {"url": "/flush_cache"}, good | {"body": None}, good | {"body": {"prompt": ""}}]
    lines = [b"{", b"", b'{"custom_id": "\xe9"}', *(json.dumps(line).encode() for line in [*bad, good])]
    source.write_bytes(b"\n".join(lines))
    result = vsgl(server, "batch", source, *output)
    done, *failed = rows_of(result.stdout)
    assert result.returncode == 1 and done["response"]["status_code"] == 200
    assert [row["error"]["line"] for row in failed] == [1, 3, 4, 5, 6, 7]
    assert failed[-1]["error"]["message"] == "line 7: prompt is empty" and failed[-1]["custom_id"] == "a"
    assert vsgl(server, "batch", source, "-o", source).returncode == 1 and source.read_bytes() == b"\n".join(lines)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_same_command_continues_an_interrupted_batch(server, tmp_path, how):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    # The last line runs until its timeout, which keeps the first run unfinished until the signal.
    slow = {"prompt": "hello", "max_tokens": 90_000, "ignore_eos": True, "timeout": 2}
    lines = [*LINES, {"custom_id": "slow", "url": "/v1/completions", "body": slow}]
    source.write_text(json.dumps(lines, indent=2))
    output.touch()
    command = [VSGL, "batch", source, "-o", output, "--port", str(server.port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        wait_until(lambda: output.read_text().count("\n") == 2)
        first.send_signal(how)
        assert ("the same command runs the rest" in first.stderr.read()) == (how == signal.SIGINT)
    kept = output.read_text()
    output.write_text(kept + kept[:50])
    result = vsgl(server, "batch", source, "-o", output)
    assert "keeping the 2 of 3 rows" in result.stderr and "3/3" in result.stderr
    assert output.read_text().startswith(kept)
    (added,) = rows_of(output.read_text().removeprefix(kept))
    assert result.returncode == 1 and added["custom_id"] == "slow" and added["response"]["status_code"] == 504
