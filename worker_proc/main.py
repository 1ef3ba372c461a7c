"""The worker process: it loads its slice of the model, then runs each step that the scheduler sends."""

from collections.abc import Callable
from dataclasses import replace

import torch
from numba.core.registry import cpu_target

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.errors import EngineError
from vsgl.protocol.messages import FromWorker, ModelInfo, Step
from vsgl.protocol.transport import Inbox, Outbox, Receiver, Spoke
from vsgl.runtime.child import HEARTBEAT_SECONDS, ChildArgs, SupervisorLink
from vsgl.runtime.heap import release_freed_memory
from vsgl.worker_proc.collectives import RENDEZVOUS_SECONDS, join_group
from vsgl.worker_proc.devices import choose_device
from vsgl.worker_proc.encoder import EncoderRunner, load_encoder
from vsgl.worker_proc.placement import place_rank
from vsgl.worker_proc.runner import ModelRunner
from vsgl.worker_proc.startup import load_decoder

TOWER_LOADING_SECONDS = 120  # An image may be the first, for which the tower is read and its kernels are compiled.

# numba leaves many of its imports to its first kernel. They are made here, so that the fork server has them too.
cpu_target.target_context.refresh()


def serve(args: ChildArgs, supervisor: SupervisorLink) -> None:
    device = choose_device(args.config, args.rank)
    if device.type == "cpu":  # Unless on a GPU.
        args = replace(args, config=place_rank(args.config, args.rank))
    group = join_group(args, device)
    checkpoint = Checkpoint(args.checkpoint)
    runner: ModelRunner | EncoderRunner
    if checkpoint.spec.encoder:
        runner, info, token_seconds = load_encoder(args.config, checkpoint, device, group, args.pages)
    else:
        runner, info, token_seconds = load_decoder(args, checkpoint, device, group)
    if info.device == "cuda":  # Only on a GPU.
        supervisor.read_gpu_memory = torch.cuda.mem_get_info
    release_freed_memory()
    steps, send = connect(args)
    send(info)
    while True:
        supervisor.heartbeat()
        if step := steps.receive(HEARTBEAT_SECONDS):
            supervisor.heartbeat(busy_for=max_step_seconds(step, token_seconds, info))
            result = runner.run(step)
            if args.rank == 0:
                send(result)


def connect(args: ChildArgs) -> tuple[Receiver[Step], Callable[[FromWorker], None]]:
    """The socket that steps come from, and the function that answers the scheduler."""
    if not args.config.node_rank:
        steps = Inbox[Step](args.engine_core_address(f"worker-{args.rank}"), Step)
        return steps, Outbox[FromWorker](args.engine_core_address("results")).send
    address = args.node_address("scheduler")
    spoke = Spoke[Step, FromWorker](address, args.config.shared_key, Step, args.peer_name)
    if not spoke.connects_within(RENDEZVOUS_SECONDS):
        raise EngineError(f"cannot reach node 0's scheduler at {address}; is that port open?")
    return spoke, spoke.send


def max_step_seconds(step: Step, token_seconds: float, info: ModelInfo) -> float:
    """The time that the watchdog allows a step. It counts each token as if it ran alone, which is ample."""
    seconds = 0.0
    for row in step.rows + step.draft_rows:
        tokens = len(row.tokens) * row.depth(info.layering.layers)
        seconds += token_seconds * tokens * (1 + row.end / info.attention_doubles_at)
        if row.encoding:
            seconds += token_seconds * row.encoding.work + (0 if row.encoding.first else TOWER_LOADING_SECONDS)
    return seconds
