"""`Continuer.choose` for many rows at once, on the device, so that only token ids come back to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vsgl.protocol.messages import Sampling
from vsgl.worker_proc.decode import Continuer
from vsgl.worker_proc.sampler import HUGE, is_greedy, uniform


def choose_all(logits: Tensor, requests: Sequence[Continuer]) -> list[int | None]:
    """A token for each row, or None where the logits are not finite."""
    finite = logits.isfinite().all(dim=1)
    logits = logits.float().nan_to_num()
    _adjust(logits, requests)
    logits = logits[:, : requests[0].sampling.vocab_size]
    tokens = logits.argmax(dim=1)
    if drawn := [row for row, request in enumerate(requests) if not is_greedy(request.sampling)]:
        rows, samplings = torch.tensor(drawn, device=logits.device), [requests[row].sampling for row in drawn]
        points = [
            uniform(own.seed, own.choice, len(requests[row].output)) for row, own in zip(drawn, samplings, strict=True)
        ]
        tokens[rows] = _draw(logits[rows], samplings, points)
    return [token if token >= 0 else None for token in torch.where(finite, tokens, -1).tolist()]


def _adjust(logits: Tensor, requests: Sequence[Continuer]) -> None:
    changes = [(row, *change) for row, request in enumerate(requests) for change in enumerate(request.changes())]
    for stage in sorted({stage for _, stage, change in changes if change}):
        own = [(row, *change) for row, place, change in changes if place == stage and change]
        where = np.concatenate([ids + row * logits.shape[1] for row, ids, _, _ in own])
        amounts = np.concatenate(
            [np.broadcast_arrays(ids, penalty, added)[1:] for _, ids, penalty, added in own], axis=1
        )
        index, (penalty, added) = torch.from_numpy(where).to(logits.device), torch.from_numpy(amounts).to(logits.device)
        old = logits.view(-1)[index].double()
        logits.view(-1)[index] = (torch.where(old > 0, old / penalty, old * penalty).clamp(-HUGE, HUGE) + added).float()


def _draw(logits: Tensor, samplings: list[Sampling], points: list[float]) -> Tensor:
    size = logits.shape[1]
    top_ks = [own.top_k if 0 < own.top_k < size else size for own in samplings]
    table = [[1 / min(own.temperature, 1e20), own.top_p, own.min_p] for own in samplings]
    settings = torch.tensor(
        [[*row, k, u] for row, k, u in zip(table, top_ks, points, strict=True)], dtype=torch.float64
    )
    scale, top_p, least, top_k, point = settings.to(logits.device).split(1, dim=1)
    peak = logits.amax(dim=1, keepdim=True)
    weights = ((logits - peak) * scale.float()).exp()
    if width := max(k if k < size or own.top_p < 1 else 0 for k, own in zip(top_ks, samplings, strict=True)):
        best = logits.topk(width).values
        places = torch.arange(width, device=logits.device)
        masses = (((best - peak) * scale.float()).exp() * (places < top_k)).cumsum(dim=1, dtype=torch.float64)
        last = torch.searchsorted(masses, top_p * masses[:, -1:]).where(top_p < 1, top_k.long() - 1)
        # A row with neither limit has its last place past the end, where nothing is cut.
        floor = functional.pad(best, (0, 1), value=-torch.inf).gather(1, last.clamp(max=width))
        weights = weights * (logits >= floor)
    totals = (weights * (weights >= least.float())).cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(totals, point * totals[:, -1:], right=True)[:, 0].clamp(max=size - 1)
