import os
import subprocess
import sys
import termios

import pytest

from vsgl.launcher import log_relay
from vsgl.launcher.log_relay import LogRelay
from vsgl.runtime.log_writer import LogWriter

CHILD = """
import os
os.write(1, b"a library's line\\n" * 20_000)
print("columns:", os.isatty(2) and os.get_terminal_size(2).columns)
"""


@pytest.mark.parametrize("terminal", [False, True])
def test_a_child_never_waits_for_the_log_and_sees_a_terminal_if_that_is_one(monkeypatch, terminal):
    theirs, ours = os.openpty() if terminal else os.pipe()
    if terminal:
        termios.tcsetwinsize(ours, (24, 77))
    monkeypatch.setattr(log_relay, "log_output", LogWriter(ours))
    relay = LogRelay()
    with relay.open() as output:
        subprocess.run([sys.executable, "-c", CHILD], stdout=output, stderr=output, timeout=60, check=True)
    relay.finish()
    with open(theirs, "rb") as reader:
        assert next(line for line in reader if b"columns" in line).split()[-1] == (b"77" if terminal else b"False")
    os.close(ours)
