"""Choosing the model to chat with, when a server offers several."""

import sys

from vsgl.client.commands.remote import Remote
from vsgl.client.commands.terminal import one_line, write
from vsgl.protocol.errors import EngineError, InvalidRequestError


def choose_model(remote: Remote, wanted: str | None) -> str:
    """`wanted` is the value of `--model`. Without it, a user at a terminal is asked, if there is a choice."""
    if wanted:
        return remote.find_model(wanted)
    names = chat_models(remote)
    if not names:
        raise EngineError("the server has no model to chat with; get one with vsgl pull")
    if len(names) == 1 or not remote.loads_on_demand:  # `vsgl-launch` lists its default first.
        return names[0]
    if not sys.stdin.isatty():
        raise InvalidRequestError(f"the server has several models, so give --model: {one_line(', '.join(names))}")
    show_models(remote, names)
    while True:
        write("Which model? [1] ", sys.stderr)
        if not (reply := sys.stdin.readline()):
            raise InvalidRequestError("no model was chosen")
        try:
            return pick_model(remote, names, reply.strip() or "1")
        except EngineError as error:
            write(f"{error}\n", sys.stderr)


def chat_models(remote: Remote) -> list[str]:
    """Those that are loaded come first. Embedders and rerankers are left out."""
    names = [card["id"] for card in remote.models() if card.get("task", "generate") == "generate"]
    loaded = remote.loaded_names()
    return sorted(names, key=lambda name: name not in loaded)


def show_models(remote: Remote, names: list[str], current: str | None = None) -> None:
    loaded = remote.loaded_names()
    for number, name in enumerate(names, 1):
        remark = " (this chat)" if name == current else " (loaded)" if name in loaded else ""
        write(f"{number:>3}  {one_line(name)}{remark}\n", sys.stderr)


def pick_model(remote: Remote, shown: list[str], reply: str) -> str:
    """`reply` is a name, or the number of one of the models that were shown."""
    return {str(number): name for number, name in enumerate(shown, 1)}.get(reply) or remote.find_model(reply)
