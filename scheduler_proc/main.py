"""The scheduler process: a loop of sockets around `Scheduler`."""

import time

from vsgl.protocol.child import PULSE_SECONDS, Orders, Parent
from vsgl.protocol.messages import FromWorker, Loaded, ModelInfo, Step, StepResult, ToScheduler, ToTokenizer
from vsgl.protocol.transport import Inbox, Outbox
from vsgl.scheduler_proc.scheduler import Scheduler


def serve(orders: Orders, parent: Parent) -> None:
    inbox = Inbox[ToScheduler](orders.core_address("scheduler"), ToScheduler)
    results = Inbox[FromWorker](orders.core_address("results"), FromWorker)
    tokenizer = Outbox[ToTokenizer](orders.address("tokenizer"))
    workers = [Outbox[Step](orders.core_address(f"worker-{rank}")) for rank in range(orders.config.ranks)]

    def from_workers() -> FromWorker:
        """No deadline: the launcher watches the workers."""
        while True:
            parent.pulse()
            if message := results.receive(PULSE_SECONDS):
                return message

    loaded = [info for _ in workers if isinstance(info := from_workers(), ModelInfo)]
    model = min(loaded, key=lambda info: info.pages)  # A page has the same number on every rank.
    config = orders.config
    if model.diffusion and model.diffusion.full_attention:  # All its KV depends on the whole canvas.
        config = config.model_copy(update={"disable_radix_cache": True})
    scheduler = Scheduler(config, model.pages)
    parent.send(Loaded(model))

    while True:
        parent.pulse()
        messages = inbox.drain(timeout=PULSE_SECONDS if scheduler.idle else 0)
        if scheduler.idle and not messages:
            continue
        for message in messages:
            scheduler.receive(message)
        step, started = scheduler.plan(), time.perf_counter()
        if step:
            for worker in workers:
                worker.send(step)
        tokenizer.send(scheduler.report())  # The last step's tokens become text while this one runs.
        if step:
            result = from_workers()
            assert isinstance(result, StepResult)
            scheduler.commit(step, result, time.perf_counter() - started)
