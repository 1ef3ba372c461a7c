"""Which model answers each line of `vsgl batch`, and how many lines run at once. Finding out loads no model."""

from contextlib import suppress

from vsgl.client.commands.batch_input import Line
from vsgl.client.commands.remote import Remote
from vsgl.client.commands.status import describe_state
from vsgl.client.commands.terminal import one_line
from vsgl.protocol.errors import EngineError, InvalidRequestError, ModelNotFoundError
from vsgl.protocol.names import find_adapter


class BatchModels:
    def __init__(self, remote: Remote, lines: list[Line], default: str | None) -> None:
        """`default` is the value of `--model`. This raises an error if the run should not start."""
        # The base model of each name, which for a base model is itself.
        self._bases: dict[str, str] = {card["id"]: card.get("parent") or card["id"] for card in remote.models()}
        offered = [*self._bases]
        status, health = remote.call("/health")
        self._remote = remote
        self.loads_on_demand = "models" in health
        if status != 200:
            problem = "it is shutting down" if self.loads_on_demand else f"its state is {describe_state(health)}"
            raise EngineError(f"the server cannot take requests: {problem}")
        servers_own = offered[0] if len(set(self._bases.values())) == 1 else None
        default = remote.find_model(default) if default else servers_own
        has_choice = self.loads_on_demand or len(offered) > 1
        self._by_tag = _find_models(remote, lines, default, offered) if has_choice else {}
        self._loras = {line.tag: _lora_of(line) for line in lines} if has_choice else {}
        self._for_other_names = None if self.loads_on_demand else servers_own  # `vsgl-launch` may answer to any name.
        if self.loads_on_demand:
            watched = [remote.get("/watch", model) for model in set(self._by_tag.values()) if model]
            self.concurrency: int = max((one["health"]["max_concurrent"] for one in watched), default=1)
        else:
            self.concurrency = health["max_concurrent"]

    def answering(self, line: Line) -> str | None:
        """The server's name for the model. There is none if the server will refuse the line."""
        model = self.to_send(line) or self._for_other_names
        if model and (lora := self._loras.get(line.tag)) is not None:
            return find_adapter(lora, self._bases) if lora else self._bases.get(model)
        return model

    def to_send(self, line: Line) -> str | None:
        """The name by which to ask for that model, if the server needs one."""
        return self._by_tag.get(line.tag)

    def turn(self, line: Line) -> str:
        """Lines run in this order, so that each engine is loaded once. Those of its adapters share its steps."""
        model = self.answering(line) or ""
        return self._bases.get(model, model)

    def first_not_offered(self, lines: list[Line]) -> tuple[Line, str] | None:
        """The first of these lines that names a model which the server lacks, and that name."""
        named = [(line, name) for line in lines if (name := _named_by(line))]
        found = _look_up(self._remote, {name for _, name in named})
        return next(((line, name) for line, name in named if name not in found), None)


def _find_models(remote: Remote, lines: list[Line], default: str | None, offered: list[str]) -> dict[str, str | None]:
    names = {line.tag: name for line in lines if (name := _named_by(line)) is not None}
    if not default and (unnamed := next((line for line in lines if names.get(line.tag) == ""), None)):
        choice = f"give --model with one of {one_line(', '.join(offered))}" if offered else "the server has none"
        raise InvalidRequestError(f"{unnamed.unit} {unnamed.number} names no model; {choice}")
    found = _look_up(remote, set(names.values()) - {""})
    return {tag: found.get(name) if name else default for tag, name in names.items()}


def _look_up(remote: Remote, names: set[str]) -> dict[str, str]:
    """The server's own name for each of these that it offers."""
    found = {}
    for name in names:
        with suppress(ModelNotFoundError):
            found[name] = remote.find_model(name)
    return found


def _lora_of(line: Line) -> str | None:
    with suppress(InvalidRequestError):
        if isinstance(body := line.parse().get("body"), dict) and isinstance(lora := body.get("lora"), str):
            return lora
    return None


def _named_by(line: Line) -> str | None:
    """The name is empty if the request leaves it out, and None if the line is bad."""
    with suppress(InvalidRequestError):
        if isinstance(body := line.parse().get("body"), dict) and isinstance(body.get("model"), str | None):
            return body.get("model") or ""
    return None
