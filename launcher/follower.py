"""With several hosts: the launcher of a node other than 0. It runs only workers, and starts and ends them as told."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from vsgl.launcher.adapters import find_served_model
from vsgl.launcher.child_process import ChildProcess, terminate
from vsgl.launcher.identity import identify
from vsgl.launcher.keeper import Keeper
from vsgl.launcher.leader import LOST_SECONDS
from vsgl.launcher.pinning import pin_checkpoints
from vsgl.launcher.preflight import check_disk_cache, check_parallelism
from vsgl.launcher.starter import Starter
from vsgl.launcher.watchdog import POLL_SECONDS, Watchdog
from vsgl.protocol.errors import EngineError
from vsgl.protocol.supervision import NodeCommand, NodeReport
from vsgl.protocol.transport import Spoke
from vsgl.runtime import log, start_logging
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import EngineConfig


def follow(config: EngineConfig) -> None:
    """Run this node's workers until node 0 shuts down."""
    start_logging(config.log_level)
    check_parallelism(config)
    check_disk_cache(config)
    with ExitStack() as resources:
        starter = resources.enter_context(closing(Starter()))
        starter.preload(config)
        served = find_served_model(config)
        keeper = Keeper(resources)
        folder = str(served.checkpoint.folder)
        args = ChildArgs(served.config, folder, "", keeper.make_run_folder(), adapters=served.adapters)
        follower = Follower(args, keeper, starter)
        follower.args = pin_checkpoints(args, resources)
        keeper.keep_contents(Path(args.run_folder))
        resources.callback(lambda: terminate(follower.workers))
        follower.run()


class Follower:
    def __init__(self, args: ChildArgs, keeper: Keeper, starter: Starter) -> None:
        self.args = args
        self.keeper = keeper
        self.starter = starter
        self.report = NodeReport(args.config.node_rank, identify(args))
        self.watchdog = Watchdog(args)
        self.leader = Spoke[NodeCommand, NodeReport](args.node_address("launcher"), args.config.shared_key, NodeCommand)
        self.workers: list[ChildProcess] = []

    def run(self) -> None:
        node = self.report.node
        silent_seconds = 0.0
        leader_lost = False
        log.info("waiting for node 0 at %s", self.args.config.dist_init_addr)
        while True:
            self.leader.send(self.report)
            time.sleep(POLL_SECONDS)
            self.keeper.try_to_restore()
            self.watchdog.listen(self.workers, 0)
            for command in self.leader.drain():
                if command.refusal:
                    raise EngineError(f"node 0 says: {command.refusal}")
                if command.stop:
                    return
                silent_seconds = 0.0
                leader_lost = False
                # Node 0 repeats its command, so one that comes while the fork server is importing can be passed over.
                if command.engine_core_id != self.report.engine_core_id and self.starter.is_ready():
                    self._replace_workers(command)
            if fault := self.watchdog.find_fault(self.workers):
                self._end_workers(f"on node {node}, {fault.cause}", fatal=bool(fault.error))
            silent_seconds += self.watchdog.elapsed
            if silent_seconds > LOST_SECONDS and not leader_lost:
                leader_lost = True
                self._end_workers(f"node {node} has no answer from node 0")
                log.warning("check node 0's address, --node-rank and the shared key; still trying")

    def _replace_workers(self, command: NodeCommand) -> None:
        terminate(self.workers)
        self.workers = []
        self.report = replace(self.report, engine_core_id=command.engine_core_id, fault=None, fatal=False)
        if command.engine_core_id:
            self.keeper.restore()
            args = replace(self.args, engine_core_id=command.engine_core_id, pages=command.pages)
            ranks = args.config.local_ranks
            log.info("starting ranks %d to %d", ranks[0], ranks[-1])
            for rank in ranks:
                self.workers.append(ChildProcess("worker", replace(args, rank=rank), self.starter))

    def _end_workers(self, fault: str, fatal: bool = False) -> None:
        log.warning("%s", fault)
        self.report = replace(self.report, fault=fault, fatal=fatal)
        self.leader.send(self.report)  # Node 0 is told first, since large workers take time to end.
        terminate(self.workers)
        self.workers = []
