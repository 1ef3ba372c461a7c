"""What a child leaves in the log when it ends."""

import signal
import subprocess
import sys
import tempfile

from support.stand_ins import make_args

CHILD = """
import os, signal, numba, tqdm
def serve(args, supervisor):
    numba.set_num_threads(1)
    tqdm.tqdm(disable=True)
    os.kill(os.getpid(), signal.SIGTERM)
"""
# This is Python 3.14's default start method.
FORKSERVER = "import multiprocessing; multiprocessing.set_start_method('forkserver'); "
BOOTSTRAP = "import runpy; runpy.run_module('vsgl.runtime.bootstrap', run_name='__main__')"


def test_a_child_that_a_signal_ends_leaks_no_semaphore(tmp_path):
    (tmp_path / "locking.py").write_text(CHILD)

    def stderr_of(program, *arguments):
        command = [sys.executable, "-c", FORKSERVER + program, *arguments]
        with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
            text = child.stderr.read()
            assert child.wait() == -signal.SIGTERM, text
        return text

    assert "leaked semaphore" in stderr_of("import locking; locking.serve(None, None)")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        assert stderr_of(BOOTSTRAP, "locking", make_args(folder).to_json()) == ""
