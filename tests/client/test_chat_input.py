"""What `vsgl chat` takes for one message, on a terminal and from a pipe."""

import json
import os
import pty
import select
import subprocess
import termios
from contextlib import contextmanager

import pytest

from support.mock_http import mock_http
from support.servers import VSGL

USAGE = {"completion_tokens": 1, "prompt_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}
ANSWER = [{"choices": [{"delta": {"content": "Once"}}]}, {"choices": [], "usage": USAGE}]
ANSWERED = b"cached]"
BRACKETS_ON = b"\x1b[?2004h"
LONG = "\n".join(f"\tline {number} of the 語 file" for number in range(500))  # It overflows a terminal's buffer.


def events(chunks):
    return "".join(f"data: {chunk}\n\n" for chunk in [*map(json.dumps, chunks), "[DONE]"]).encode()


@pytest.fixture
def server():
    """The command that chats with a mock, and the messages that the mock has been sent."""
    asked = []

    def answer(_, body):
        if not body:
            return 200, {"data": [{"id": "mock"}]}
        asked.append(body["messages"][-1]["content"])
        return 200, events(ANSWER), {"Content-Type": "text/event-stream"}

    with mock_http(answer) as port:
        yield [VSGL, "chat", "--port", str(port)], asked


class Terminal:
    def __init__(self, keyboard):
        self.keyboard = keyboard
        self.shown = b""
        self.seen = 0

    def type(self, text, until):
        """Type the text, and read the screen until it shows `until`. Each can block the other, so they take turns."""
        unsent = text.encode()
        while unsent or until not in self.shown[self.seen :]:
            readable, writable, _ = select.select([self.keyboard], [self.keyboard] if unsent else [], [], 30)
            assert readable or writable, self.shown
            if readable:
                self.shown += os.read(self.keyboard, 2**16)
            if writable:
                unsent = unsent[os.write(self.keyboard, unsent) :]
        self.seen = self.shown.index(until, self.seen) + len(until)

    def send(self, text):
        self.type(text, ANSWERED)
        self.type("", b"> ")


@contextmanager
def on_terminal(command, kind, **streams):
    """Chat up to the first prompt. At the end, /exit must succeed and leave the terminal's modes as they were."""
    keyboard, device = pty.openpty()
    os.set_blocking(keyboard, False)
    modes = termios.tcgetattr(device)
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], device) | streams
    environment = os.environ | {"TERM": kind, "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"}
    with subprocess.Popen(command, env=environment, **streams) as chat:
        try:
            terminal = Terminal(keyboard)
            terminal.type("", b"> ")
            yield terminal
            terminal.type("/exit\r", b"/exit")
            assert chat.wait(20) == 0 and termios.tcgetattr(device) == modes
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(device)


def test_a_bracketed_paste_is_one_message_that_enter_sends(server):
    command, asked = server
    if "libedit" in pytest.importorskip("readline").__doc__:
        pytest.skip("needs GNU readline")
    with on_terminal(command, "xterm") as terminal:
        assert BRACKETS_ON in terminal.shown
        terminal.type("Fix: \x1b[200~one\r\r\ttwo\r/exit\rlast\r\x1b[201~", b"last")
        terminal.send("Thanks\r")
        terminal.send("next\r")
    assert asked == ["Fix: one\n\n\ttwo\n/exit\nlast\nThanks", "next"]


def test_lines_that_arrive_together_are_one_message(server):
    command, asked = server
    with on_terminal(command, "dumb") as terminal:
        assert BRACKETS_ON not in terminal.shown
        terminal.send("/clear\r\r\ttwo\r/exit\r")
        terminal.type("one\rtwo\rhalf a", b"half a")
        terminal.send(" line\r")
        terminal.send(LONG.replace("\n", "\r") + "\r")
        terminal.type("/help\r", b"/exit")
        terminal.type("", b"> ")
        terminal.send("/etc/hosts\r")
    assert asked == ["/clear\n\n\ttwo\n/exit", "one\ntwo\nhalf a line", LONG, "/etc/hosts"]


def test_a_paste_is_one_whole_message_when_the_answers_go_to_a_file(server, tmp_path):
    command, asked = server
    with open(tmp_path / "answers", "w") as file, on_terminal(command, "xterm", stdout=file) as terminal:
        terminal.send("one\rtwo\r")
        terminal.send("long " * 1000 + "\r")
    assert asked == ["one\ntwo", "long " * 1000] and (tmp_path / "answers").read_text() == "Once\nOnce\n"


def test_the_history_brings_back_the_whole_of_a_paste(server):
    command, asked = server
    with on_terminal(command, "dumb") as terminal:
        terminal.send("one\rtwo\rthree\r")
        terminal.send("\x1b[A\r")
    assert asked == ["one\ntwo\nthree"] * 2


def test_an_answer_that_fails_part_way_stays_in_the_conversation_with_its_question():
    sent = []

    def answer(_, body):
        if not body:
            return 200, {"data": [{"id": "mock"}]}
        sent.append([message["content"] for message in body["messages"]])
        failure = {"error": {"message": "it broke"}}
        chunks = {"half": [ANSWER[0], failure], "none": [failure], "whole": ANSWER}[sent[-1][-1]]
        return 200, events(chunks), {"Content-Type": "text/event-stream"}

    with mock_http(answer) as port:
        command = [VSGL, "chat", "--port", str(port)]
        result = subprocess.run(command, input="half\nnone\nwhole\n", capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("it broke") == 2 and result.stdout == "Once\nOnce\n"
    assert sent[-1] == ["half", "Once", "whole"]


def test_piped_input_is_a_message_a_line_until_exit(server):
    command, asked = server
    result = subprocess.run(command, input="one\n/help\ntwo\n /exit\nthree\n", capture_output=True, text=True)
    assert result.returncode == 0 and asked == ["one", "two"]
    assert result.stdout == "Once\nOnce\n" and "/clear" in result.stderr
