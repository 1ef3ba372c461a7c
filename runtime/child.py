"""A child process's two ties to the launcher: the arguments that it starts with, and the link for its heartbeats."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pydantic import TypeAdapter

from vsgl.protocol.counts import Counts
from vsgl.protocol.supervision import Heartbeat, ToLauncher
from vsgl.protocol.transport import Outbox
from vsgl.runtime.config import EngineConfig

HEARTBEAT_SECONDS = 1.0  # A main loop must not wait longer than this for a message.
# A fork must give the pinned weights the launcher's numbers. So those start here, above any file that an import opens.
FIRST_PINNED_DESCRIPTOR = 32
POLICY_ORIGIN_SUFFIX = ".vsgl-origin"  # Beside the launcher's copy of a policy, this file has the user's own path.


@dataclass(frozen=True)
class ChildArgs:
    """What the launcher starts a child with. The addresses of all sockets follow from it."""

    config: EngineConfig
    checkpoint: str  # The model's folder. A child is given the launcher's pinned copy of it.
    endpoint: str  # The address that clients connect to.
    run_folder: str  # The folder of this engine's sockets and pinned files.
    descriptors: tuple[int, ...] = ()  # A child inherits these, which are the open files of the pinned weights.
    draft_checkpoint: str | None = None  # The draft model's folder, which is pinned too. Only node 0 has one.
    adapters: dict[str, str] = field(default_factory=dict)  # By name, each one's folder or file, which is pinned too.
    log_label: str = ""
    rank: int = 0
    engine_core_id: str = ""  # Each start of the scheduler and the workers gets a new random id.
    pages: int | None = None  # After a restart, the KV pool must have this size again.
    totals: Counts = field(default_factory=Counts)  # A new tokenizer process counts on from these.

    def address(self, name: str) -> str:
        return f"ipc://{self.run_folder}/{name}"

    @property
    def engine_core_folder(self) -> Path:
        """The folder of the engine core's sockets. Each restart has a new one, so no stale message can arrive."""
        return Path(self.run_folder, f"core-{self.engine_core_id}")

    def engine_core_address(self, name: str) -> str:
        return f"ipc://{self.engine_core_folder}/{name}"

    def node_address(self, name: Literal["launcher", "scheduler"]) -> str:
        """Where other hosts reach node 0. The port of --dist-init-addr itself is torch.distributed's."""
        host, port = self.config.rendezvous
        offset = 1 if name == "launcher" else 2
        return f"tcp://{host}:{port + offset}"

    @property
    def peer_name(self) -> bytes:
        """The name under which a worker on another host calls the scheduler."""
        return f"{self.engine_core_id}-{self.rank}".encode()

    def is_in_engine_core(self, peer_name: bytes) -> bool:
        return peer_name.startswith(self.engine_core_id.encode())

    def to_json(self) -> str:
        return TypeAdapter(ChildArgs).dump_json(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return TypeAdapter(cls).validate_json(text)


class SupervisorLink:
    def __init__(self, args: ChildArgs) -> None:
        self.send = Outbox[ToLauncher](args.address("launcher")).send
        self.read_gpu_memory: Callable[[], tuple[int, int]] = lambda: (0, 0)  # It gives the free and total bytes.
        self._gpu_memory = (0, 0)
        self._next_heartbeat = 0.0
        self._next_gpu_reading = 0.0

    def heartbeat(self, busy_for: float = 0) -> None:
        """Call this on every turn of the main loop, and before work that may take `busy_for` seconds.

        Most calls send nothing, since an earlier heartbeat still covers the time ahead.
        """
        now = time.monotonic()
        if now + busy_for < self._next_heartbeat:
            return
        self._next_heartbeat = now + HEARTBEAT_SECONDS / 2
        if now >= self._next_gpu_reading:  # Asking the driver every time would delay the steps.
            self._next_gpu_reading = now + HEARTBEAT_SECONDS
            self._gpu_memory = self.read_gpu_memory()
        free, total = self._gpu_memory
        self.send(Heartbeat(busy_for + 1.5 * HEARTBEAT_SECONDS, total - free, total))
