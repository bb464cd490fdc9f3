"""The small problem that one segment of the context poses to each KV head."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvpress_like.backends.reference.partial import HIDDEN
from kvpress_like.model.attention import AttentionParams

from .stacks import VECTORS, batches, picker, rows_of
from .targets import Target, squares

FITTED = {"keys": "keys", "values": "values", "bias": "bias", "evidence": "fitted_evidence", "worth": "fitted_worth"}
"""The parts of `Heads` that a fit changes, and their names as `Columns`."""
MARKS = FITTED["evidence"], FITTED["worth"]  # these carry the two from one prefill chunk to the next
LOG_SHARES = -18.0, 20.0  # the lower bound keeps denormal numbers, which are slow, out of the products


@dataclass(frozen=True, eq=False)
class Heads:
    """The entries that may change, [h, n, ...]. All others are part of `target.rest`."""

    target: Target
    params: AttentionParams
    index: Tensor
    """Where each comes from; −1 on padding."""
    new: Tensor
    """True of the segment's own entries. The others are earlier ones, which keep their place and their key."""
    favoured: Tensor
    """True of those that the selecting press would have kept itself."""
    keys: Tensor
    values: Tensor
    bias: Tensor
    """HIDDEN on padding."""
    evidence: Tensor
    """The squared attention that the queries of earlier segments paid an entry. It resists change by this much."""
    worth: Tensor
    """About the error that evicting an entry with no refit would cause."""
    rows: Tensor
    """Heads differ much in width. So outside `batches`, keys and values are tables [E, d], and these are their rows."""

    def log_shares(self) -> Tensor:
        logits = self.params.logits(self.keys[:, None], self.target.queries)[:, 0]
        return logits.add_(self.bias[..., None]).sub_(self.target.total[:, None])

    def shares(self) -> Tensor:
        """[h, n, Q]: the attention that each entry gets, as a share of the full cache's softmax denominator."""
        return self.log_shares().clamp_(*LOG_SHARES).exp_()

    def errors(self) -> Tensor:
        """[h]: the mean cost of the difference between each head's output and the target's."""
        target, shares = self.target, self.shares()
        output = torch.baddbmm(target.rest_output, shares.mT, self.values) / (target.rest + shares.sum(1))[..., None]
        return (squares(output - target.output, target.metric) * target.weight).sum(1) / target.weight.sum(1)

    def keep(self, mask: Tensor) -> tuple[Heads, list[int]]:
        """With only the entries where `mask` [h, n] is true, moved to the front, and their number in each head."""
        widths = mask.sum(1).tolist()
        order = mask.byte().argsort(dim=1, descending=True, stable=True)[:, : max(widths)]
        pick = picker(order, mask.shape[1])
        parts, gone = {name: pick(part) for name, part in self._tensors().items()}, ~pick(mask)
        for name, blank in (("index", -1), ("new", False), ("bias", HIDDEN)):
            parts[name].masked_fill_(gone, blank)
        parts["rows"].masked_fill_(gone, len(self.keys) - 1)  # a spare one
        return replace(self, **parts), widths  # type: ignore[arg-type]

    def batches(self, widths: list[int]) -> Iterator[tuple[Tensor, list[int], Heads]]:
        """Heads of about equal width, in float32, with their numbers and widths. The methods above take only these."""
        _, count, size = self.target.queries.shape
        for which, own in batches(widths, self.index.device, count, count * (size + 2 * self.values.shape[-1])):
            parts = {name: part[:, : own[0]].index_select(0, which) for name, part in self._tensors().items()}
            parts |= {name: rows_of(getattr(self, name), parts["rows"]).float() for name in VECTORS}
            yield which, own, replace(self, target=self.target.heads(which), **parts)  # type: ignore[arg-type]

    def update(self, which: Tensor, batch: Heads) -> None:
        """Take over a batch's results, in place."""
        for name in FITTED:
            ours, theirs = getattr(self, name), getattr(batch, name)
            ours[batch.rows if name in VECTORS else (which, slice(theirs.shape[1]))] = theirs.to(ours.dtype)
        self.keys[-1], self.values[-1] = 0, 0

    def _tensors(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor) and name not in VECTORS}
