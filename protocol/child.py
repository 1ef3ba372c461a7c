"""What every child process has in common: its orders, and its line to the launcher."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from vsgl.protocol.config import EngineConfig
from vsgl.protocol.supervision import Alive, ToLauncher, Totals
from vsgl.protocol.transport import Outbox

PULSE_SECONDS = 1.0  # The longest that a main loop waits for a message.


@dataclass(frozen=True)
class Orders:
    """What the launcher tells a child, on its command line."""

    config: EngineConfig
    checkpoint: str  # The model's folder.
    endpoint: str
    run_folder: str  # Holds this engine's sockets.
    rank: int = 0
    core_id: str = ""  # Names this scheduler and these workers, among all that any launcher has started.
    pages: int | None = None  # The size of an earlier core's KV pool, to keep.
    totals: Totals = field(default_factory=Totals)  # For a new tokenizer process to start from.

    def address(self, name: str) -> str:
        return f"ipc://{self.run_folder}/{name}"

    @property
    def core_folder(self) -> Path:
        """Holds the sockets of the scheduler and the workers. Each restart has a new one, so nothing stale gets in."""
        return Path(self.run_folder, f"core-{self.core_id}")

    def core_address(self, name: str) -> str:
        return f"ipc://{self.core_folder}/{name}"

    def node_address(self, name: Literal["launcher", "scheduler"]) -> str:
        """Where other hosts reach node 0. The port of --dist-init-addr itself is torch.distributed's."""
        host, port = self.config.rendezvous
        return f"tcp://{host}:{port + (1 if name == 'launcher' else 2)}"

    @property
    def peer_name(self) -> bytes:
        return f"{self.core_id}-{self.rank}".encode()

    def owns(self, peer: bytes) -> bool:
        return peer.startswith(self.core_id.encode())

    def to_json(self) -> str:
        return TypeAdapter(Orders).dump_json(self).decode()


class Parent:
    """A child's line to the launcher."""

    def __init__(self, orders: Orders) -> None:
        self.send = Outbox[ToLauncher](orders.address("launcher")).send
        self.gpu_memory: Callable[[], tuple[int, int]] = lambda: (0, 0)  # Free and total bytes.
        self._next_pulse, self._gpu = 0.0, (0, 0)
        self._next_reading = 0.0

    def pulse(self, busy_for: float = 0) -> None:
        """Call on every turn of the main loop, and before work that may take `busy_for` seconds."""
        if time.monotonic() + busy_for >= self._next_pulse:
            self._next_pulse = time.monotonic() + PULSE_SECONDS / 2
            if time.monotonic() >= self._next_reading:  # Asking the driver would delay a step.
                self._next_reading, self._gpu = time.monotonic() + PULSE_SECONDS, self.gpu_memory()
            free, total = self._gpu
            self.send(Alive(busy_for + 1.5 * PULSE_SECONDS, total - free, total))
