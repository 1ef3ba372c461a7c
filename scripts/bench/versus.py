#!/usr/bin/env python3
"""Time vsgl and llama.cpp's server, one after the other, on the workloads of load.py.

    versus.py CHECKPOINT PEER [--bits 16|8|4] [--workloads single,batch,prefix,long]

PEER is make_peer.sh's folder, and `vsgl-launch` must be on PATH. Keep the machine otherwise
idle. Prints one JSON line a workload; `ratio` above 1 means that vsgl is faster.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import load

# The peer's fastest setting of those tried. Its slots do not share a prefix, so there one slot wins.
PEER_FLAGS = {
    "single": ["-np", "1", "-c", "8192"],
    "batch": ["-np", "16", "-c", "24576"],
    "prefix": ["-np", "1", "-c", "8192"],
    "long": ["-np", "1", "-c", "8192"],
}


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


def time_server(command: list[str], workload: str, seed: int) -> dict[str, float | str]:
    with running(command) as (port, _):
        load.warm_up(port)
        return load.measure(port, workload, seed)


def compare(checkpoint: Path, peer: Path, bits: int, workload: str) -> dict[str, float | str]:
    seed, threads = time.time_ns(), str(len(os.sched_getaffinity(0)))
    ours = ["vsgl-launch", "--model", str(checkpoint), *([] if bits == 16 else ["--quantization", f"int{bits}"])]
    theirs = [str(peer / "llama-server"), "-m", str(peer / f"{bits}.gguf"), "-t", threads, *PEER_FLAGS[workload]]
    vsgl, llama = (float(time_server(command, workload, seed)["seconds"]) for command in (ours, theirs))
    return {
        "name": f"{bits} bits",
        "workload": workload,
        "vsgl_s": vsgl,
        "llama_cpp_s": llama,
        "ratio": round(llama / vsgl, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--bits", type=int, choices=[16, 8, 4], default=16)
    parser.add_argument("--workloads", default=",".join(load.WORKLOADS))
    args = parser.parse_args()
    for name in args.workloads.split(","):
        print(json.dumps(compare(args.checkpoint, args.peer, args.bits, name)), flush=True)
