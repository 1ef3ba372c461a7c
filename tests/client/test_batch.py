"""`vsgl batch` and its output file, against a server that fails on cue."""

import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.mock_http import mock_http
from support.servers import wait_until
from vsgl import EngineError
from vsgl.client.commands import batch
from vsgl.client.commands.remote import Remote

# Release 0.1.0 wrote this row for a line whose `custom_id` is "0".
RELEASED_ROW = (
    '{"id": "batch_req_6f1c1f0d5a0b4d0c9a3e7b1d2c4f8e90", "custom_id": "0", "response": {"status_code": 200, '
    '"request_id": "cmpl-1", "body": {"id": "cmpl-1", "model": "first"}}, "error": null}\n'
)
# Release 0.2.0 gave these ids to the rows of `Scene`'s four lines.
IDS_OF_0_2_0 = [
    "batch_req_81547045199e27cb1cc03646b672157d",
    "batch_req_92ffbba8738b12e458f1842dcbb1761c",
    "batch_req_6d39af6fd84ca10a8d086cb9f1950357",
    "batch_req_410a7296090d4fd6002a6577bf250c0c",
]


def request(prompt, **fields):
    return {"url": "/v1/completions", "body": {"prompt": prompt}, **fields}


class Scene:
    """A batch of the prompts "a" to "d", and a server that answers each with itself."""

    def __init__(self, folder):
        self.source = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.write(*(request(prompt, custom_id=str(number)) for number, prompt in enumerate("abcd")))
        self.model = "first"
        self.health = []  # The next states that /health gives, or None if it breaks off. After them it is ready.
        self.faults = {}  # By prompt, what to do in place of answering it.
        self.asked = []

    def write(self, *lines):
        self.source.write_text("\n".join(map(json.dumps, lines)))

    def answer(self, path, body):
        if path == "/health" and self.health:
            state = self.health.pop(0)
            return 503, {"state": state} if state else b"cut o"
        if body is None:
            return 200, {"max_concurrent": 1, "data": [{"id": self.model}]}
        prompt = body["prompt"]
        self.asked.append(prompt)
        if prompt in self.faults:
            return self.faults[prompt]()
        return 200, {"id": prompt, "model": self.model}

    def unavailable(self, *states):
        self.health = list(states)
        return 503, {"error": {"message": "not now"}}

    def run(self, overwrite=False):
        self.asked = []
        return batch.run_batch_file(self.remote, self.source, self.output, overwrite)

    def run_until(self, prompt):
        self.faults = {prompt: lambda: self.unavailable("draining")}
        with pytest.raises(EngineError, match="not now"):
            self.run()
        self.faults = {}

    def rows(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def answers(self):
        return "".join("!" if row["error"] else row["response"]["request_id"] for row in self.rows())


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "RETRY_SECONDS", 0)
    scene = Scene(tmp_path)
    with mock_http(scene.answer) as port:
        scene.remote = Remote("127.0.0.1", port, None)
        yield scene


def test_lines_that_a_departing_server_left_are_run_by_the_same_command(scene, capsys):
    scene.run_until("c")
    kept = scene.output.read_text()
    assert scene.answers() == "ab" and scene.asked == ["a", "b", "c"]
    assert "2 of 4 rows" in capsys.readouterr().err
    assert scene.run() and scene.asked == ["c", "d"]
    assert scene.answers() == "abcd" and scene.output.read_text().startswith(kept)
    assert "resuming" in capsys.readouterr().err
    assert sorted(os.listdir(scene.output.parent)) == ["in.jsonl", "out.jsonl"]


def test_a_restart_of_the_engine_is_waited_for(scene):
    def once():
        scene.faults = {}
        return scene.unavailable("ready", "ready")

    scene.faults = {"b": once}
    assert scene.run() and scene.answers() == "abcd" and not scene.health


def test_a_server_that_goes_away_during_its_restart_leaves_the_line_for_the_next_run(scene):
    scene.faults = {"b": lambda: scene.unavailable("ready", None)}
    with pytest.raises(EngineError, match="not now"):
        scene.run()
    assert scene.answers() == "a"


def test_a_line_that_a_healthy_server_never_answers_fails_so_that_the_run_can_finish(scene):
    scene.faults = {"b": lambda: (200, b"cut o")}
    assert not scene.run() and scene.answers() == "a!cd"


def test_missing_and_repeated_custom_ids_and_bad_lines_each_get_one_row_and_kept_failures_count(scene, capsys):
    scene.write(request("a"), 7, request("b", custom_id="x"), request("a"), request("c", custom_id="x"), request("a"))
    scene.run_until("c")
    assert not scene.run() and scene.asked == ["c", "a"] and scene.answers() == "a!baca"
    assert "1 of 6 requests failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "asked"),
    [
        (lambda a, b, c: a + b + c[:3], "cd"),
        (lambda a, b, c: a + b + c[:40], "cd"),
        (lambda a, b, c: a + b + c[:-9], "cd"),
        (lambda a, b, c: a[:-9], "abcd"),
        (lambda a, b, c: a + b + bytes(500), "cd"),
        (lambda a, b, c: a + b + c[:-1], "d"),
        (lambda a, b, c: c + a, "bd"),
        (lambda a, b, c: b"", "abcd"),
    ],
    ids=["in the key", "in the id", "in the body", "in the first row", "zeros", "no newline", "row deleted", "empty"],
)
def test_a_run_that_was_cut_off_keeps_every_whole_row(scene, damage, asked):
    scene.run_until("d")
    scene.output.write_bytes(damage(*scene.output.read_bytes().splitlines(keepends=True)))
    assert scene.run() and scene.asked == list(asked) and sorted(scene.answers()) == list("abcd")


def test_rows_that_an_editor_has_saved_are_continued_and_left_as_they_are(scene):
    scene.run_until("c")
    a, b = (json.dumps(row, sort_keys=True, separators=(",", ":")) for row in scene.rows())
    edited = f"\ufeff{b}\r\n\r\n{a}\r\n{b}\r\n".encode()
    scene.output.write_bytes(edited)
    assert scene.run() and scene.asked == ["c", "d"] and scene.output.read_bytes().startswith(edited)


@pytest.mark.parametrize(("count", "asked"), [(2, "cd"), (4, "")])
def test_a_run_that_release_0_2_0_wrote_is_recognised(scene, count, asked):
    rows = "".join(json.dumps(json.loads(RELEASED_ROW) | {"id": one}) + "\n" for one in IDS_OF_0_2_0[:count])
    scene.output.write_text(rows)
    assert scene.run() and scene.asked == list(asked) and scene.output.read_text().startswith(rows)


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_finished_run_says_so_with_no_server_and_is_not_touched(scene, capsys, succeeds):
    scene.write(request("a") if succeeds else 7, request("b"))
    assert scene.run() == succeeds
    written = (scene.output.read_bytes(), scene.output.stat().st_mtime_ns)
    scene.remote = None
    capsys.readouterr()
    assert scene.run() == succeeds and (scene.output.read_bytes(), scene.output.stat().st_mtime_ns) == written
    said = capsys.readouterr().err
    assert "already done by first" in said and "--overwrite" in said and ("1 of 2 requests failed" in said) != succeeds


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (lambda own, other: other, "rows of another input"),
        (lambda own, other: other[:90], "line 1 is not a row"),
        (lambda own, other: RELEASED_ROW.encode(), "0.1.0"),
        (lambda own, other: RELEASED_ROW.encode()[:-1], "0.1.0"),
        (lambda own, other: own + other, "line 3 is not one; delete that line"),
        (lambda own, other: own + other[:90], "line 3 is not one"),
        (lambda own, other: own + b"my note", "line 3 is not one"),
        (lambda own, other: own + own[:90] + b"\n" + own, "line 3 is not one"),
        (lambda own, other: b"\nmy thesis\n" + own, "line 2 is not a row"),
        (lambda own, other: b'{"id": 5}\n', "line 1 is not a row"),
        (lambda own, other: b"null", "line 1 is not a row"),
        (lambda own, other: b"{", "line 1 is not a row"),
        (lambda own, other: b"\x89PNG\0\xff", "line 1 is not a row"),
        (lambda own, other: b"[" * 100_000, "line 1 is not a row"),
    ],
)
def test_any_other_output_is_refused_and_only_overwrite_replaces_it(scene, content, reason):
    scene.run_until("c")
    other = scene.output.read_bytes()
    scene.output.unlink()
    scene.source.write_text(scene.source.read_text().replace('"3"', '"4"'))
    scene.run_until("c")
    held = content(scene.output.read_bytes(), other)
    scene.output.write_bytes(held)
    with pytest.raises(EngineError, match=f"{reason}.*another --output.*--overwrite"):
        scene.run()
    assert scene.output.read_bytes() == held and not scene.asked
    assert scene.run(overwrite=True) and scene.answers() == "abcd"


def test_overwrite_starts_a_run_again_but_only_once_the_server_can_take_it(scene, capsys):
    scene.run()
    scene.health = ["error"]
    with pytest.raises(EngineError, match="cannot take requests"):
        scene.run(overwrite=True)
    assert scene.answers() == "abcd"
    scene.model = "second"
    scene.faults = {"b": lambda: scene.unavailable("draining")}
    with pytest.raises(EngineError, match="not now"):
        scene.run(overwrite=True)
    assert scene.answers() == "a" and "the same command without --overwrite runs the rest" in capsys.readouterr().err


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_even_overwrite_spares_the_input_under_another_name(scene, link):
    requests = scene.source.read_text()
    link(scene.source, scene.output)
    with pytest.raises(EngineError, match="would replace the input; give another --output"):
        scene.run(overwrite=True)
    assert scene.source.read_text() == requests


def test_a_row_has_the_shape_that_was_released(scene):
    def without_id(text):
        return re.sub(r"batch_req_[0-9a-f]{32}\b", "", text)

    scene.write(request("cmpl-1", custom_id="0"))
    assert scene.run() and without_id(scene.output.read_text()) == without_id(RELEASED_ROW)


def test_another_model_neither_continues_nor_replaces_an_unfinished_run(scene):
    scene.run_until("c")
    scene.model = "second"
    with pytest.raises(EngineError, match=r"first.*second.*--overwrite"):
        scene.run()
    assert scene.answers() == "ab" and not scene.asked


def test_a_second_run_is_refused_while_the_first_writes(scene):
    refused = threading.Event()
    scene.faults = {"c": lambda: refused.wait(30) and (200, {"id": "c"})}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(scene.run)
        wait_until(lambda: "c" in scene.asked)
        with pytest.raises(EngineError, match="another vsgl batch is writing"):
            scene.run(overwrite=True)
        refused.set()
        assert first.result() and scene.answers() == "abcd"


def test_a_pipe_cannot_be_resumed_so_it_gets_a_row_for_every_line(scene):
    os.mkfifo(scene.output)
    scene.faults = {"c": lambda: scene.unavailable("error")}
    with ThreadPoolExecutor() as pool:
        read = pool.submit(scene.rows)
        assert not scene.run()
    assert [row["response"]["status_code"] for row in read.result()] == [200, 200, 503, 200]


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_array_is_read_as_its_items(scene, indent):
    scene.source.write_text("\ufeff\n" + json.dumps([request("a"), 7, request("語\u2028")], indent=indent))
    assert not scene.run() and scene.answers() == "a!語\u2028"
    assert scene.rows()[1]["error"] == {"code": "invalid_line", "message": "item 2: not a JSON object", "line": 2}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_broken_array_gets_one_message_and_spares_the_output(scene, indent):
    scene.source.write_text(json.dumps([request("a"), request("b")], indent=indent)[:-1])
    scene.output.write_text("earlier results")
    with pytest.raises(EngineError, match=r"JSON array.*line \d+ column"):
        scene.run()
    assert scene.output.read_text() == "earlier results"


@pytest.mark.parametrize("first", ["[]", "[oops"])
def test_a_bad_first_line_with_a_bracket_does_not_make_an_array(scene, first):
    scene.source.write_text(f"{first}\n{json.dumps(request('a'))}")
    assert not scene.run() and scene.answers() == "!a"
