#!/usr/bin/env python3
"""Time vsgl and its peers, one after the other, on the workloads of load.py.

    versus.py MODEL PEER [--weights 16|8|4|Q4_K_M] [--workloads single,medium,long,agent] [--rounds 3]
                         [--peers llama,ik,openvino] [--ik-server PATH] [--earlier PATH] [--kv-cache-dtype int8]

MODEL is a checkpoint folder, or a GGUF file that all the servers then share. PEER is make_peer.sh's folder, where the
peers' copies of a checkpoint are made on first use. With a GGUF type for --weights, vsgl serves the peers' file too.
Keep the machine otherwise idle. Prints one JSON line a workload, which plot.py can draw. `ratio` is the fastest peer's
time over vsgl's, and `gain` is the earlier vsgl's time over this one's.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import floors
import load
from ceilings import Ceilings
from servers import LAUNCH, NO_DRAFTS, running

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.runtime.config import EngineConfig

PEERS = ("llama", "ik", "openvino")
GGUF_TYPES = {"16": "BF16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "F16", "8": "Q8_0", "4": "Q4_0"}
# OpenVINO's int4 took about twice as long as its int8, so its int8 stands against our int4 too.
OPENVINO_TYPES = {"16": "fp16", "8": "int8", "4": "int8"}
QUANTIZATIONS = {"8": "int8", "4": "int4"}


def convert(*command: str | Path) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr[-1000:]}")
    os.sync()  # Otherwise the disk would be written during the timing.


def gguf_file(args: argparse.Namespace) -> Path:
    """The file that llama.cpp and ik_llama.cpp serve. A file gets its name only once it is whole."""
    if not args.model.is_dir():
        return args.model
    kind = GGUF_TYPES.get(args.weights, args.weights)
    file = args.peer / f"{args.model.name}-{kind}.gguf"
    if not file.exists():
        wide = args.peer / "wide.gguf"
        unfinished = args.peer / "unfinished.gguf"
        converter = (args.peer / "openvino/bin/python", args.peer / "llama.cpp/convert_hf_to_gguf.py")
        convert(*converter, args.model, "--outtype", "bf16", "--outfile", wide)
        convert(args.peer / "llama-quantize", wide, unfinished, kind)
        wide.unlink()
        unfinished.rename(file)
    return file


def our_model(args: argparse.Namespace) -> Path:
    return args.model if args.weights in GGUF_TYPES else gguf_file(args)


def server_commands(args: argparse.Namespace, workload: str) -> dict[str, list[Any]]:
    ours = ["--model", our_model(args), *NO_DRAFTS]
    if args.weights in QUANTIZATIONS:
        ours += ["--quantization", QUANTIZATIONS[args.weights]]
    commands = {"vsgl": [LAUNCH, *ours, "--kv-cache-dtype", args.kv_cache_dtype]}
    if args.earlier:  # With this PYTHONPATH, it might import this version's modules.
        commands["earlier"] = ["env", "-u", "PYTHONPATH", args.earlier, *ours]
    # These are the peers' fastest settings of those tried. Their slots do not share a prefix, so there one slot wins.
    slots = 16 if workload == "batch" else 1
    context = 12288 if workload == "agent" else 8192
    theirs = ["-t", len(os.sched_getaffinity(0)), "-np", slots, "-c", context]
    if "llama" in args.peers:
        commands["llama"] = [args.peer / "llama-server", "-m", gguf_file(args), *theirs]
    if "ik" in args.peers:  # -rtr interleaves the weights' rows as they load.
        commands["ik"] = [args.ik_server, "-m", gguf_file(args), *theirs, "-rtr", "--log-disable"]
    return commands


def time_server(command: list[Any], workload: str, seed: int) -> tuple[float, float]:
    """The seconds until a first short answer, and those of the workload."""
    start = time.perf_counter()
    with running(list(map(str, command))) as (port, _):
        load.warm_up(port)  # A server that maps its file has read it only once it has answered.
        return round(time.perf_counter() - start, 1), float(load.measure(port, workload, seed)["seconds"])


def time_openvino(checkpoint: Path, peer: Path, kind: str, workload: str, seed: int) -> float:
    programs = peer / "openvino/bin"
    exported = peer / f"{checkpoint.name}-openvino-{kind}"
    if not (exported / "openvino_model.bin").exists():
        options = ("--task", "text-generation-with-past", "--weight-format", kind)
        convert(programs / "optimum-cli", "export", "openvino", "-m", checkpoint, *options, exported)
    script = Path(__file__).with_name("time_openvino.py")
    return float(subprocess.check_output([programs / "python", script, exported, workload, str(seed)]))


def compare(args: argparse.Namespace, workload: str) -> dict[str, Any]:
    seed = time.time_ns()
    commands = server_commands(args, workload)
    ceilings = Ceilings.measure()
    ready, seconds = {}, {}
    for engine, command in commands.items():
        ready[engine], seconds[engine] = time_server(command, workload, seed)
        if engine == "vsgl":
            ceilings |= Ceilings.measure()
    if "openvino" in args.peers:
        seconds["openvino"] = time_openvino(args.model, args.peer, OPENVINO_TYPES[args.weights], workload, seed)

    result = {"name": args.name, "workload": workload, **{f"{engine}_s": taken for engine, taken in seconds.items()}}
    if args.peers:
        result["ratio"] = round(min(seconds[peer] for peer in args.peers) / seconds["vsgl"], 2)
    if args.earlier:
        result["gain"] = round(seconds["earlier"] / seconds["vsgl"], 2)
    config = EngineConfig(quantization=QUANTIZATIONS.get(args.weights), kv_cache_dtype=args.kv_cache_dtype)
    floor = floors.seconds(Checkpoint(our_model(args)), config, load.WORKLOADS[workload], ceilings)
    return result | {"share_of_floor": round(floor / seconds["vsgl"], 2), "ready_s": ready}


def median_round(args: argparse.Namespace, workload: str) -> dict[str, Any]:
    """The round with the median ratio, and the range of the ratios."""
    if args.rounds == 1:
        return compare(args, workload)
    rounds = []
    for _ in range(args.rounds):
        rounds.append(compare(args, workload))
        print(json.dumps(rounds[-1]), file=sys.stderr, flush=True)
    figure = next(key for key in ("ratio", "gain", "vsgl_s") if key in rounds[0])
    rounds.sort(key=lambda result: result[figure])
    return rounds[(len(rounds) - 1) // 2] | {f"{figure}_range": [rounds[0][figure], rounds[-1][figure]]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--weights", help="for a folder; 16 by default")
    parser.add_argument("--workloads", default=load.USUAL_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peers", help="by default, all that can serve the model; '' for none")
    parser.add_argument("--ik-server", type=Path, help="the path of ik_llama.cpp's server")
    parser.add_argument("--earlier", type=Path, help="the path of an earlier vsgl's vsgl-launch")
    parser.add_argument("--kv-cache-dtype", default="auto", help="for this vsgl alone")
    parser.add_argument("--name", help="what to call the model in the output")
    args = parser.parse_args()

    if args.model.is_dir():
        args.weights = args.weights or "16"
        weights = f"{args.weights} bits" if args.weights in GGUF_TYPES else args.weights
        args.name = args.name or f"{args.model.name}, {weights}"
    elif args.weights:
        parser.error("a GGUF file is served as it is, so leave out --weights")
    args.name = args.name or args.model.stem
    args.workloads = args.workloads.split(",")
    if unknown := set(args.workloads) - set(load.WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(load.WORKLOADS)}")
    can_run = {"llama": True, "ik": bool(args.ik_server), "openvino": args.weights in OPENVINO_TYPES}
    possible = [peer for peer in PEERS if can_run[peer]]
    args.peers = possible if args.peers is None else [peer for peer in args.peers.split(",") if peer]
    if not set(args.peers) <= set(possible):
        parser.error(
            f"choose peers from {', '.join(possible)}; ik needs --ik-server, and openvino --weights 16, 8 or 4"
        )
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    for name in arguments.workloads:
        print(json.dumps(median_round(arguments, name)), flush=True)
