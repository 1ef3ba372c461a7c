"""A limit on the work that a chat template does for one chat.

Some templates look through all of the messages for each message, so a long chat would hold up every other request for
minutes. Jinja has no limit of its own, but a template reads each attribute and item through its environment, so we
count those steps. Unlike a time limit, that treats a chat the same on a busy machine and on an idle one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import repeat

from transformers.utils.chat_template_utils import _compile_jinja_template

MAX_STEPS = 1_000_000  # These take a few seconds.
UNLIMITED = repeat(True)
_steps_left: ContextVar[Iterator[bool]] = ContextVar("steps_left", default=UNLIMITED)


class TooManyStepsError(Exception):
    pass


@contextmanager
def limited_steps(template: str) -> Iterator[None]:
    """transformers keeps each template that it has compiled, so it will run the one whose environment we change."""
    environment = _compile_jinja_template(template).environment
    for name in ("getattr", "getitem"):
        setattr(environment, name, partial(_step, getattr(type(environment), name), environment))
    token = _steps_left.set(repeat(True, MAX_STEPS))
    try:
        yield
    finally:
        _steps_left.reset(token)


def _step(look_up: Callable[..., object], *arguments: object) -> object:
    if not next(_steps_left.get(), False):
        raise TooManyStepsError(f"writing them takes more than {MAX_STEPS:,} steps; send fewer messages or tools")
    return look_up(*arguments)
