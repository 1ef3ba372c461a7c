"""The worker process: a loop of sockets around `Runner`."""

from pathlib import Path

import torch

from vsgl.protocol.child import PULSE_SECONDS, Orders, Parent
from vsgl.protocol.messages import FromWorker, Step
from vsgl.protocol.transport import Inbox, Outbox
from vsgl.worker_proc.runner import Runner
from vsgl.worker_proc.startup import load

ATTENTION_DOUBLES_AT = 2048  # About the position from which a token's attention costs as much as the rest of it.


def allowance(step: Step, token_seconds: float) -> float:
    """Seconds that a step may take: as if each of its tokens ran alone, which is several times too many."""
    return token_seconds * sum(
        len(row.tokens) * (1 + (row.start + len(row.tokens)) / ATTENTION_DOUBLES_AT) for row in step.rows
    )


def serve(orders: Orders, parent: Parent) -> None:
    steps = Inbox[Step](orders.core_address(f"worker-{orders.rank}"), Step)
    scheduler = Outbox[FromWorker](orders.core_address("results"))
    model, info = load(orders.config, Path(orders.checkpoint), orders.rank, orders.core_folder, orders.pages)
    runner = Runner(model, info.pages, alone=orders.config.ranks == 1, checkpoint=Path(orders.checkpoint))
    if info.device == "cuda":
        parent.gpu_memory = torch.cuda.mem_get_info
    scheduler.send(info)
    while True:
        parent.pulse()
        if step := steps.receive(PULSE_SECONDS):
            parent.pulse(busy_for=allowance(step, info.token_seconds))
            result = runner.run(step)
            if orders.rank == 0:
                scheduler.send(result)
