"""`vsgl chat`: a message in, a streamed answer out.

A paste is one message. Most terminals mark its start and end (bracketed paste), and GNU readline then takes it whole.
Where either cannot, a paste is known by its speed: its other lines are already waiting when the first has been read.
"""

import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TextIO

from vsgl.client.commands.remote import Remote, RemoteParser
from vsgl.protocol.errors import EngineError
from vsgl.protocol.validation import JsonObject

# A terminal would act on these characters, so they are dropped.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
PASTE_START_SECONDS = 0.05  # Input that follows a line this soon was pasted, since nobody types so fast.
PASTE_END_SECONDS = 0.25  # A long paste comes in pieces, and has ended after a pause of this length.
HELP = """\
/clear  starts a new conversation
/help   shows this list
/exit   leaves, as Ctrl-D does
Ctrl-C stops an answer. In a terminal, a paste of several lines is one message, and Up brings a message back.
"""


def main(arguments: list[str]) -> bool:
    parser = RemoteParser("chat", "Talk to a server's model.")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--no-thinking", dest="thinking", action="store_false", help="ask for answers with no thought")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the model's)")
    parser.add_argument("--max-tokens", type=int, help="the most in an answer (default: no limit)")
    remote, options = parser.read(arguments)
    return run_chat(remote, **options)


def run_chat(remote: Remote, system: str | None, thinking: bool, **sampling: float | None) -> bool:
    """Chat until the input ends. Returns whether to exit with success."""
    model = remote.model()
    interactive = sys.stdin.isatty()
    if interactive:
        _enable_line_editing()
        _write(f"{model}: /help lists the commands, Ctrl-C stops an answer, Ctrl-D leaves.\n", sys.stderr, dim=True)
    opening = [{"role": "system", "content": system}] if system else []
    settings: JsonObject = {"chat_template_kwargs": {"enable_thinking": thinking}, **sampling}
    messages = opening
    all_answered = True
    while True:
        try:
            line = _read_message() if interactive else input()
        except EOFError:
            print(end="\n" if interactive else "")
            return interactive or all_answered
        if line.strip() == "/exit":
            return interactive or all_answered
        if line.strip() == "/clear":
            messages = opening
        elif line.strip() == "/help":
            _write(HELP, sys.stderr)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            answer, error = _stream_answer(remote, settings | {"messages": asked})
            if answer or not error:  # A request that fails with no answer leaves the conversation as it was.
                messages = [*asked, {"role": "assistant", "content": answer}]
            if error:
                _write(f"vsgl: error: {error}\n", sys.stderr)
                all_answered = False


def _enable_line_editing() -> None:
    readline = import_module("readline")  # Importing it gives `input` line editing and a history.
    # Python turns bracketed paste off. A dumb terminal has none, nor has libedit, which some builds use as readline.
    if os.environ.get("TERM", "dumb") != "dumb" and "libedit" not in str(readline.__doc__):
        readline.parse_and_bind("set enable-bracketed-paste on")


def _read_message() -> str:
    """Read a line from the terminal, and the rest of the paste that it may be the start of."""
    with _output_on_terminal():
        line = input("> ")
        rest = _read_waiting_input()
        whole_lines, newline, unfinished = rest.rpartition("\n")
        _write(whole_lines + newline, sys.stdout)  # The terminal's echo was off when these lines came.
        if unfinished:  # The paste did not end with a newline, so Enter sends it.
            rest += input(unfinished)
    message = f"{line}\n{rest}".rstrip("\n")
    if rest:  # Readline has seen only a part of the message.
        import_module("readline").add_history(message)
    return message


@contextmanager
def _output_on_terminal() -> Iterator[None]:
    """`input` uses readline only if its output is a terminal. Without it, the terminal cuts a line at 4,095 bytes."""
    output = sys.stdout.fileno()
    usual = os.dup(output)
    os.dup2(output if sys.stdout.isatty() else sys.stdin.fileno(), output)
    try:
        yield
    finally:
        os.dup2(usual, output)
        os.close(usual)


def _read_waiting_input() -> str:
    """The terminal leaves canonical mode for this, since that mode holds back a line until it has ended."""
    terminal = sys.stdin.fileno()
    modes = termios.tcgetattr(terminal)
    unbuffered = termios.tcgetattr(terminal)
    unbuffered[tty.LFLAG] &= ~(termios.ICANON | termios.ECHO)
    unbuffered[tty.CC][termios.VMIN] = 1
    unbuffered[tty.CC][termios.VTIME] = 0
    termios.tcsetattr(terminal, termios.TCSANOW, unbuffered)
    pasted = b""
    try:
        seconds = PASTE_START_SECONDS
        while select.select([terminal], [], [], seconds)[0] and (piece := os.read(terminal, 2**16)):
            pasted += piece
            seconds = PASTE_END_SECONDS
    finally:
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
    return CONTROLS.sub("", pasted.decode(sys.stdin.encoding, "replace").replace("\r", "\n"))


def _stream_answer(remote: Remote, body: JsonObject) -> tuple[str, EngineError | None]:
    """Print the thought and the answer as they come. Returns the answer so far, and the error if one ended it."""
    answer = thought = ""
    is_cut = False
    first_at = time.perf_counter()
    try:
        for chunk in remote.stream("/v1/chat/completions", body | {"stream_options": {"include_usage": True}}):
            if not thought and not answer and chunk["choices"]:  # A stream may open long before its first token.
                first_at = time.perf_counter()
            for delta in (choice["delta"] for choice in chunk["choices"]):
                more_thought = delta.get("reasoning_content", "")
                text = delta.get("content", "")
                thought += more_thought
                _write(more_thought, sys.stdout, dim=True)
                _write(f"\n\n{text}" if thought and text and not answer else text, sys.stdout)
                answer += text
            is_cut |= any(choice.get("finish_reason") == "length" for choice in chunk["choices"])
            if usage := chunk.get("usage"):
                print(flush=True)
                _write(_figures(usage, time.perf_counter() - first_at, is_cut), sys.stderr, dim=True)
    except KeyboardInterrupt:
        print()
    except EngineError as error:
        print(end="\n" if thought or answer else "", flush=True)
        return answer, error
    return answer, None


def _figures(usage: JsonObject, seconds: float, is_cut: bool) -> str:
    tokens = usage["completion_tokens"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    speed = max(0, tokens - 1) / seconds  # The clock started at the first token, so that one is not counted.
    written = f"{tokens:,} tokens{', cut off by --max-tokens or a full context' if is_cut else ''}"
    return f"[{written}, {speed:,.1f} tokens/s; {cached:,} of {usage['prompt_tokens']:,} prompt tokens cached]\n"


def _write(text: str, stream: TextIO, dim: bool = False) -> None:
    text = CONTROLS.sub("", text)
    print(f"\x1b[2m{text}\x1b[0m" if dim and text and stream.isatty() else text, end="", file=stream, flush=True)
