"""The tokenizer process's half of crash recovery: the log of unfinished choices, which is why a crash costs no request.

When the engine core dies, the supervisor starts a new one, and each choice is submitted again with its tokens so far.

But one of them may be a poison request, which itself causes the crash. So a choice that is caught in crash after crash
without getting further is quarantined: it runs alone, in small steps, while the others wait. If it still crashes, it
is given up.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from vsgl.protocol.messages import Abort, ToScheduler
from vsgl.tokenizer_proc.pooling_request import AnyChoice

CRASHES_TO_QUARANTINE = 2
CRASHES_TO_FAIL = 4
# A large step may itself cause the crash, since the system kills a CPU worker that runs out of memory.
# So a quarantined choice is prefilled in chunks of this many tokens.
QUARANTINE_CHUNK = 64


@dataclass
class Entry:
    submit_id: int | None = None  # The id under which the current scheduler has the choice, if it does.
    running: bool = False  # Whether that scheduler has admitted it.
    crashes: int = 0  # How many it has been caught in since it last got further.
    max_chunk: int | None = None  # The limit on its prefill chunks, once it has been quarantined.


class ReplayLog:
    def __init__(self, send: Callable[[ToScheduler], None]) -> None:
        self.send = send
        self.connected = False
        self.entries: dict[AnyChoice, Entry] = {}  # In order of arrival.
        self.submitted: dict[int, AnyChoice] = {}  # By submit id.
        # No id is used twice, so a late message from a dead scheduler matches none.
        self.submit_ids = itertools.count()
        self.quarantined: AnyChoice | None = None

    def add(self, choice: AnyChoice) -> None:
        self.entries[choice] = Entry()
        if self.connected and not self.quarantined:
            self._submit(choice)

    def remove(self, choice: AnyChoice, abort: bool = True) -> None:
        """Forget a choice. `abort` is false if the scheduler has ended it already."""
        if choice in self.entries:
            self._withdraw(choice, abort)
            del self.entries[choice]
            if choice is self.quarantined:
                self._replay()

    def on_admitted(self, choice: AnyChoice) -> None:
        self.entries[choice].running = True

    def on_progress(self, choice: AnyChoice) -> None:
        """A choice that gets further is not to blame, and leaves the quarantine."""
        self.entries[choice].crashes = 0
        if choice is self.quarantined:
            self._withdraw(choice, abort=True)
            self._replay()

    def on_new_engine_core(self) -> None:
        self.connected = True
        self._replay()

    def on_crash(self) -> list[AnyChoice]:
        """The engine core has died. Returns the choices to give up."""
        submitted = list(self.submitted.values())
        running = [choice for choice in submitted if self.entries[choice].running]
        # Choices that were only queued are not to blame, unless nothing was running.
        for choice in running or submitted:
            self.entries[choice].crashes += 1
        for choice in submitted:
            self._withdraw(choice, abort=False)
        self.connected = False
        self.quarantined = None
        return [choice for choice in submitted if self.entries[choice].crashes >= CRASHES_TO_FAIL]

    def _replay(self) -> None:
        """Submit the next choice that needs quarantine, or all choices if none does. The scheduler must have none."""
        crashers = (choice for choice, entry in self.entries.items() if entry.crashes >= CRASHES_TO_QUARANTINE)
        self.quarantined = next(crashers, None)
        if self.quarantined:
            # It keeps the small chunks afterwards too. Otherwise it could leave the quarantine and crash again.
            self.entries[self.quarantined].max_chunk = QUARANTINE_CHUNK
            self._submit(self.quarantined)
        else:
            for choice in self.entries:
                self._submit(choice)

    def _submit(self, choice: AnyChoice) -> None:
        entry = self.entries[choice]
        entry.submit_id = next(self.submit_ids)
        self.submitted[entry.submit_id] = choice
        self.send(choice.to_submit(entry.submit_id, entry.max_chunk))

    def _withdraw(self, choice: AnyChoice, abort: bool) -> None:
        entry = self.entries[choice]
        if entry.submit_id is None:
            return
        if abort:
            self.send(Abort(entry.submit_id))
        del self.submitted[entry.submit_id]
        entry.submit_id = None
        entry.running = False
