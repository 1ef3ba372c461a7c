"""The tokenizer process's half of crash recovery: the log of requests' unfinished parts, so that a crash costs none.

When the engine core dies, the supervisor starts a new one, and each part is submitted again with its tokens so far.

But one of them may be a poison request, which itself causes the crash. So a part that is caught in crash after crash
without getting further is quarantined: it runs alone, in small steps, while the others wait. If it still crashes, it
is given up.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from vsgl.protocol.messages import Abort, ToScheduler
from vsgl.tokenizer_proc.requests.request import Part

CRASHES_TO_QUARANTINE = 2
CRASHES_TO_FAIL = 4
# A large step may itself cause the crash, since the system kills a CPU worker that runs out of memory.
# So a quarantined part is prefilled in chunks of this many tokens.
QUARANTINE_CHUNK = 64


@dataclass
class Entry:
    submit_id: int | None = None  # The id under which the current scheduler has the part, if it does.
    first_id: int | None = None  # The id under which it was first submitted.
    running: bool = False  # Whether that scheduler has admitted it.
    crashes: int = 0  # How many it has been caught in since it last got further.
    max_chunk: int | None = None  # The limit on its prefill chunks, once it has been quarantined.


class ReplayLog:
    def __init__(self, send: Callable[[ToScheduler], None]) -> None:
        self.send = send
        self.connected = False
        self.entries: dict[Part, Entry] = {}  # In order of arrival.
        self.submitted: dict[int, Part] = {}  # By submit id.
        # No id is used twice, so a late message from a dead scheduler matches none.
        self.submit_ids = itertools.count()
        # The first id of each part that the current scheduler has been given again. The web page knows it by that id.
        self.first_ids: dict[int, int] = {}
        self.quarantined: Part | None = None

    def add(self, part: Part) -> None:
        self.entries[part] = Entry()
        if self.connected and not self.quarantined:
            self._submit(part)

    def remove(self, part: Part, abort: bool = True) -> None:
        """Forget a part. `abort` is false if the scheduler has ended it already."""
        if part in self.entries:
            self._withdraw(part, abort)
            del self.entries[part]
            if part is self.quarantined:
                self._replay()

    def on_admitted(self, part: Part) -> None:
        self.entries[part].running = True

    def on_progress(self, part: Part) -> None:
        """A part that gets further is not to blame, and leaves the quarantine."""
        self.entries[part].crashes = 0
        if part is self.quarantined:
            self._withdraw(part, abort=True)
            self._replay()

    def on_new_engine_core(self) -> None:
        self.connected = True
        self.first_ids.clear()
        self._replay()

    def on_crash(self) -> list[Part]:
        """The engine core has died. Returns the parts to give up."""
        submitted = list(self.submitted.values())
        running = [part for part in submitted if self.entries[part].running]
        # Parts that were only queued are not to blame, unless nothing was running.
        for part in running or submitted:
            self.entries[part].crashes += 1
        for part in submitted:
            self._withdraw(part, abort=False)
        self.connected = False
        self.quarantined = None
        return [part for part in submitted if self.entries[part].crashes >= CRASHES_TO_FAIL]

    def _replay(self) -> None:
        """Submit the next part that needs quarantine, or all parts if none does. The scheduler must have none."""
        crashers = (part for part, entry in self.entries.items() if entry.crashes >= CRASHES_TO_QUARANTINE)
        self.quarantined = next(crashers, None)
        if self.quarantined:
            # It keeps the small chunks afterwards too. Otherwise it could leave the quarantine and crash again.
            self.entries[self.quarantined].max_chunk = QUARANTINE_CHUNK
            self._submit(self.quarantined)
        else:
            for part in self.entries:
                self._submit(part)

    def _submit(self, part: Part) -> None:
        entry = self.entries[part]
        entry.submit_id = next(self.submit_ids)
        if entry.first_id is None:
            entry.first_id = entry.submit_id
        else:
            self.first_ids[entry.submit_id] = entry.first_id
        self.submitted[entry.submit_id] = part
        self.send(part.to_submit(entry.submit_id, entry.max_chunk))

    def _withdraw(self, part: Part, abort: bool) -> None:
        entry = self.entries[part]
        if entry.submit_id is None:
            return
        if abort:
            self.send(Abort(entry.submit_id))
        del self.submitted[entry.submit_id]
        entry.submit_id = None
        entry.running = False
