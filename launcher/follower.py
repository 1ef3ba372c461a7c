"""The launcher of a node other than 0. It runs only workers, and starts and ends them as node 0 says."""

import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from vsgl.launcher.children import Child, end
from vsgl.launcher.fetch import fetch
from vsgl.launcher.identity import identify
from vsgl.launcher.nodes import LOST_SECONDS
from vsgl.launcher.split import check_flags, check_heads
from vsgl.launcher.supervisor import POLL_SECONDS
from vsgl.protocol.addresses import user_folder
from vsgl.protocol.child import Orders, log, start_logging
from vsgl.protocol.config import EngineConfig
from vsgl.protocol.errors import EngineError
from vsgl.protocol.messages import Alive, Failed, NodeOrder, NodeReport, ToLauncher
from vsgl.protocol.transport import Inbox, Spoke


def follow(config: EngineConfig) -> None:
    """Returns when node 0 shuts down."""
    start_logging(config.log_level)
    check_flags(config)
    checkpoint = fetch(config.model)
    check_heads(config, checkpoint)
    folder = tempfile.mkdtemp(prefix="run-", dir=user_folder())
    follower = Follower(Orders(config, str(checkpoint), "", folder))
    try:
        follower.run()
    finally:
        end(follower.workers)
        shutil.rmtree(folder, ignore_errors=True)


class Follower:
    def __init__(self, orders: Orders) -> None:
        self.orders, config = orders, orders.config
        self.inbox = Inbox[ToLauncher](orders.address("launcher"), ToLauncher)
        self.leader = Spoke[NodeOrder, NodeReport](orders.node_address("launcher"), config.shared_key, NodeOrder)
        self.report = NodeReport(config.node_rank, identify(config, Path(orders.checkpoint)))
        self.workers: list[Child] = []

    def run(self) -> None:
        silent = 0.0
        log.info("waiting for node 0 at %s", self.orders.config.dist_init_addr)
        while True:
            started = time.monotonic()
            self.leader.send(self.report)
            time.sleep(POLL_SECONDS)
            for order in self.leader.drain():
                if order.refusal:
                    raise EngineError(f"node 0 says: {order.refusal}")
                if order.stop:
                    return
                silent = 0.0
                if order.epoch != self.report.epoch:
                    self._start(order)
            # If this process was itself suspended, nobody else is to blame for that time.
            elapsed = min(time.monotonic() - started, 2 * POLL_SECONDS)
            self._watch(elapsed)
            if silent <= LOST_SECONDS < silent + elapsed:
                log.warning("no answer from node 0: check its address, --node-rank and the shared key; still trying")
                self._end(f"node {self.report.node} lost touch with node 0")
            silent += elapsed

    def _start(self, order: NodeOrder) -> None:
        end(self.workers)
        self.workers, self.report = [], replace(self.report, epoch=order.epoch, fault=None, fatal=False)
        if order.epoch:
            orders, ranks = replace(self.orders, epoch=order.epoch, pages=order.pages), self.orders.config.local_ranks
            orders.core_folder.mkdir(exist_ok=True)
            log.info("starting ranks %d to %d", ranks[0], ranks[-1])
            self.workers += (Child("worker", replace(orders, rank=rank)) for rank in ranks)

    def _watch(self, elapsed: float) -> None:
        by_pid = {worker.info.pid: worker for worker in self.workers}
        messages = [(by_pid[message.pid], message) for message in self.inbox.drain() if message.pid in by_pid]
        for worker, message in messages:
            if isinstance(message, Alive):
                worker.hear(message)
        for worker in self.workers:
            if cause := worker.death() or worker.hang(elapsed):
                return self._end(f"on node {self.report.node}, {cause}")
        for worker, message in messages:
            if isinstance(message, Failed):
                return self._end(f"on node {self.report.node}, {worker} failed: {message.message}", fatal=True)

    def _end(self, fault: str, fatal: bool = False) -> None:
        if self.workers:
            log.warning("%s", fault)
            end(self.workers)
            self.workers, self.report = [], replace(self.report, fault=fault, fatal=fatal)
