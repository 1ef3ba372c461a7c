"""The scheduler process: a loop of sockets around `Scheduler`."""

import time

from vsgl.protocol.child import Orders, run_child
from vsgl.protocol.messages import FromWorker, ModelInfo, Step, StepResult, ToLauncher, ToScheduler, ToTokenizer
from vsgl.protocol.transport import Inbox, Outbox
from vsgl.scheduler_proc.scheduler import Scheduler


def serve(orders: Orders, launcher: Outbox[ToLauncher]) -> None:
    inbox = Inbox[ToScheduler](orders.address("scheduler"), ToScheduler)
    results = Inbox[FromWorker](orders.address("results"), FromWorker)
    tokenizer = Outbox[ToTokenizer](orders.address("tokenizer"))
    workers = [Outbox[Step](orders.address(f"worker-{rank}")) for rank in range(orders.config.ranks)]

    loaded = [info for _ in workers if isinstance(info := results.receive(), ModelInfo)]
    model = min(loaded, key=lambda info: info.pages)  # A page has the same number on every rank.
    scheduler = Scheduler(orders.config, model.pages)
    tokenizer.send(scheduler.report())
    launcher.send(model)

    while True:
        for message in inbox.drain(timeout=None if scheduler.idle else 0):
            scheduler.receive(message)
        step, started = scheduler.plan(), time.perf_counter()
        if step:
            for worker in workers:
                worker.send(step)
        tokenizer.send(scheduler.report())  # The last step's tokens become text while this one runs.
        if step:
            result = results.receive()
            assert isinstance(result, StepResult)
            scheduler.commit(step, result, time.perf_counter() - started)


if __name__ == "__main__":
    run_child(serve)
