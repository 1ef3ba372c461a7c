"""The real fork server, with a small module in the place of the worker's."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import pytest

from support.servers import is_gone, wait_until
from support.stand_ins import make_args
from vsgl.launcher import starter
from vsgl.launcher.child_process import ChildProcess, terminate
from vsgl.launcher.starter import Starter
from vsgl.runtime.child import FIRST_PINNED_DESCRIPTOR

pytestmark = pytest.mark.skipif(not starter.CAN_FORK, reason="needs the fork server")

WORKER = """
import json, os, pathlib, sys, threading, time
IMPORTED_BY = os.getpid()
{at_import}
def serve(args, supervisor):
    seen = dict(imported_by=IMPORTED_BY, pinned=[os.pread(one, 9, 0).decode() for one in args.descriptors])
    print("the worker prints", file=sys.stderr, flush=True)
    pathlib.Path(args.run_folder, str(os.getpid())).write_text(json.dumps(seen))
    time.sleep(600)
"""
LAUNCHER = """
import os, socket, sys, time
from vsgl.launcher import starter
from vsgl.runtime.child import ChildArgs
starter.MODULES["worker"] = "small_worker"
socket.setdefaulttimeout(60)
args, own = ChildArgs.from_json(sys.argv[1]), starter.Starter()
own.preload(args.config)
while not own.is_ready():
    time.sleep(0.01)
worker = own.start("worker", args, 2)
if os.fork():  # The fork keeps every socket to the children open.
    print(worker.pid, flush=True)
sys.stdin.read()
"""


class Workers:
    def __init__(self, args, held):
        self.args, self.held = args, held
        self.starter = held.enter_context(closing(Starter()))
        before = psutil.Process().children()
        self.starter.preload(args.config)
        (self.server,) = set(psutil.Process().children()) - set(before)

    def start(self, **changes):
        wait_until(self.starter.is_ready)
        child = ChildProcess("worker", replace(self.args, **changes), self.starter)
        self.held.callback(terminate, [child])
        return child

    def seen_by(self, child):
        path = self.args.engine_core_folder.with_name(str(child.info.pid))
        return json.loads(wait_until(lambda: path.exists() and path.read_text()))


@pytest.fixture
def write_worker(monkeypatch, tmp_path):
    monkeypatch.setitem(starter.MODULES, "worker", "small_worker")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda at_import="": (tmp_path / "small_worker.py").write_text(WORKER.format(at_import=at_import))


@pytest.fixture
def preload(write_worker, run_folder):
    with ExitStack() as held:
        yield lambda at_import="": write_worker(at_import) and Workers(make_args(run_folder), held)


def test_workers_import_nothing_and_are_otherwise_like_spawned_children(preload, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    workers = preload("import numpy")
    numbers = (FIRST_PINNED_DESCRIPTOR + 700, FIRST_PINNED_DESCRIPTOR + 701)
    for number in numbers:
        (path := tmp_path / str(number)).write_text(str(number))
        with path.open() as file:
            workers.held.callback(os.close, os.dup2(file.fileno(), number))
    first, second = workers.start(), workers.start(rank=1, descriptors=numbers)
    assert workers.seen_by(first)["imported_by"] == workers.server.pid
    assert workers.seen_by(second) == {"imported_by": workers.server.pid, "pinned": list(map(str, numbers))}
    assert psutil.Process(second.info.pid).name() == "vsgl-worker-1" and os.getpgid(first.info.pid) == first.info.pid

    workers.server.suspend()
    os.kill(first.info.pid, signal.SIGKILL)
    assert wait_until(first.check_exit) == "worker 0 was ended by a signal (Killed)" and second.check_exit() is None
    assert not psutil.pid_exists(first.info.pid)
    assert workers.seen_by(workers.start())["imported_by"] == workers.server.pid
    assert capfd.readouterr().err == "the worker prints\n" * 3


def test_a_worker_whose_line_has_the_number_of_a_pinned_file_still_gets_that_file(preload, tmp_path):
    number = FIRST_PINNED_DESCRIPTOR + 700
    workers = preload(f"while os.open('/', os.O_RDONLY) < {number - 4}: pass")  # The server itself opens three more.
    (path := tmp_path / "weights").write_text("weights")
    with path.open() as file:
        workers.held.callback(os.close, os.dup2(file.fileno(), number))
    assert workers.seen_by(workers.start(descriptors=(number,)))["pinned"] == ["weights"]


def test_a_worker_that_cannot_be_given_its_files_is_ended(preload):
    child = preload().start(descriptors=(FIRST_PINNED_DESCRIPTOR + 703,))  # This one is not open.
    assert wait_until(child.check_exit) and wait_until(lambda: is_gone(child.info.pid))


def test_a_worker_outlives_the_fork_server_and_the_next_is_spawned(preload):
    workers = preload()
    workers.seen_by(forked := workers.start())
    workers.server.kill()
    wait_until(lambda: is_gone(workers.server.pid))
    spawned = workers.start()
    assert workers.seen_by(spawned)["imported_by"] == spawned.info.pid
    assert forked.check_exit() is None and not is_gone(forked.info.pid)
    terminate([forked])
    assert wait_until(lambda: is_gone(forked.info.pid)) and "exited with 255" in forked.check_exit()


@pytest.mark.parametrize(
    "at_import",
    [
        "assert 'fork_server' not in sys.orig_argv[3]",
        "threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
    ],
)
def test_workers_are_spawned_if_the_imports_fail_or_start_a_thread(preload, at_import):
    workers = preload(at_import)
    child = workers.start()
    assert workers.seen_by(child)["imported_by"] == child.info.pid and is_gone(workers.server.pid)


def test_a_fork_server_that_is_still_importing_is_not_waited_for(preload):
    workers = preload("time.sleep(600)")
    assert not workers.starter.is_ready()
    workers.starter.close()
    assert is_gone(workers.server.pid)


def test_nothing_outlives_a_launcher_whose_fork_keeps_its_sockets_open(write_worker, run_folder):
    write_worker()
    args = make_args(f"{run_folder}/run")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", "-c", LAUNCHER, args.to_json()], **pipes) as launcher:
        worker = psutil.Process(int(launcher.stdout.readline()))
        pids = [worker.pid, worker.ppid()]
        # A file that the worker made while it was removing the folder would keep the folder there.
        wait_until(lambda: os.path.exists(f"{args.run_folder}/{worker.pid}"))
        launcher.kill()
        launcher.wait()
        wait_until(lambda: all(map(is_gone, pids)))
    assert not os.path.exists(args.run_folder)
