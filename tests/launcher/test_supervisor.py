"""What the supervisor decides, in orders of events that real processes give only by chance."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import is_gone, wait_until
from support.stand_ins import make_args, say, use_sleepers
from vsgl import EngineError, EngineState, ModelLoadError
from vsgl.launcher import child_process, starter, supervisor
from vsgl.launcher.child_process import ChildProcess, terminate
from vsgl.launcher.starter import Starter
from vsgl.launcher.watchdog import Watchdog
from vsgl.protocol.supervision import Failed, Heartbeat
from vsgl.runtime import host


def test_an_error_ends_the_first_start_but_later_restarts_the_engine_core(supervise):
    first = supervise()
    say(first.args, Failed("no such tensor", pid=first.pid("worker")))
    with pytest.raises(ModelLoadError, match=r"^no such tensor$"):
        first.wait_until_ready()
    first.stop(0)

    second = supervise()
    second.load()
    say(second.args, Failed("bad luck", pid=second.pid("worker")))
    second.load(restarts=1)
    assert (second.status.state, second.status.last_error) == (EngineState.READY, "worker 0 failed: bad luck")


def test_a_death_is_named_before_the_error_that_it_causes_and_old_words_are_ignored(monkeypatch, run_folder):
    use_sleepers(monkeypatch)
    watchdog = Watchdog(args := make_args(run_folder))
    complains, dies = both = [ChildProcess("worker", args, Starter()), ChildProcess("scheduler", args, Starter())]
    watchdog._error_delay = 600
    say(args, Failed("from an earlier engine core", pid=os.getpid()))
    say(args, Failed("a peer has gone", pid=complains.info.pid))
    wait_until(lambda: watchdog.listen(both, 0.1) or complains.error)
    assert watchdog.find_fault(both) is None and (complains.error, dies.error) == ("a peer has gone", "")
    terminate([dies])
    watchdog._error_delay = 0
    assert watchdog.find_fault(both).child is dies and dies.memory()[0] == 0 < complains.memory()[0]
    terminate(both)
    watchdog.inbox.close()


def test_a_child_that_falls_silent_is_replaced(supervise):
    engine = supervise(watchdog_timeout=0.01)
    say(engine.args, Heartbeat(0, pid=(worker := engine.pid("worker"))))
    assert engine.pid("worker", restarts=1) != worker and is_gone(worker)
    assert "worker 0 hung" in engine.status.last_error


def test_a_child_that_ignores_sigterm_is_killed(monkeypatch, run_folder):
    use_sleepers(monkeypatch)
    monkeypatch.setattr(child_process, "TERMINATE_SECONDS", 0.01)
    usual = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = ChildProcess("worker", make_args(run_folder), Starter())
    signal.signal(signal.SIGTERM, usual)
    terminate([child])
    assert child.process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("forgiven_by", ["progress", "time"])
def test_only_restarts_in_a_row_count(supervise, monkeypatch, forgiven_by):
    monkeypatch.setattr(supervisor, "STABLE_SECONDS", 0 if forgiven_by == "time" else 600)
    engine = supervise()
    for restarts in range(3):
        engine.load(restarts)
        engine.tell(activity=forgiven_by == "progress")
        engine.kill("worker", restarts)
    assert engine.error is None


def test_once_it_has_given_up_it_starts_nothing(supervise):
    engine = supervise()
    engine.load()
    for restarts in range(3):
        engine.kill("worker", restarts)
    wait_until(lambda: engine.status.state is EngineState.ERROR)
    assert "gave up after 2 restarts" in str(engine.error) and not isinstance(engine.error, ModelLoadError)
    (tokenizer,) = engine.status.processes
    os.kill(tokenizer.pid, signal.SIGKILL)
    wait_until(lambda: not engine.status.processes)
    assert (engine.status.state, engine.status.restarts) == (EngineState.ERROR, 2)


def test_processes_that_cannot_start_are_tried_a_few_times(supervise, monkeypatch):
    def refuse(*_, **__):
        raise BlockingIOError("no more processes")

    monkeypatch.setattr(starter.subprocess, "Popen", refuse)
    with pytest.raises(ModelLoadError, match=r"2 restarts.*could not start: no more processes"):
        supervise().wait_until_ready()


def test_a_bug_in_the_supervisor_leaves_no_child_and_no_wait(supervise):
    engine = supervise()
    worker = engine.pid("worker")
    engine.tokenizer.check_exit = lambda: 1 / 0
    with pytest.raises(EngineError, match="supervisor failed: ZeroDivisionError"):
        engine.wait_until_ready()
    assert is_gone(worker)


def test_memory_that_cannot_be_read_harms_nothing(supervise, monkeypatch):
    def no_descriptors(*_):
        raise OSError("too many open files")

    monkeypatch.setattr(supervisor, "poll_memory", no_descriptors)
    engine = supervise()
    engine.load()
    assert engine.status.memory.resident_mb == 0


@pytest.mark.parametrize("timeout", [60, math.inf])
def test_a_drain_waits_for_open_requests_even_through_a_restart(supervise, timeout):
    engine = supervise()
    engine.load()
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(engine.stop, timeout)
        wait_until(lambda: engine.status.state is EngineState.DRAINING)
        engine.tell(EngineState.DRAINING, open_requests=1)
        engine.kill("scheduler")
        engine.load(restarts=1)
        assert engine.status.state is EngineState.DRAINING and not stopping.done()
        engine.tell(EngineState.DRAINING, open_requests=0)
        stopping.result(30)
    assert engine.status.state is EngineState.SHUTDOWN


def test_its_own_thread_can_stop_it(supervise):
    """As when the garbage collector runs there, and finds a dropped Engine."""
    engine = supervise()
    worker = engine.pid("worker")
    engine.tokenizer.check_exit = lambda: engine.stop(0)
    wait_until(lambda: is_gone(worker))
    assert engine.status.state is EngineState.SHUTDOWN


def test_only_children_that_were_loading_when_the_files_went_are_started_again(supervise):
    engine = supervise()

    def remove_files():
        (folder := engine.args.engine_core_folder).rmdir()
        wait_until(lambda: folder.exists() or folder != engine.args.engine_core_folder)

    first = engine.pid("tokenizer")
    remove_files()
    second = engine.pid("tokenizer", restarts=1)
    assert second != first and "removed while it loaded" in engine.status.last_error
    engine.tell(EngineState.LOADING)
    remove_files()
    assert engine.pid("tokenizer", restarts=2) == second
    engine.load(restarts=2)
    remove_files()
    engine.tell()
    assert engine.status.restarts == 2


def test_no_child_starts_from_a_folder_that_others_can_write_in(supervise, monkeypatch, tmp_path):
    engine = supervise()
    engine.load()
    (stranger := tmp_path / f"vsgl-{os.getuid()}").mkdir()
    stranger.chmod(0o777)
    monkeypatch.setattr(host, "TMP", tmp_path)
    engine.tell()
    assert engine.status.restarts == 0
    engine.kill("worker")
    assert "only you can open" in str(wait_until(lambda: engine.error))


def test_the_wait_for_the_first_start_can_be_cancelled(supervise):
    with pytest.raises(EngineError, match="stopped while the model was loading"):
        supervise().wait_until_ready(lambda: True)
