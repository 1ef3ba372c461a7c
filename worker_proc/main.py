"""The worker process: a loop of sockets around `Runner`."""

from pathlib import Path

import torch

from vsgl.protocol.child import PULSE_SECONDS, Orders, Parent
from vsgl.protocol.errors import EngineError
from vsgl.protocol.messages import FromWorker, Step
from vsgl.protocol.transport import Inbox, Outbox, Spoke
from vsgl.worker_proc.collectives import MEET_SECONDS, join_group
from vsgl.worker_proc.devices import choose_device
from vsgl.worker_proc.startup import load, make_runner

ATTENTION_DOUBLES_AT = 2048  # About the position from which a token's attention costs as much as the rest of it.


def allowance(step: Step, token_seconds: float) -> float:
    """Seconds that a step may take: as if each of its tokens ran alone, which is several times too many."""
    return token_seconds * sum(
        len(row.tokens) * (1 + (row.start + len(row.tokens)) / ATTENTION_DOUBLES_AT) for row in step.rows
    )


def serve(orders: Orders, parent: Parent) -> None:
    config, checkpoint = orders.config, Path(orders.checkpoint)
    device = choose_device(config, orders.rank)
    model, info = load(config, checkpoint, device, join_group(orders, device), orders.pages)
    runner = make_runner(model, info, config, checkpoint)
    if info.device == "cuda":
        parent.gpu_memory = torch.cuda.mem_get_info
    steps: Inbox[Step] | Spoke[Step, FromWorker]
    if config.node_rank:
        steps = Spoke(orders.node_address("scheduler"), config.shared_key, Step, orders.peer_name)
        if not steps.connects_within(MEET_SECONDS):
            raise EngineError(
                f"cannot reach node 0's scheduler at {orders.node_address('scheduler')}; is that port open?"
            )
        send = steps.send
    else:
        steps = Inbox(orders.core_address(f"worker-{orders.rank}"), Step)
        send = Outbox[FromWorker](orders.core_address("results")).send
    send(info)
    while True:
        parent.pulse()
        if step := steps.receive(PULSE_SECONDS):
            parent.pulse(busy_for=allowance(step, info.token_seconds))
            result = runner.run(step)
            if orders.rank == 0:
                send(result)
