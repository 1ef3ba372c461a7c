"""`vsgl chat`: a message in, a streamed answer out.

A paste is one message. Most terminals mark its start and end (bracketed paste), and GNU readline then takes it whole.
Where either cannot, a paste is known by its speed: its other lines are already waiting when the first has been read.
"""

import argparse
import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from vsgl.client.commands.image_files import named_image, read_image, split_paths
from vsgl.client.commands.model_choice import chat_models, choose_model, pick_model, show_models
from vsgl.client.commands.remote import Remote, RemoteParser
from vsgl.client.commands.terminal import one_line, write
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.protocol.status import EngineState
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.log_writer import CONTROLS

MODEL_COMMAND = re.compile(r"/model(?: +(.+))?")
IMAGE_COMMAND = re.compile(r"/image(?: +(.+))?")
PASTE_START_SECONDS = 0.05  # Input that follows a line this soon was pasted, since nobody types so fast.
PASTE_END_SECONDS = 0.25  # A long paste comes in pieces, and has ended after a pause of this length.
HELP = """\
/clear  starts a new conversation
/image  with a PATH, which you can drag in, attaches that image to your next message
/model  lists the models, and /model NAME goes on with another
/help   shows this list
/exit   leaves, as Ctrl-D does
Ctrl-C stops an answer. In a terminal, a paste of several lines is one message, and Up brings a message back.
"""


def main(arguments: list[str]) -> bool:
    parser = RemoteParser("chat", "Talk to a server's model.")
    parser.add_argument("--model", metavar="NAME", help="which of its models (default: the only one, or else ask)")
    add_chat_flags(parser)
    remote, options = parser.read(arguments)
    images = [read_image(path) for path in options.pop("images")]
    return run_chat(remote, images=images, **options)


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    """Their values are the keywords of `run_chat` and `answer_once`, which take `images` as `read_image` gives them."""
    parser.add_argument(
        "--image",
        dest="images",
        action="append",
        default=[],
        metavar="PATH",
        help="attach this image to the first message; it may be given several times",
    )
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--no-thinking", dest="thinking", action="store_false", help="ask for answers with no thought")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the model's)")
    parser.add_argument("--max-tokens", type=int, help="the most in an answer (default: no limit)")


def run_chat(
    remote: Remote,
    model: str | None,
    system: str | None,
    thinking: bool,
    images: Sequence[JsonObject] = (),
    **sampling: float | None,
) -> bool:
    """Chat until the input ends. Returns whether to exit with success."""
    chat = Chat(remote, model, system, thinking, images, sampling)
    interactive = sys.stdin.isatty()
    if interactive:
        _enable_line_editing()
        keys = "/help lists the commands, Ctrl-C stops an answer, Ctrl-D leaves"
        write(f"{one_line(chat.model)}: {keys}.\n", sys.stderr, dim=True)
    all_answered = True
    while True:
        try:
            line = _read_message() if interactive else input()
        except EOFError:
            print(end="\n" if interactive else "")
            return interactive or all_answered
        if line.strip() == "/exit":
            return interactive or all_answered
        try:
            chat.take(line)
        except KeyboardInterrupt:  # It stops only the answer.
            pass
        except EngineError as error:
            _report(error)
            all_answered = False


def answer_once(
    remote: Remote,
    model: str | None,
    prompt: str,
    system: str | None,
    thinking: bool,
    images: Sequence[JsonObject] = (),
    **sampling: float | None,
) -> bool:
    """Stream the answer to one message. Returns whether it came whole."""
    chat = Chat(remote, model, system, thinking, images, sampling)
    try:
        chat.ask(prompt)
    except EngineError as error:
        _report(error)
        return False
    return True


class Chat:
    """A conversation, and the model that it is with."""

    def __init__(
        self,
        remote: Remote,
        wanted: str | None,
        system: str | None,
        thinking: bool,
        images: Sequence[JsonObject],
        sampling: JsonObject,
    ) -> None:
        self.model = choose_model(remote, wanted)
        self._attached = list(images)  # The images that will go with the next message.
        self._remote = remote
        self._settings = {"chat_template_kwargs": {"enable_thinking": thinking}, **sampling}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self._listed: list[str] = []  # The models as `/model` last numbered them.

    def take(self, line: str) -> None:
        """A line is a command or a message."""
        if line.strip() == "/clear":
            self._messages = self._opening
            self._attached = []
        elif line.strip() == "/help":
            write(HELP, sys.stderr)
        elif command := MODEL_COMMAND.fullmatch(line.strip()):
            self._list_or_switch(command[1])
        elif command := IMAGE_COMMAND.fullmatch(line.strip()):
            self._attach(command[1])
        elif line.strip():
            self.ask(line)

    def ask(self, message: str) -> None:
        """A request that ends with no answer leaves the conversation as it was. Part of an answer is kept.

        The attached images go with this message only, so one that is refused does not spoil the next.
        """
        images = self._attached
        self._attached = []
        if not images and (path := named_image(message)):  # Ollama would attach it, so its users expect that.
            write(f"only the name {one_line(path)} is sent; /image or --image attaches a file\n", sys.stderr, dim=True)
        health = self._remote.loaded_names().get(self.model, {})
        if self._remote.loads_on_demand and health.get("state") != EngineState.READY:
            write(f"loading {one_line(self.model)}...\n", sys.stderr, dim=True)
        content = [*images, {"type": "text", "text": message}] if images else message
        asked: list[JsonObject] = [*self._messages, {"role": "user", "content": content}]
        answer, error = _stream_answer(self._remote, self._settings | {"model": self.model, "messages": asked})
        if answer or not error:
            self._messages = [*asked, {"role": "assistant", "content": answer}]
        elif images:
            write("the message got no answer, and its images are no longer attached\n", sys.stderr, dim=True)
        if error:
            raise error

    def _attach(self, typed: str | None) -> None:
        if not typed:
            raise InvalidRequestError("/image needs a path, as in /image photo.jpg")
        paths = split_paths(typed)
        self._attached += [read_image(path) for path in paths]
        write(f"attached {one_line(', '.join(paths))} to your next message\n", sys.stderr, dim=True)

    def _list_or_switch(self, wanted: str | None) -> None:
        if wanted:
            self.model = pick_model(self._remote, self._listed, wanted)
            write(f"the conversation goes on with {one_line(self.model)}\n", sys.stderr, dim=True)
        else:
            self._listed = chat_models(self._remote)
            show_models(self._remote, self._listed, self.model)


def _report(error: EngineError) -> None:
    write(f"vsgl: error: {error}\n", sys.stderr)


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
        write(whole_lines + newline, sys.stdout)  # The terminal's echo was off when these lines came.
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


def _stream_answer(remote: Remote, body: JsonObject) -> tuple[str, EngineError | KeyboardInterrupt | None]:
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
                write(more_thought, sys.stdout, dim=True)
                write(f"\n\n{text}" if thought and text and not answer else text, sys.stdout)
                answer += text
            is_cut |= any(choice.get("finish_reason") == "length" for choice in chunk["choices"])
            if usage := chunk.get("usage"):
                print(flush=True)
                write(_figures(usage, time.perf_counter() - first_at, is_cut), sys.stderr, dim=True)
    except KeyboardInterrupt as interrupt:
        print()
        return answer, interrupt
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
