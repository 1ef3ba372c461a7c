import tempfile
from contextlib import ExitStack

import pytest

from support.stand_ins import Supervised, make_args, use_sleepers
from vsgl.launcher import supervisor


@pytest.fixture
def run_folder():
    """A short one, for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder


@pytest.fixture
def supervise(monkeypatch, run_folder):
    use_sleepers(monkeypatch)
    monkeypatch.setattr(supervisor, "BACKOFF_SECONDS", (0, 0))
    monkeypatch.setattr(supervisor, "GOODBYE_SECONDS", 0)
    with ExitStack() as held:

        def start(checkpoint="", **settings):
            started = Supervised(make_args(run_folder, checkpoint, **settings), held)
            held.callback(started.stop, 0)
            return started

        yield start
