"""Sampling many rows at once on the device, so that only token ids come back to the host.

It chooses the same tokens as `GenerateTask.next_token`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vsgl.protocol.errors import Failure, GenerationError
from vsgl.protocol.messages import Progress, Row, Sampling
from vsgl.qwen3.model import Decoder
from vsgl.worker_proc.generate import GenerateTask
from vsgl.worker_proc.hidden import HiddenStates
from vsgl.worker_proc.runner import NOT_FINITE, Task, sample_on_host
from vsgl.worker_proc.sampler import LOGIT_LIMIT, is_greedy, logit_scale, uniform

ROWS_PER_DRAW = 64  # Each row takes some 10 MB while it is drawn.


def sample_on_device(
    model: Decoder, hidden: HiddenStates, rows: list[Row], tasks: dict[int, Task]
) -> dict[int, Progress]:
    """Rows that need their whole logits, for logprobs, a grammar, drafts or a denoising pass, are left to the host."""
    plain: dict[int, GenerateTask] = {}
    positions = {}
    for row in rows:
        task = tasks[row.id]
        if row.sample and row.kind != "verify" and isinstance(task, GenerateTask) and _needs_only_a_token(task):
            plain[row.id] = task
            positions[row.id] = task.logit_positions(row)
    progress = {request_id: Progress(request_id) for request_id in plain}
    # Every rank helps to compute the logits, but only rank 0 gets any.
    if plain and len(logits := model.logits(hidden.at(positions))):
        for (request_id, task), token in zip(plain.items(), next_tokens(logits, list(plain.values())), strict=True):
            if token is None:
                progress[request_id] = Progress(request_id, error=Failure.of(GenerationError(NOT_FINITE)))
            else:
                task.append(token)
                progress[request_id].tokens.append(token)
    others = {row.id: tasks[row.id] for row in rows if row.id not in plain}
    return progress | sample_on_host(model, hidden, rows, others)


def next_tokens(logits: Tensor, tasks: Sequence[GenerateTask]) -> list[int | None]:
    """A token for each row of [rows, vocabulary], or None where the logits are not finite."""
    finite = logits.isfinite().all(dim=1)
    logits = logits.float().nan_to_num()
    _adjust(logits, tasks)
    logits = logits[:, : tasks[0].sampling.tokenizer_size]
    tokens = logits.argmax(dim=1)
    random_rows = [row for row, task in enumerate(tasks) if not is_greedy(task.sampling)]
    # Rows that sort alike are drawn together, so that one that needs a full sort does not slow all the others.
    random_rows.sort(key=lambda row: _sort_width(tasks[row].sampling))
    for first in range(0, len(random_rows), ROWS_PER_DRAW):
        rows = random_rows[first : first + ROWS_PER_DRAW]
        index = torch.tensor(rows, device=logits.device)
        tokens[index] = _draw(logits[index], [tasks[row] for row in rows])
    return [token if token >= 0 else None for token in torch.where(finite, tokens, -1).tolist()]


def _needs_only_a_token(task: GenerateTask) -> bool:
    return task.spec.logprobs is None and task.spec.prompt_logprobs is None and not task.spec.grammar


def _adjust(logits: Tensor, tasks: Sequence[GenerateTask]) -> None:
    """Apply every row's adjustments in place, with one gather and one scatter for each stage."""
    adjustments = [(row, adjustment) for row, task in enumerate(tasks) for adjustment in task.adjustments()]
    flat = logits.view(-1)
    for stage in sorted({adjustment.stage for _, adjustment in adjustments}):
        in_stage = [(row, adjustment) for row, adjustment in adjustments if adjustment.stage == stage]
        offsets = np.concatenate([one.ids + row * logits.shape[1] for row, one in in_stage])
        amounts = np.concatenate(
            [np.broadcast_arrays(one.ids, one.penalty, one.bias)[1:] for _, one in in_stage], axis=1
        )
        index = torch.from_numpy(offsets).to(logits.device)
        penalty, bias = torch.from_numpy(amounts).to(logits.device)
        old = flat[index].double()
        penalized = torch.where(old > 0, old / penalty, old * penalty)
        flat[index] = (penalized.clamp(-LOGIT_LIMIT, LOGIT_LIMIT) + bias).float()


def _top_k(sampling: Sampling) -> int:
    return min(sampling.top_k, sampling.tokenizer_size) if sampling.top_k > 0 else sampling.tokenizer_size


def _sort_width(sampling: Sampling) -> int:
    """How many of a row's best logits must be sorted. With neither top-k nor top-p, none must."""
    return _top_k(sampling) if _top_k(sampling) < sampling.tokenizer_size or sampling.top_p < 1 else 0


def _draw(logits: Tensor, tasks: list[GenerateTask]) -> Tensor:
    settings = []
    for task in tasks:
        own = task.sampling
        point = uniform(own.seed, own.choice, len(task.output))
        settings.append([logit_scale(own.temperature), _top_k(own), own.top_p, own.min_p, point])
    table = torch.tensor(settings, dtype=torch.float64).to(logits.device)
    scale, top_k, top_p, min_p, points = table.split(1, dim=1)  # Each is [rows, 1].
    peak = logits.amax(dim=1, keepdim=True)
    weights = ((logits - peak) * scale.float()).exp()
    if width := max(_sort_width(task.sampling) for task in tasks):
        # `last` is the rank of the last logit that a row keeps. For a row with neither limit it points at the
        # padding, which is -inf and so cuts nothing.
        best = functional.pad(logits.topk(width).values, (0, 1), value=-torch.inf)
        last = (top_k.long() - 1).clamp(max=width)
        total = (weights * (logits >= best.gather(1, last))).sum(dim=1, keepdim=True, dtype=torch.float64)
        masses = ((best - peak) * scale.float()).exp().cumsum(dim=1, dtype=torch.float64)
        last = torch.searchsorted(masses, top_p * total).minimum(last).where(top_p < 1, last)
        weights = weights * (logits >= best.gather(1, last))
    totals = (weights * (weights >= min_p.float())).cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(totals, points * totals[:, -1:], right=True)[:, 0].clamp(max=logits.shape[1] - 1)
