"""Least squares for a head's biases and values, a batch of reference queries at a time.

Each batch solves two ridge regressions for a change to the fit so far. An entry resists change by the ridge plus the
squared attention that earlier batches paid it. That is recursive least squares with a diagonal memory: two numbers an
entry, where the exact normal equations would grow with the square of the context.
"""

from dataclasses import replace

import torch
from torch import Tensor

from kvpress_like.attention.partial import Form
from kvpress_like.entries import Entries

from .reference import Target

WEIGHTS = 0.05, 20.0  # the range of exp(bias): how many entries one may stand for
ACTIVE = 512  # a batch changes at most this many entries of a head: those that it attends to most
FLOOR = -30.0  # on log attention; it keeps denormal numbers, which are slow, out of the products
EVIDENCE = "fitted_bias", "fitted_values"  # the marks that hold the diagonal memory


def refit(entries: Entries, target: Target, form: Form, ridge: float) -> Entries:
    """The layer's entries, with biases and values that bring its attention closer to the target."""
    zeros = entries.keys.new_zeros(len(entries.keys), dtype=torch.float32)
    values, bias = entries.values.clone(), (zeros if entries.bias is None else entries.bias).clone()
    evidence = {name: entries.marks.get(name, zeros).clone() for name in EVIDENCE}
    heads = zip(
        *(part.split(entries.lengths) for part in (entries.keys, values, bias, *evidence.values())), strict=True
    )
    with torch.autocast(zeros.device.type, enabled=False):
        for h, (keys, *fitted) in enumerate(heads):
            if len(keys):
                _refit_head(target.head(h), form, ridge, keys, *fitted)
    return replace(entries, values=values, bias=bias, marks={**entries.marks, **evidence})


def _refit_head(target: Target, form: Form, ridge: float, keys: Tensor, *fitted: Tensor) -> None:
    """Changes `fitted` in place: values [N, dv], biases [N], and the evidence [N] for each of the two."""
    values, bias, bias_evidence, value_evidence = fitted
    queries, weights = target.queries.float()[None], bias.exp()

    def shares(which: Tensor) -> Tensor:
        """[Q, n]: the attention that these entries would get in the full cache, before their biases."""
        return form.logits(queries, keys[which].float())[0].sub_(target.total[:, None]).clamp_(FLOOR, 20).exp_()

    # What stays fixed: the share of attention, and of the output, outside the active entries.
    active, rest, rest_output = torch.arange(len(keys), device=keys.device), target.rest, target.rest_output
    if len(keys) > ACTIVE:
        energy = torch.cat([shares(block).square_().sum(0) for block in active.split(ACTIVE)])
        active, *others = energy.argsort(descending=True, stable=True).split(ACTIVE)
        for block in others:
            attention = shares(block).mul_(weights[block])
            rest, rest_output = rest + attention.sum(1), rest_output + attention @ values[block].float()

    # First the weights, so that the kept entries draw as much attention as the whole context did.
    share, weights = shares(active), weights[active]
    step, seen = _solve(share, (1 - rest - share @ weights)[:, None], ridge + bias_evidence[active])
    weights = (weights + step[:, 0]).clamp(*WEIGHTS)
    bias[active] = weights.log()
    bias_evidence[active] += seen

    # Then the values, so that under the attention they now get, they give the same output.
    total = (rest + share @ weights)[:, None]
    attention, old = share.mul_(weights).div_(total), values[active].float()
    step, seen = _solve(
        attention, target.output - rest_output / total - attention @ old, ridge + value_evidence[active]
    )
    largest = torch.finfo(values.dtype).max
    values[active] = (old + step).clamp(-largest, largest).to(values.dtype)
    value_evidence[active] += seen


def _solve(inputs: Tensor, errors: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """The x [n, k] that minimises ‖inputs·x − errors‖² + Σ penalty·x², and the inputs' squared norms [n].

    Where rounding leaves no solution, x is 0.
    """
    gram = inputs.T @ inputs
    factor, failed = torch.linalg.cholesky_ex(gram + penalty.diag())
    step = torch.cholesky_solve(inputs.T @ errors, factor)
    return step.where((failed == 0) & step.isfinite().all(), 0), gram.diagonal().nan_to_num()
