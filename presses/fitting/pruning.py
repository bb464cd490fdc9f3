"""Dropping the candidates that the fit would miss least.

For this the fit is taken as linear: the entries' shares of attention, times a value and a weight for each entry, should
add up to the target's output and to its denominator. One Gram matrix a head then serves all rounds, with no queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpress_like.backends.cpu import release_freed_memory
from kvpress_like.support.transfer import sent

from .heads import Heads
from .solver import factorised, finite, normal_equations, solve
from .stacks import ranks
from .targets import squares

FAVOUR = 5.0  # on the cost of a press's own choices, since it has seen queries that the exchanges lack


def prune(
    stacks: Sequence[tuple[Heads, list[int]]],
    groups: Sequence[Tensor],
    counts: list[int],
    room: list[int],
    ridge: float,
    shrink: float,
) -> list[Tensor]:
    """For each stack's heads and their widths, a mask of the entries that stay.

    Each group of heads has `counts` new entries, and `room` for fewer. Its heads compete for that, in rounds
    that each keep at least `shrink` of them.
    """
    alive = [heads.index >= 0 for heads, _ in stacks]
    problems: list[list[_Problem]] = []
    while any(count > most for count, most in zip(counts, room, strict=True)):
        counts = [max(most, int(count * shrink)) for count, most in zip(counts, room, strict=True)]
        problems = problems or [
            [_Problem.of(which, batch, ridge) for which, _, batch in heads.batches(widths)] for heads, widths in stacks
        ]
        release_freed_memory()
        costs = [_costs(heads, alive[n], problems[n]) for n, (heads, _) in enumerate(stacks)]
        for n, place in enumerate(ranks(costs, groups)):
            stays = place < sent(counts, place.device)[groups[n]][:, None]
            alive[n] = alive[n] & (stays | ~stacks[n][0].new)
    return alive


@dataclass(frozen=True, eq=False)
class _Problem:
    """A batch's normal equations. An entry's unknowns are its value less the mean output, and a weight."""

    which: Tensor
    gram: Tensor
    penalty: Tensor
    prior: Tensor
    """[h, n, dv + 1], the unknowns as they are."""
    wanted: Tensor
    metric: Tensor
    """[h, dv + 1, dv + 1]."""

    @classmethod
    def of(cls, which: Tensor, heads: Heads, ridge: float) -> "_Problem":
        target, mass = heads.target, (1 - heads.target.rest)[..., None]
        share = (target.weight / target.weight.sum(1, keepdim=True))[:, None]
        centre = share @ target.output
        wanted = torch.cat([(target.output - target.rest_output).addcmul_(mass, centre, value=-1), mass], 2)
        metric = pad(target.metric, (0, 1, 0, 1))
        # A wrong denominator scales the output's distance from its mean.
        metric[:, -1:, -1:] = share @ squares(target.output - centre, target.metric)[..., None]
        prior = pad(heads.values - centre, (0, 1), value=1)
        gram, wanted = normal_equations(heads.shares(), target.weight, wanted)
        return cls(which, gram, ridge + heads.evidence, prior, wanted, metric)

    def costs(self, alive: Tensor) -> Tensor:
        """[h, n]: about how much the error would grow without each of the entries that are left.

        Refitting the others undoes a part of the loss, which is greater the greater the entry's variance inflation.
        """
        gram = self.gram * (alive[:, None] & alive[..., None])
        factor, seen = factorised(gram, self.penalty), gram.diagonal(0, 1, 2)
        solution = self.prior + solve(factor, torch.baddbmm(self.wanted, gram, self.prior, alpha=-1))
        identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
        root = finite(torch.linalg.solve_triangular(factor, identity, upper=False))
        inflation = (root.square().sum(1) * (seen + self.penalty)).clamp(min=1)
        return squares(solution, self.metric) * seen / inflation.sqrt()


def _costs(heads: Heads, alive: Tensor, problems: Sequence[_Problem]) -> Tensor:
    """[A, n], and −1 for entries that are gone or not new."""
    costs, open_ = torch.zeros_like(heads.bias), alive & heads.new
    for problem in problems:
        where = problem.which, slice(problem.gram.shape[1])
        costs[where] = problem.costs(alive[where])
    costs = costs.nan_to_num().clamp(min=0)
    costs = costs.where(~heads.favoured, costs * FAVOUR).where(open_, -1)
    if not costs.shape[1]:
        return costs
    # A head's last entry is worth more than its own queries show: it is all that can stand for the context.
    first = torch.zeros_like(alive).scatter_(1, costs.argmax(1, keepdim=True), True)
    return costs.masked_fill(first & open_ & (open_ == alive).all(1, keepdim=True), torch.inf)
