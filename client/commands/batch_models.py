"""Which model answers each line of `vsgl batch`, and how many lines run at once. Finding out loads no model."""

from contextlib import suppress

from vsgl.client.commands.batch_input import Line
from vsgl.client.commands.remote import Remote
from vsgl.client.commands.status import describe_state
from vsgl.client.commands.terminal import one_line
from vsgl.protocol.errors import EngineError, InvalidRequestError, ModelNotFoundError


class BatchModels:
    def __init__(self, remote: Remote, lines: list[Line], default: str | None) -> None:
        """`default` is the value of `--model`. This raises an error if the run should not start."""
        offered = [card["id"] for card in remote.models()]
        status, health = remote.call("/health")
        if status != 200:
            raise EngineError(f"the server cannot take requests: its state is {describe_state(health)}")
        default = remote.find_model(default) if default else offered[0] if len(offered) == 1 else None
        self._loads_on_demand = "models" in health
        if self._loads_on_demand:
            self._by_tag = _find_models(remote, lines, default, offered)
            watched = [remote.get("/watch", model) for model in set(self._by_tag.values()) if model]
            self.concurrency: int = max((one["health"]["max_concurrent"] for one in watched), default=1)
        else:  # Its one model answers to any name.
            self._by_tag = {line.tag: default for line in lines}
            self.concurrency = health["max_concurrent"]

    def answering(self, line: Line) -> str | None:
        """The server's name for the model. There is none if the server will refuse the line."""
        return self._by_tag.get(line.tag)

    def to_send(self, line: Line) -> str | None:
        """The name by which to ask for that model, if the server needs one."""
        return self.answering(line) if self._loads_on_demand else None


def _find_models(remote: Remote, lines: list[Line], default: str | None, offered: list[str]) -> dict[str, str | None]:
    names = {line.tag: name for line in lines if (name := _named_by(line)) is not None}
    if not default and (unnamed := next((line for line in lines if names.get(line.tag) == ""), None)):
        choice = f"give --model with one of {one_line(', '.join(offered))}" if offered else "the server has none"
        raise InvalidRequestError(f"{unnamed.unit} {unnamed.number} names no model; {choice}")
    found = {"": default}
    for name in set(names.values()) - {""}:
        with suppress(ModelNotFoundError):
            found[name] = remote.find_model(name)
    return {tag: found.get(name) for tag, name in names.items()}


def _named_by(line: Line) -> str | None:
    """The name is empty if the request leaves it out, and None if the line is bad."""
    with suppress(InvalidRequestError):
        if isinstance(body := line.parse().get("body"), dict) and isinstance(body.get("model"), str | None):
            return body.get("model") or ""
    return None
