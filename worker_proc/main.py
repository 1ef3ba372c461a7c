"""The worker process: a loop of sockets around `Runner`."""

from pathlib import Path

from vsgl.protocol.child import Orders, run_child
from vsgl.protocol.messages import FromWorker, Step, ToLauncher
from vsgl.protocol.transport import Inbox, Outbox
from vsgl.worker_proc.runner import Runner
from vsgl.worker_proc.startup import load


def serve(orders: Orders, _: Outbox[ToLauncher]) -> None:
    steps = Inbox[Step](orders.address(f"worker-{orders.rank}"), Step)
    scheduler = Outbox[FromWorker](orders.address("results"))
    model, info = load(orders.config, Path(orders.checkpoint), orders.rank, Path(orders.run_folder))
    runner = Runner(model, info.pages)
    scheduler.send(info)
    while step := steps.receive():
        result = runner.run(step)
        if orders.rank == 0:
            scheduler.send(result)


if __name__ == "__main__":
    run_child(serve)
