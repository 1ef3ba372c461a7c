"""The errors that callers see. Each knows its HTTP status."""

import builtins
from dataclasses import dataclass

# The message of every refusal of an overlong prompt holds this. LangChain, litellm and coding agents look for one
# or the other of its phrases, and then shorten the conversation.
PROMPT_TOO_LONG = "context_length_exceeded: prompt is too long"


class EngineError(Exception):
    """The base of every error that vsgl raises."""

    status = 500


class ModelLoadError(EngineError):
    """The model could not be found, read or run with these settings."""


class InvalidRequestError(EngineError, ValueError):
    """The request, or a setting, is wrong. Trying again will not help."""

    status = 400


class ModelNotFoundError(EngineError):
    """The request names a model that this server does not offer."""

    status = 404


class QueueFullError(EngineError):
    """Too many requests are waiting. Try again later."""

    status = 429


class TimeoutError(EngineError, builtins.TimeoutError):
    """The request passed its deadline, and its work was stopped."""

    status = 504


class EngineUnavailableError(EngineError):
    """The engine is not there, not ready yet, or shutting down."""

    status = 503


class GenerationError(EngineError):
    """The request was valid, but running it failed."""


ERRORS_BY_NAME = {"EngineError": EngineError} | {kind.__name__: kind for kind in EngineError.__subclasses__()}


@dataclass(frozen=True)
class Failure:
    """An error in the form in which it crosses a socket."""

    error: str  # The name of the error's class.
    message: str

    @classmethod
    def of(cls, error: EngineError) -> "Failure":
        # The message may quote the user's input, and msgpack cannot encode a lone surrogate in that.
        return cls(type(error).__name__, str(error).encode(errors="backslashreplace").decode())

    def exception(self) -> EngineError:
        return ERRORS_BY_NAME.get(self.error, EngineError)(self.message)
