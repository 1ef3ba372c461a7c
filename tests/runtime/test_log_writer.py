"""The log's queue, in front of pipes that are read late, or never."""

import io
import logging
import os
import re
import threading

import pytest

from support.servers import wait_until
from vsgl import runtime
from vsgl.runtime import log, log_writer, start_logging
from vsgl.runtime.log_writer import LogStream, LogWriter

LINES = [b"line %06d\n" % number for number in range(30_000)]


@pytest.fixture
def pipe():
    theirs, ours = os.pipe()
    with open(theirs, "rb") as reader:
        yield reader, LogWriter(ours)
    os.close(ours)


def read_through(reader, last):
    return [*iter(reader.readline, last), last]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_burst_loses_nothing(pipe, monkeypatch, blocking):
    monkeypatch.setattr(log_writer, "STALL_SECONDS", 600)
    reader, writer = pipe
    os.set_blocking(writer.descriptor, blocking)
    for line in LINES:
        writer.put(line)
    assert read_through(reader, LINES[-1]) == LINES


def test_for_a_reader_that_has_stopped_the_oldest_lines_are_dropped_and_counted(pipe, monkeypatch):
    monkeypatch.setattr(log_writer, "STALL_SECONDS", 0.01)
    monkeypatch.setattr(log_writer, "FLUSH_SECONDS", 600)
    reader, writer = pipe
    for line in LINES[:-1]:
        writer.put(line)
    writer.flush()
    writer.put(LINES[-1])
    lines = read_through(reader, LINES[-1])
    kept = [line for line in lines if line.startswith(b"line")]
    counts = re.findall(rb"WARNING ([\d,]+) lines of the log were dropped", b"".join(lines))
    assert counts and kept == sorted(kept)
    assert len(kept) + sum(int(count.replace(b",", b"")) for count in counts) == len(LINES)


def test_a_reader_that_has_gone_harms_nothing(pipe):
    reader, writer = pipe
    reader.close()
    writer.put(b"lost\n")
    writer.flush()
    assert writer._thread.is_alive()


def test_a_stream_tells_a_progress_bar_what_it_writes_to(pipe):
    reader, writer = pipe
    stream = io.TextIOWrapper(io.BufferedWriter(LogStream(writer)), line_buffering=True)
    print("hello", file=stream)
    assert (reader.readline(), stream.isatty(), stream.fileno()) == (b"hello\n", False, writer.descriptor)


def test_our_threads_do_not_wait_for_the_programs_own_handler(pipe, monkeypatch):
    monkeypatch.setattr(log_writer, "BURST_BYTES", 20)
    monkeypatch.setattr(runtime, "log_output", pipe[1])
    entered, unblocked, heard = threading.Event(), threading.Event(), []

    class Blocked(logging.Handler):
        def emit(self, record):
            entered.set()
            unblocked.wait()
            heard.append(record.getMessage())
            raise RuntimeError("and it is broken too")

    def loop():
        log.warning("first")
        entered.wait()
        for number in range(10):
            logging.getLogger("uvicorn.error").warning("number %d", number)

    start_logging("info")
    monkeypatch.setattr(logging.root, "handlers", [Blocked()])
    (thread := threading.Thread(target=loop, name="vsgl-loop")).start()
    thread.join()
    unblocked.set()
    wait_until(lambda: "number 9" in heard)
    assert heard == ["first", "8 lines of the log were dropped, since nothing was reading it", "number 8", "number 9"]
