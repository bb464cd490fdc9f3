"""From scores to the entries that stay. Scores are [H, N], higher is kept, and −inf marks padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

N_SINKS = 4


def protect(scores: Tensor, first: int = 0, last: int = 0) -> Tensor:
    """Pad the scores of the middle entries with `first` and `last` entries that outrank them all."""
    top = scores.max() + 1 if scores.numel() else scores.new_ones(())
    return torch.cat([top.expand(len(scores), first), scores, top.expand(len(scores), last)], 1)


def best(scores: Tensor, counts: int | Sequence[int]) -> Tensor:
    """A mask [H, N] of each head's `counts` highest scores. Ties go to the sinks, then to the newest."""
    steps = torch.arange(scores.shape[1], device=scores.device)
    preference = torch.cat([steps[:N_SINKS], steps[N_SINKS:].flip(0)])
    order = preference[scores[:, preference].argsort(dim=1, descending=True, stable=True)]
    taken = steps < torch.tensor(counts, device=scores.device).view(-1, 1)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, order, taken.expand_as(order))


def share_out(scores: Sequence[Tensor], total: int) -> list[list[int]]:
    """How many of the `total` highest scores of all the given layers fall to each head. Heads share ties evenly."""
    flat = torch.cat([layer.flatten().to(scores[0].device) for layer in scores])
    total = min(total, int((flat > -torch.inf).sum()))
    if total <= 0:
        return [[0] * len(layer) for layer in scores]
    cut = flat.topk(total, sorted=False).values.min().item()
    counts = [(layer > cut).sum(1).tolist() for layer in scores]
    tied = [(n, i, h) for i, layer in enumerate(scores) for h, n in enumerate((layer == cut).sum(1).tolist()) if n]
    left = total - sum(map(sum, counts))
    for done, (n, i, h) in enumerate(sorted(tied)):
        given = min(n, left // (len(tied) - done))
        counts[i][h] += given
        left -= given
    return counts


def best_overall(scores: Sequence[Tensor], total: int) -> list[Tensor]:
    """Masks of the `total` highest scores over all the given layers and their heads."""
    return [best(layer, counts) for layer, counts in zip(scores, share_out(scores, total), strict=True)]


def descending(scores: Tensor) -> Tensor:
    """The indices of scores [..., N] from highest to lowest. Ties go to the newest."""
    return scores.shape[-1] - 1 - scores.flip(-1).argsort(dim=-1, descending=True, stable=True)
