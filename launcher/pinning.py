"""Keeping the model, its template and the policy as they were at the start, so that a restart never loads others.

The small files are copied. The weights are too large for that, so the launcher holds them open and its children inherit
the descriptors. An open file keeps its contents when it is moved, removed or replaced by a rename. Only writing into
the file itself loses them, and `Checkpoint.check_unchanged` notices that. Adapters are small enough to be copied whole.
"""

import fcntl
import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from vsgl.checkpoint.adapters import open_adapter
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.formats.pin import HeldFile, Pin
from vsgl.checkpoint.template_file import read_template
from vsgl.protocol.errors import ModelLoadError
from vsgl.runtime.child import FIRST_PINNED_DESCRIPTOR, POLICY_ORIGIN_SUFFIX, ChildArgs
from vsgl.runtime.config import EngineConfig


@dataclass(frozen=True)
class UserFiles:
    """The contents of the files that flags name. They are read before any download, so a bad one is refused at once."""

    template: str | None = None
    policy: bytes | None = None


def read_user_files(config: EngineConfig) -> UserFiles:
    template = config.chat_template and read_template(config.chat_template)
    path, _, _ = config.schedule_policy.rpartition(":")
    try:
        return UserFiles(template, Path(path).read_bytes() if path else None)
    except OSError as error:
        raise ModelLoadError(f"cannot load --schedule-policy {config.schedule_policy}: {error.strerror}") from None


def pin_user_files(args: ChildArgs, files: UserFiles) -> ChildArgs:
    """`args` must name a pinned model. Returns the arguments with which a child reads the pinned policy."""
    if files.template is not None:
        # transformers prefers this file to the tokenizer's config, but would add any named templates to it.
        Path(args.checkpoint, "chat_template.jinja").write_text(files.template, "utf-8")
        shutil.rmtree(Path(args.checkpoint, "additional_chat_templates"), ignore_errors=True)
    if files.policy is None:
        return args
    origin, _, class_name = args.config.schedule_policy.rpartition(":")
    copy = Path(args.run_folder, "policy.py")
    copy.write_bytes(files.policy)
    copy.with_suffix(POLICY_ORIGIN_SUFFIX).write_bytes(os.fsencode(origin))
    return replace(args, config=args.config.model_copy(update={"schedule_policy": f"{copy}:{class_name}"}))


def pin_checkpoints(args: ChildArgs, resources: ExitStack) -> ChildArgs:
    """Returns the arguments with which a child reads the pinned models. They are good until `resources` is closed."""
    descriptors: list[int] = []

    def hold(path: Path) -> int:
        with path.open("rb") as file:
            descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, FIRST_PINNED_DESCRIPTOR)
        resources.callback(os.close, descriptor)
        return descriptor

    def pin(folder: str, config: EngineConfig) -> str:
        checkpoint = Checkpoint(folder, config.mmproj)
        try:
            copy = Path(tempfile.mkdtemp(prefix="model-", dir=args.run_folder))
            checkpoint.write_small_files(copy)
            files = checkpoint.format
            weights = {shard: HeldFile.of(hold(files.origin_of(shard))) for shard in files.shards}
            projector = checkpoint.projector.path
            Pin(origin=checkpoint.origin, format=files.name, weights=weights, projector=projector).write(copy)
        except OSError as error:
            raise ModelLoadError(f"cannot load {checkpoint.origin}: {error}") from None
        descriptors.extend(file.descriptor for file in weights.values())
        return str(copy)

    checkpoint = pin(args.checkpoint, args.config)
    draft_checkpoint = args.draft_checkpoint and pin(args.draft_checkpoint, args.config.for_draft_model)
    args = replace(args, adapters={name: _pin_adapter(path, args.run_folder) for name, path in args.adapters.items()})
    return replace(args, checkpoint=checkpoint, draft_checkpoint=draft_checkpoint, descriptors=tuple(descriptors))


def _pin_adapter(path: str, run_folder: str) -> str:
    adapter = open_adapter(Path(path))
    try:
        folder = tempfile.mkdtemp(prefix="adapter-", dir=run_folder)
        copies = [shutil.copyfile(file, os.path.join(folder, file.name)) for file in adapter.files]
    except OSError as error:
        raise ModelLoadError(f"cannot copy the adapter {path} into {run_folder}: {error.strerror}") from None
    return folder if adapter.path.is_dir() else copies[0]
