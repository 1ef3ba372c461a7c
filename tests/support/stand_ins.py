"""A launcher whose children only sleep. They take real signals, and the test sends their messages for them."""

import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

from support.servers import wait_until
from vsgl import EngineState
from vsgl.launcher import starter
from vsgl.launcher.keeper import Keeper
from vsgl.launcher.pinning import UserFiles
from vsgl.launcher.supervisor import Supervisor
from vsgl.protocol.counts import Counts
from vsgl.protocol.messages import CacheSpec, ModelInfo
from vsgl.protocol.supervision import FrontendReport, Loaded
from vsgl.protocol.transport import Outbox
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import EngineConfig


def kv_pages(count):
    """The caches of a model that has only attention."""
    return (CacheSpec("attention", count),)


MODEL = ModelInfo("cpu", "cpu", threads=1, vocab_size=333, context_length=100, caches=kv_pages(9))


def use_sleepers(monkeypatch):
    def sleeper(_, **options):
        return subprocess.Popen(["sleep", "600"], **options)

    monkeypatch.setattr(starter, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": sleeper}))


def make_args(folder, checkpoint="", **settings):
    Path(folder).mkdir(exist_ok=True)
    return ChildArgs(EngineConfig(**settings), str(checkpoint), "", str(folder))


def say(args, message):
    outbox = Outbox(args.address("launcher"))
    outbox.send(message)
    outbox.socket.close(linger=30_000)


class Supervised(Supervisor):
    def __init__(self, args, resources):
        keeper = Keeper(resources)
        keeper.keep_folder(Path(args.run_folder))
        super().__init__(args, keeper, UserFiles(), starter.Starter())

    def pid(self, role, restarts=0):
        """Waits for that process of the engine core that follows so many restarts."""

        def found():
            status = self.status
            pids = {process.role: process.pid for process in status.processes}
            return status.restarts == restarts and "worker" in pids and pids[role]

        return wait_until(found)

    def kill(self, role, restarts=0):
        os.kill(self.pid(role, restarts), signal.SIGKILL)
        wait_until(lambda: self.status.restarts > restarts or self.error)

    def tell(self, state=EngineState.READY, open_requests=0, activity=0):
        pid = self.tokenizer.info.pid
        report = FrontendReport(state, open_requests, activity, Counts({"steps": time.time_ns()}), pid=pid)
        say(self.args, report)
        wait_until(lambda: self.report == report)

    def load(self, restarts=0):
        say(self.args, Loaded(MODEL, pid=self.pid("scheduler", restarts)))
        wait_until(lambda: self.status.scheduler)
        self.tell()
        assert self.wait_until_ready() == MODEL
