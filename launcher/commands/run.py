"""`vsgl run`: from nothing to a chat with a model, or to one answer."""

import math
import sys

from vsgl.launcher.commands.activity import say, showing

CHAT_OPTIONS = ("system", "thinking", "temperature", "max_tokens")


def main(arguments: list[str]) -> bool:
    # These imports take a second or more, during which a terminal would otherwise stay blank.
    with showing("starting", after=0 if sys.stderr.isatty() else math.inf):
        from vsgl.client.commands.chat import add_chat_flags, answer_once, run_chat
        from vsgl.client.commands.image_files import read_image
        from vsgl.launcher.commands.model_server import server_with
        from vsgl.launcher.commands.serve import ServeParser

    parser = ServeParser("vsgl run", "Chat with a model. It is downloaded, and a server is started, if need be.")
    parser.add_argument("name", metavar="MODEL", help="a name from `vsgl list`, a path, or a name on the hub")
    parser.add_argument(
        "prompt", nargs="*", default=[], metavar="PROMPT", help="answer this, after any piped input, and exit"
    )
    add_chat_flags(parser)
    parser.add_serve_flags()
    given = parser.read(arguments)
    options = parser.take_options(given, arguments)
    chat_options = {name: given[name] for name in CHAT_OPTIONS}
    chat_options["images"] = [read_image(path) for path in given["images"]]  # A wrong path then starts no server.
    prompt = _read_prompt(given["prompt"])
    if prompt == "":
        parser.refuse("there is nothing to answer; give a PROMPT, pipe one in, or run this in a terminal to chat")
    with server_with(given["name"], options, defaults={}) as server:
        server.load()
        if server.card().get("disk_cache"):
            say("this server keeps long prompts in a disk cache, whose files reveal them")
        if prompt is None:
            return run_chat(server.remote, server.model, **chat_options)
        return answer_once(server.remote, server.model, prompt, **chat_options)


def _read_prompt(words: list[str]) -> str | None:
    """All that is piped in, and then the words, as one message. It is None if the user is there to chat."""
    parts = [" ".join(words)]
    if not sys.stdin.isatty():
        with showing("waiting for the end of the piped input", after=2):
            parts.insert(0, sys.stdin.buffer.read().decode(errors="replace").rstrip("\n"))
    elif not words:
        return None
    return "\n\n".join(part for part in parts if part.strip())
