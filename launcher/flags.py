"""The engine's settings as command-line flags, which `vsgl-launch` and the commands that start a server share."""

import argparse
import re
from collections.abc import Collection
from itertools import takewhile
from typing import Any, Literal, NoReturn, get_args, get_origin

from vsgl.launcher.foreign_flags import advise
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.config import DEFAULT_PORT, Aliases, EngineConfig

FLAG = re.compile(r"(--?[a-zA-Z][\w.-]*)(=.*)?", re.DOTALL)


class EngineParser(argparse.ArgumentParser):
    """A setting that is not given is left out of the result, so that `EngineConfig` supplies its default."""

    def __init__(self, prog: str, description: str) -> None:
        self._known: list[str] = []
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self._known += [name for name in names if name.startswith("-")]
        return super().add_argument(*names, **options)

    def add_settings(self, without: Collection[str] = ()) -> None:
        for name, field in EngineConfig.model_fields.items():
            default = DEFAULT_PORT if name == "port" else field.default
            options: dict[str, Any] = {"action": _Store, "default": argparse.SUPPRESS, "help": field.description}
            if field.annotation is bool:
                options["action"] = "store_true"
            elif get_origin(field.annotation) is tuple:
                options |= {"action": "extend", "nargs": "+"}
            elif get_origin(field.annotation) is dict:
                options |= {"action": "append", "metavar": "NAME=PATH"}
            elif default is not None:
                options["help"] += f" (default: {default})"
            if get_origin(field.annotation) is Literal:
                options["choices"] = get_args(field.annotation)
            if name not in without:
                self.add_argument(*flags_of(name), **options)

    def read(self, arguments: list[str]) -> JsonObject:
        """Unknown flags are found first, since argparse would read llama-server's `-ctk` as `-c tk`."""
        words = takewhile(lambda word: word != "--", arguments)
        given = [found[1] for word in words if (found := FLAG.fullmatch(word))]
        if unknown := [flag for flag in given if flag not in self._known]:
            self.refuse(*(f"{flag}: {advise(flag, self._known)}" for flag in unknown))
        # Flags may stand between a list's words, but argparse's way of allowing that does not know `--`.
        return vars(self.parse_args(arguments) if "--" in arguments else self.parse_intermixed_args(arguments))

    def check(self, settings: JsonObject, arguments: list[str]) -> EngineConfig:
        """An error names a setting by the flag that the user has typed."""
        try:
            return EngineConfig(**settings)
        except InvalidRequestError as error:
            name, _, problem = str(error).partition(":")
            self.refuse(f"{typed_flag(name.partition('.')[0], arguments)}:{problem}")

    def refuse(self, *problems: str) -> NoReturn:
        self.exit(2, "".join(f"{self.prog}: error: {problem}\n" for problem in problems))


class _Store(argparse.Action):
    """Keeps a flag's value, unless that is how another engine asks for the default."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        is_default = any(flag in mark.flags and value in mark.for_default for mark in _aliases(self.dest))
        setattr(namespace, self.dest, None if is_default else value)


def flags_of(name: str) -> list[str]:
    """A setting's own flag, and then its aliases."""
    aliases = [flag for mark in _aliases(name) for flag in mark.flags]
    return list(dict.fromkeys(["--" + name.replace("_", "-"), *aliases]))


def typed_flag(name: str, arguments: list[str]) -> str:
    """The name by which the user gave a setting, for an error."""
    flags = flags_of(name)
    typed = {argument.partition("=")[0] for argument in arguments}
    return next((flag for flag in flags if flag in typed), flags[0])


def _aliases(name: str) -> list[Aliases]:
    return [mark for mark in EngineConfig.model_fields[name].metadata if isinstance(mark, Aliases)]
