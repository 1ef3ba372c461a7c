#!/usr/bin/env python3
"""Time vsgl, llama.cpp's server and OpenVINO GenAI, one after the other, on the workloads of load.py.

    versus.py CHECKPOINT PEER [--weights 16|8|4|Q4_K_M] [--workloads single,batch,prefix,long] [--no-openvino]

PEER is make_peer.sh's folder, where the peers' copies of the checkpoint are made on first use. With a GGUF type
for --weights, vsgl and llama.cpp serve the same file. Keep the machine otherwise idle. Prints one JSON line a workload.
A `ratio` above 1 means that vsgl is faster than every peer.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import floors
import load
from servers import LAUNCH_PLAIN, running

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import QUANTIZED_BYTES, count_parameters

# llama.cpp's fastest setting of those tried. Its slots do not share a prefix, so there one slot wins.
SLOTS = {"single": 1, "batch": 16, "prefix": 1, "long": 1}
GGUF_TYPES = {"16": "BF16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "F16", "8": "Q8_0", "4": "Q4_0"}
# OpenVINO's int4 took about twice as long as its int8, so its int8 stands against our int4 too.
OPENVINO_TYPES = {"16": "fp16", "8": "int8", "4": "int8"}
BYTES_A_WEIGHT = {"16": 2, "8": QUANTIZED_BYTES["int8"], "4": QUANTIZED_BYTES["int4"]}


def convert(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)
    os.sync()  # Otherwise the disk would be written during the timing.


def gguf_file(checkpoint: Path, peer: Path, kind: str) -> Path:
    file = peer / f"{checkpoint.name}-{kind}.gguf"
    if not file.exists():
        wide = peer / "wide.gguf"
        converter = (peer / "openvino/bin/python", peer / "llama.cpp/convert_hf_to_gguf.py")
        convert(*converter, checkpoint, "--outtype", "bf16", "--outfile", wide)
        convert(peer / "llama-quantize", wide, file, kind)
        wide.unlink()
    return file


def time_server(command: list[str], workload: str, seed: int) -> float:
    with running(command) as (port, _):
        load.warm_up(port)
        return float(load.measure(port, workload, seed)["seconds"])


def time_openvino(checkpoint: Path, peer: Path, kind: str, workload: str, seed: int) -> float:
    programs = peer / "openvino/bin"
    exported = peer / f"{checkpoint.name}-openvino-{kind}"
    if not (exported / "openvino_model.bin").exists():
        options = ("--task", "text-generation-with-past", "--weight-format", kind)
        convert(programs / "optimum-cli", "export", "openvino", "-m", checkpoint, *options, exported)
    script = Path(__file__).with_name("time_openvino.py")
    return float(subprocess.check_output([programs / "python", script, exported, workload, str(seed)]))


def compare(checkpoint: Path, peer: Path, weights: str, workload: str, openvino: bool) -> dict[str, float | str]:
    seed = time.time_ns()
    threads = len(os.sched_getaffinity(0))
    file = gguf_file(checkpoint, peer, GGUF_TYPES.get(weights, weights))
    ours = [*LAUNCH_PLAIN, "--model", str(checkpoint if weights in GGUF_TYPES else file)]
    if weights in ("8", "4"):
        ours += ["--quantization", f"int{weights}"]
    llama = [peer / "llama-server", "-m", file, "-t", threads, "-np", SLOTS[workload], "-c", 8192]

    weight_bytes = BYTES_A_WEIGHT.get(weights) or file.stat().st_size / count_parameters(Checkpoint(file).spec)
    floor = floors.seconds(checkpoint, weight_bytes, load.WORKLOADS[workload], floors.measure_limits())
    vsgl = time_server(ours, workload, seed)
    peers = {"llama_cpp_s": time_server(list(map(str, llama)), workload, seed)}
    if openvino and weights in OPENVINO_TYPES:
        peers["openvino_s"] = time_openvino(checkpoint, peer, OPENVINO_TYPES[weights], workload, seed)
    figures = {"ratio": round(min(peers.values()) / vsgl, 2), "share_of_floor": round(floor / vsgl, 2)}
    name = f"{weights} bits" if weights in GGUF_TYPES else weights
    return {"name": name, "workload": workload, "vsgl_s": vsgl, **peers, **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--weights", default="16")
    parser.add_argument("--workloads", default=",".join(load.WORKLOADS))
    parser.add_argument("--no-openvino", action="store_true", help="for shapes that it has not been tried on")
    args = parser.parse_args()
    for name in args.workloads.split(","):
        print(json.dumps(compare(args.checkpoint, args.peer, args.weights, name, not args.no_openvino)), flush=True)
