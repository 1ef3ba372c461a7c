"""The tokenizer process's ways out, which `main` gives sockets."""

from dataclasses import dataclass
from typing import Protocol

from vsgl.protocol.calls import Reply
from vsgl.protocol.messages import ToScheduler


@dataclass(frozen=True)
class Caller:
    """Where a call's replies go."""

    client: bytes
    call: bytes


class Links(Protocol):
    def reply(self, caller: Caller, reply: Reply) -> None:
        """Never blocks, whatever has become of the client."""

    def connect(self, scheduler: str) -> None:
        """Turn to a new scheduler, at this address."""

    def to_scheduler(self, message: ToScheduler) -> None:
        """Only after `connect`."""
