"""The log goes to a pipe that is full, and that nobody reads."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from support.servers import LAUNCH, wait_until
from vsgl import Client, EngineUnavailableError, SamplingParams

ONE = SamplingParams(max_tokens=1)
NOISY_POLICY = """
import os, warnings
class Noisy:
    def order(self, waiting, running):
        os.write(1, b"from a library\\n" * 5000)
        warnings.warn(os.urandom(8).hex())
        return waiting
"""
PROGRAM = """
import os, signal, socket, sys, vsgl
with vsgl.Engine(sys.argv[1], port=0, threads=1) as engine:
    with socket.create_connection(("127.0.0.1", engine.port)) as connection:
        connection.sendall(b"uvicorn warns of this\\r\\n\\r\\n")
        assert b" 400 " in connection.recv(100)
    os.kill(engine.get_health().processes[-1].pid, signal.SIGKILL)
    print(engine.generate("hello", vsgl.SamplingParams(max_tokens=1)).finished)
"""


@pytest.fixture
def full_pipe():
    theirs, ours = os.pipe()
    os.set_blocking(ours, False)
    with suppress(BlockingIOError):
        while True:
            os.write(ours, b"\n" * 512)
    os.set_blocking(ours, True)
    with open(theirs, "rb") as reader, open(ours, "wb") as writer:
        yield reader, writer


@pytest.mark.slow
def test_a_server_serves_recovers_and_stops_and_says_how_much_it_dropped(tiny, tmp_path, unused_port, full_pipe):
    reader, writer = full_pipe
    (tmp_path / "noisy.py").write_text(NOISY_POLICY)
    flags = ["--port", str(unused_port), "--threads", "1", "--schedule-policy", f"{tmp_path}/noisy.py:Noisy"]
    server = subprocess.Popen([LAUNCH, tiny, *flags], stdout=writer, stderr=writer)
    try:
        with Client(port=unused_port) as client:

            def answers():
                with suppress(EngineUnavailableError):
                    return client.generate("hello", ONE, timeout=120).finished

            wait_until(answers, 200)
            with socket.create_connection(("127.0.0.1", unused_port), timeout=60) as connection:
                connection.sendall(b"uvicorn warns of this\r\n\r\n")
                assert b" 400 " in connection.recv(100)
            os.kill(client.get_health().processes[-1].pid, signal.SIGKILL)
            assert all(answers() for _ in range(70)) and client.get_stats().restarts == 1  # Over 4 MB of output.
            assert any(b"lines of the log were dropped" in line for line in reader)
            assert all(answers() for _ in range(3))  # The pipe is full again.
        server.terminate()
        assert server.wait(60) == 0
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
def test_a_program_with_an_engine_runs_to_its_end(tiny, full_pipe):
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, tiny], stderr=full_pipe[1], timeout=200) == b"True\n"


def test_a_start_that_fails_still_exits(full_pipe):
    assert subprocess.run([LAUNCH, "./gone", "--port", "0"], stderr=full_pipe[1], timeout=120).returncode == 1
