"""Starting a server for a benchmark, and stopping it afterwards."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

LAUNCH = str(Path(sys.executable).with_name("vsgl-launch"))
# A model with random weights repeats itself, so its drafts would be accepted and a timing would mean nothing.
NO_DRAFTS = ["--speculative-tokens", "0"]
LAUNCH_PLAIN = [LAUNCH, *NO_DRAFTS]


@contextmanager
def running(command: list[str]) -> Iterator[tuple[int, int]]:
    """Start a server, and give its port and pid once it is healthy."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
        try:
            while server.poll() is None:
                try:
                    urlopen(f"http://127.0.0.1:{port}/health", timeout=5)
                except OSError:
                    time.sleep(0.1)
                    continue
                yield port, server.pid
                return
            log.seek(0)
            raise SystemExit(f"{command[0]} did not start: {log.read()[-500:]}")
        finally:
            server.terminate()
            server.wait()
