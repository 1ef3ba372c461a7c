"""Keeping the model as it was at the start, so that a restarted process never loads another one.

The small files are copied. The weights are too large for that, so the launcher holds them open and its children inherit
the descriptors. An open file keeps its contents when it is moved, removed or replaced by a rename. Only writing into
the file itself loses them, and `Checkpoint.check_unchanged` notices that.
"""

import fcntl
import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vsgl.protocol.errors import ModelLoadError
from vsgl.runtime.checkpoint import PIN, Checkpoint, HeldFile, Pin
from vsgl.runtime.child import ChildArgs


def pin_checkpoints(args: ChildArgs, resources: ExitStack) -> ChildArgs:
    """Returns the arguments with which a child reads the pinned models. They are good until `resources` is closed."""
    descriptors: list[int] = []

    def hold(path: Path) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        resources.callback(os.close, descriptor)
        return descriptor

    def pin(folder: str) -> str:
        checkpoint = Checkpoint(folder)
        try:
            copy = Path(tempfile.mkdtemp(prefix="model-", dir=args.run_folder))
            fcntl.flock(hold(copy), fcntl.LOCK_SH)  # systemd clears old files out of /tmp, but spares a locked folder.
            checkpoint.write_small_files(copy)
            weights = {shard: HeldFile.of(hold(checkpoint.origin_of(shard))) for shard in checkpoint.shards}
            record = Pin(origin=checkpoint.origin, is_gguf=checkpoint.is_gguf, weights=weights)
            (copy / PIN).write_text(record.model_dump_json())
        except OSError as error:
            raise ModelLoadError(f"cannot load {checkpoint.origin}: {error}") from None
        descriptors.extend(file.descriptor for file in weights.values())
        return str(copy)

    checkpoint = pin(args.checkpoint)
    draft_checkpoint = args.draft_checkpoint and pin(args.draft_checkpoint)
    return replace(args, checkpoint=checkpoint, draft_checkpoint=draft_checkpoint, descriptors=tuple(descriptors))
