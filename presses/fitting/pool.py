"""The entries of a stack that a fit has settled on so far."""

import torch
from torch import Tensor

from kvpress_like.backends.attention import attend_part
from kvpress_like.backends.reference.partial import HIDDEN
from kvpress_like.kv.entries import Entries
from kvpress_like.model.attention import AttentionParams
from kvpress_like.support.transfer import sent

from .heads import FITTED
from .stacks import Columns, batches, rows_of
from .targets import Target

N_PROBES = 128  # the queries that decide which earlier entries a segment refits


class Pool:
    """They lie in the order they came in. Columns are replaced one at a time, so that it is never held twice."""

    def __init__(self, columns: Columns, lengths: list[int]) -> None:
        """It starts with these entries, whose heads lie end to end."""
        self.columns, self.lengths = columns, lengths
        heads = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(torch.tensor(lengths))
        self.heads = sent(heads, columns["keys"].device)

    def add(self, columns: Columns, heads: Tensor, counts: list[int]) -> None:
        """Entries of these heads, so many of each. They come after each head's own."""
        for name, column in self.columns.items():
            self.columns[name] = torch.cat([column, columns.pop(name).to(column.dtype)])
        self.heads = torch.cat([self.heads, heads.int()])
        self.lengths = [old + new for old, new in zip(self.lengths, counts, strict=True)]

    def update(self, rows: Tensor, columns: Columns) -> None:
        for name, column in columns.items():
            self.columns[name][rows] = column.to(self.columns[name].dtype)

    def split(
        self, target: Target, params: AttentionParams, most: int, owned: bool = False
    ) -> tuple[Tensor, Columns, Target]:
        """Up to `most` entries that the target's queries use, and the target with all the others as part of its rest.

        The former come as their rows [A, n], with −1 on padding, and as the columns that a fit changes. A target that
        is `owned` is changed in place.
        """
        device, width = self.heads.device, min(most, max(self.lengths))
        dtype = self.columns["keys"].dtype if device.type == "cuda" else torch.float32  # as the fused kernels want it
        shared = torch.full((len(self.lengths), width), -1, device=device)
        order, starts = self.heads.argsort(stable=True), sent([0, *self.lengths[:-1]], device).cumsum(0)
        lengths, (_, count, size) = sent(self.lengths, device), target.output.shape
        target = target if owned or max(self.lengths) <= width else target.with_own_rest()
        for which, own in batches(self.lengths, device, 2 * size + N_PROBES, 4 * count * size):
            steps = torch.arange(own[0], device=device)
            present = steps < lengths[which, None]
            rows, batch = order[(starts[which, None] + steps) * present], target.heads(which)
            queries, total = batch.queries.to(dtype), batch.total
            keys = rows_of(self.columns["keys"], rows).to(queries.dtype)
            bias = self.columns["bias"][rows].where(present, HIDDEN)
            logits = params.logits(queries[:, None, :N_PROBES], keys)[:, 0].float()
            offsets = total[:, :N_PROBES].sub(batch.weight[:, :N_PROBES].log(), alpha=0.5)
            use = logits.sub_(offsets[..., None]).mul_(2).logsumexp(1).add_(bias, alpha=2)
            best = use.topk(min(width, own[0])).indices
            shared[which, : best.shape[1]] = rows.where(present, -1).gather(1, best)
            if own[0] > width:
                values, mask = rows_of(self.columns["values"], rows).to(queries.dtype), bias.scatter(1, best, HIDDEN)
                output, log_total = attend_part(queries[None], keys[None], values[None], params, mask[None, :, None])
                share = (log_total[0] - total).exp()
                target.set_rest(which, batch.rest + share, batch.rest_output.addcmul_(output[0], share[..., None]))
        columns = {name: self.columns[name][shared] for name in FITTED.values()}
        return shared, columns, target

    def finished(self, next_positions: list[int]) -> list[Entries]:
        """For each layer. The pool gives up its columns."""
        count = len(self.lengths) // len(next_positions)
        lengths = [tuple(self.lengths[first : first + count]) for first in range(0, len(self.lengths), count)]
        rows = self.heads.argsort(stable=True).split([sum(own) for own in lengths])
        layers: list[Columns] = [{} for _ in rows]
        while self.columns:
            name, column = self.columns.popitem()
            for layer, own in zip(layers, rows, strict=True):
                layer[name] = column[own]
        return [
            Entries(layer.pop("keys"), layer.pop("values"), own, end, layer.pop("positions"), layer.pop("bias"), layer)
            for layer, own, end in zip(layers, lengths, next_positions, strict=True)
        ]
