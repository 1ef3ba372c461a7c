"""The errors that callers see. Each knows its HTTP status."""

import builtins


class EngineError(Exception):
    """The base of every error that vsgl raises."""

    status = 500


class ModelLoadError(EngineError):
    """The model could not be found, read or run with these settings."""


class InvalidRequestError(EngineError, ValueError):
    """The request, or a setting, is wrong. Trying again will not help."""

    status = 400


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


BY_NAME = {"EngineError": EngineError} | {kind.__name__: kind for kind in EngineError.__subclasses__()}
