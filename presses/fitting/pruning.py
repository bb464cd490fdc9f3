"""Dropping the candidates that the fit would miss least."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .heads import Heads
from .solver import regress_values

SHRINK = 0.78  # the least share that a round keeps: two entries that can stand in for each other both look cheap
FAVOUR = 5.0  # on the cost of the selection's own choices, since it has seen queries that the references lack


def prune(parts: Sequence[Heads], budget: int, ridge: float) -> list[Heads]:
    """With `budget` new entries in all. Heads and layers compete for them."""
    parts, count = list(parts), sum(int(heads.new.sum()) for heads in parts)
    while count > budget:
        count = max(budget, int(count * SHRINK))
        costs = [removal_costs(heads, ridge) for heads in parts]
        flat = torch.cat([cost.flatten().to(costs[0].device) for cost in costs])
        stays = torch.zeros_like(flat, dtype=torch.bool)
        stays[flat.argsort(descending=True, stable=True)[:count]] = True
        for n, mask in enumerate(stays.split([cost.numel() for cost in costs])):
            new = parts[n].new
            parts[n] = parts[n].keep(mask.to(new.device).view_as(new).where(new, parts[n].index >= 0))
    return parts


def removal_costs(heads: Heads, ridge: float) -> Tensor:
    """[h, n]: about how much the error would grow without each new entry; −1 for the others.

    Without an entry of weight a and value v, an output o moves by (o − v)·a/(1 − a). Refitting the others undoes a
    part of that, which is greater the greater the entry's variance inflation.
    """
    if not heads.new.any():
        return torch.full_like(heads.bias, -1)
    target, (attention, total) = heads.target, heads.attention()
    values, _, inflation = regress_values(heads, attention, total, ridge)
    leverage = attention.div_((1 - attention).clamp_(min=1e-3)).square_().mul_(target.weight[:, None])
    away = leverage.sum(-1, keepdim=True) * values - 2 * leverage @ target.output
    costs = (away * (values @ target.metric)).sum(-1) + (leverage @ target.energy[..., None])[..., 0]
    costs = (costs / inflation.sqrt()).nan_to_num().clamp(min=0)
    costs = costs.where(~heads.favoured, costs * FAVOUR).where(heads.new, -1)
    # A head's last entry is worth more than its own queries show: it is all that can stand for the context.
    first = torch.zeros_like(heads.new).scatter_(1, costs.argmax(1, keepdim=True), True)
    alone = (heads.new == (heads.index >= 0)).all(1, keepdim=True)
    return costs.masked_fill(first & alone & heads.new, torch.inf)
