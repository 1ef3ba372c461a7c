#!/usr/bin/env python3
"""Time vsgl and llama.cpp's server, one after the other, on the workloads of load.py.

    versus.py CHECKPOINT PEER [--bits 16|8|4] [--workloads single,batch,prefix,long]

PEER is make_peer.sh's folder. Keep the machine otherwise idle.
Prints one JSON line a workload; `ratio` above 1 means that vsgl is faster.
"""

import argparse
import json
import os
import time
from pathlib import Path

import load
from servers import LAUNCH, running

# The peer's fastest setting of those tried. Its slots do not share a prefix, so there one slot wins.
PEER_FLAGS = {
    "single": ["-np", "1", "-c", "8192"],
    "batch": ["-np", "16", "-c", "24576"],
    "prefix": ["-np", "1", "-c", "8192"],
    "long": ["-np", "1", "-c", "8192"],
}


def time_server(command: list[str], workload: str, seed: int) -> dict[str, float | str]:
    with running(command) as (port, _):
        load.warm_up(port)
        return load.measure(port, workload, seed)


def compare(checkpoint: Path, peer: Path, bits: int, workload: str) -> dict[str, float | str]:
    seed, threads = time.time_ns(), str(len(os.sched_getaffinity(0)))
    ours = [LAUNCH, "--model", str(checkpoint), *([] if bits == 16 else ["--quantization", f"int{bits}"])]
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
