"""What a press sees of one layer."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .backends.reference.partial import BLOCK_ELEMENTS
from .kv.entries import PLACE, Entries, owned
from .model.runner import LayerInfo
from .support.memo import Memo
from .support.transfer import sent

LATENT = "latent"  # the mark that says which of a layer's `latents` an entry was made from


class NoTokensError(ValueError):
    """A press has asked for the tokens of a layer that has none."""


@dataclass(frozen=True, eq=False)
class Tokens:
    """The T tokens that the model has just read: the whole context, a chunk of it, or a decode step."""

    queries: Tensor
    """[H, G, T, d], after RoPE."""
    hidden: Tensor
    """[T, D], the attention block's input."""
    positions: Tensor
    """[T], original positions."""
    places: Tensor
    """[T], the positions that RoPE used. They differ from `positions` only after a rerotation."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of the attention block's call, if it read exactly these tokens."""

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, which: slice | Tensor) -> Tokens:
        return Tokens(self.queries[:, :, which], self.hidden[which], self.positions[which], self.places[which])

    @staticmethod
    def join(parts: Sequence[Tokens]) -> Tokens:
        rest = (torch.cat([getattr(part, name) for part in parts]) for name in ("hidden", "positions", "places"))
        hidden, positions, places = rest
        return Tokens(torch.cat([part.queries for part in parts], 2), hidden, positions, places)


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer's entries as [H, N, ...] tensors in position order. A press returns a new one and changes nothing.

    Head h has `lengths[h]` entries, and padding after them. `score_layer` never sees padding.
    """

    site: LayerInfo
    """Which layer of the model this is."""
    keys: Tensor
    """[H, N, d], after RoPE."""
    values: Tensor
    """[H, N, dv]."""
    positions: Tensor
    """[H, N], original positions."""
    lengths: tuple[int, ...]
    """The entries of each head."""
    next_position: int
    bias: Tensor | None = None
    """[H, N], added to each entry's attention logit."""
    marks: Mapping[str, Tensor] = field(default_factory=dict)
    """[H, N] each. They follow their entries through `keep`; new entries start at 0."""
    new: Tokens | None = None
    """Absent once the prefill is over. Read it through `tokens`."""
    first_head: int = 0
    seed: int | None = None
    n_prompt: int | None = None
    """How many tokens came before the answer, once there is one."""
    calls: tuple[int, ...] = ()
    """While decoding, the tokens of each model call since the press was last woken, if there were several calls."""
    latents: Tensor | None = None
    """[n, r], if the layer is stored as latents. Its heads must then keep the same tokens, unchanged."""
    memo: Memo = field(default_factory=Memo, init=False)
    """Shared by the presses that are given this very layer. A changed layer starts an empty one."""

    @classmethod
    def of(cls, site: LayerInfo, entries: Entries, new: Tokens | None = None, seed: int | None = None) -> Layer:
        latents = None
        if site.expansion is not None:
            latents, steps = entries.values, torch.arange(len(entries.values), device=entries.values.device)
            entries = site.expansion.entries(replace(entries, marks={**entries.marks, LATENT: steps}))

        def spread(part: Tensor) -> Tensor:
            if entries.even:
                return part.unflatten(0, (len(entries.lengths), entries.lengths[0]))
            return pad_sequence(list(part.split(entries.lengths)), batch_first=True)

        wide = entries.map(spread)
        positions = spread(entries.original_positions()).long()
        layer = cls(site, wide.keys, wide.values, positions, wide.lengths, wide.next_position, wide.bias, wide.marks)
        return replace(layer, new=new, seed=seed, latents=latents)

    def pack(self) -> Entries:
        """The stored form, without padding."""
        if self.latents is not None:
            return self._as_latents(self.latents).pack()
        marks = self.marks if self.site.params.window is None else {**self.marks, PLACE: self.places.int()}
        wide = Entries(self.keys, self.values, self.lengths, self.next_position, self.positions.int(), self.bias, marks)
        if self.even:
            return wide.map(lambda part: owned(part.flatten(0, 1)))
        return wide.map(lambda part: torch.cat([head[:n] for head, n in zip(part, self.lengths, strict=True)]))

    def _as_latents(self, latents: Tensor) -> Layer:
        """One head of RoPE keys and latents."""
        assert self.site.expansion is not None
        index, first = self.marks[LATENT], self.indexed((slice(1), slice(None)), self.lengths[:1])
        if not self.even or (index != index[:1]).any():
            raise ValueError("the press declares heads_agree, but has kept other tokens in one head than in another")
        marks = {n: (self.pooled(m) if m.is_floating_point() else m)[:1] for n, m in self.marks.items() if n != LATENT}
        keys = first.keys[..., -self.site.expansion.rope_size :]
        return replace(first, keys=keys, values=latents[index[:1]], marks=marks, latents=None)

    def pooled(self, scores: Tensor) -> Tensor:
        """Scores [H, N] as they are; or, if the heads must keep the same tokens, their mean in every head."""
        if self.latents is None:
            return scores
        return scores.clamp(-1e30, 1e30).mean(0).expand_as(scores)  # a score may be the largest float

    @property
    def tokens(self) -> Tokens:
        """The tokens that the model has just read, with their queries."""
        if self.new is None:
            raise NoTokensError("this press reads the model's queries, which are gone once all layers have been read")
        return self.new

    def tokens_by_call(self) -> list[Tokens]:
        """`tokens`, cut into the model calls that they came in. The earliest calls may be missing."""
        if not self.calls:
            return [self.tokens]
        ends = takewhile(
            bool, accumulate(reversed(self.calls), lambda end, n: max(0, end - n), initial=len(self.tokens))
        )
        return [self.tokens[max(0, end - n) : end] for end, n in zip(ends, reversed(self.calls), strict=False)][::-1]

    @property
    def n_seen(self) -> int:
        """How many tokens the model has read so far, evicted or not."""
        return int(self.tokens.positions[-1]) + 1

    @property
    def even(self) -> bool:
        return len(set(self.lengths)) == 1

    @property
    def width(self) -> int:
        """N, the length of the longest head."""
        return self.keys.shape[1]

    @property
    def length(self) -> float:
        """The mean length of the heads."""
        return sum(self.lengths) / len(self.lengths)

    @property
    def heads(self) -> slice:
        """Which of the model's KV heads these are, for indexing per-head parameters."""
        return slice(self.first_head, self.first_head + len(self.lengths))

    @property
    def present(self) -> Tensor:
        """[H, N], false on padding."""
        device = self.keys.device
        return torch.arange(self.width, device=device) < sent(self.lengths, device)[:, None]

    @property
    def places(self) -> Tensor:
        """[H, N], the positions that the keys are rotated to."""
        return self.marks.get(PLACE, self.positions)

    def keep(self, mask: Tensor) -> Layer:
        """Only the entries where `mask` [H, N] is true."""
        mask = mask.expand_as(self.positions) if self.even else mask & self.present
        lengths = tuple(mask.sum(1).tolist())
        if lengths == self.lengths:
            return self
        index = mask.byte().argsort(dim=1, descending=True, stable=True)[:, : max(lengths)]
        return self.take(index, lengths)

    def take(self, index: Tensor, lengths: tuple[int, ...] | None = None) -> Layer:
        """The entries at `index` [H, n], in that order. With `lengths`, the rest of each head is padding."""
        heads = torch.arange(len(index), device=index.device)[:, None]
        return self.indexed((heads, index), lengths or (index.shape[1],) * len(index))

    def part(self, start: int, stop: int) -> Layer:
        """Of even heads, the entries `start` to `stop` as a context of their own. Presses share its memo too."""

        def cut() -> Layer:
            length = len(range(self.width)[start:stop])
            part = self.indexed((slice(None), slice(start, stop)), (length,) * len(self.lengths)).narrowed()
            part.memo.clock = self.memo.clock
            return part

        return self.memo.get((Layer.part, start, stop), cut)

    def narrowed(self) -> Layer:
        """With only the tokens whose entries it holds. If none of those is at hand, the latest tokens stand in."""
        if self.new is None:
            return self
        own = torch.isin(self.new.positions, self.positions[self.present]).nonzero()[:, 0]
        if len(own) in (0, len(self.new)):
            return self
        first, last = int(own[0]), int(own[-1])
        return replace(self, new=self.new[slice(first, last + 1) if last - first < len(own) else own])

    def marked(self, **marks: Tensor) -> Layer:
        """With these notes, [H, N] each, added to `marks`."""
        return replace(self, marks={**self.marks, **marks})

    def moved(self, places: Tensor, next_position: int) -> Layer:
        """With the keys rotated to stand at `places` [H, N]."""
        keys = self.site.rope.rotate(self.keys, places - self.places)
        marks = {**self.marks, PLACE: places.expand_as(self.positions).int()}
        return replace(self, keys=keys, marks=marks, next_position=next_position)

    def without_gaps(self) -> Layer:
        """With the keys at consecutive positions. The longest head starts at 0, and all heads end together."""
        if self.even and self.width == self.next_position:
            return self
        device = self.keys.device
        starts = self.width - torch.tensor(self.lengths, device=device)
        return self.moved(starts[:, None] + torch.arange(self.width, device=device), self.width)

    def split_heads(self) -> Iterator[Layer]:
        """Each head as a layer of its own, without padding."""
        for h, length in enumerate(self.lengths):
            head = self.indexed((slice(h, h + 1), slice(length)), (length,))
            new = None if self.new is None else replace(self.new, queries=self.new.queries[h : h + 1])
            yield replace(head, new=new, first_head=self.first_head + h)

    def by_head(self, choose: Callable[[Layer], Tensor]) -> Tensor:
        """A mask [H, N] from a function that needs even heads. Uneven ones are given to it one by one."""
        if self.even:
            return choose(self)
        return pad_sequence([choose(head)[0] for head in self.split_heads()], batch_first=True)

    def indexed(self, index: tuple[Any, Any], lengths: tuple[int, ...]) -> Layer:
        return replace(
            self,
            keys=self.keys[index],
            values=self.values[index],
            positions=self.positions[index],
            lengths=lengths,
            bias=None if self.bias is None else self.bias[index],
            marks={name: mark[index] for name, mark in self.marks.items()},
        )

    def attention(self, tokens: Tokens) -> Iterator[Tensor]:
        """The causal attention of `tokens` to these entries, a block of queries at a time: [H, G, t, N], float32."""
        heads, group = tokens.queries.shape[:2]
        params, keys = self.site.params, self.keys.float()
        positions = self.positions if self.even else self.positions.masked_fill(~self.present, 2**62)
        step = max(1, BLOCK_ELEMENTS[keys.is_cpu] // (heads * group * max(1, self.width)))
        for first in range(0, len(tokens), step):
            block = tokens[first : first + step]
            logits = params.logits(block.queries.float(), keys)
            if self.bias is not None:
                logits += self.bias[:, None, None]
            logits.masked_fill_(positions[:, None, None] > block.positions[:, None], -torch.inf)
            if params.window is not None:
                distance = block.places[:, None] - self.places[:, None, None]
                logits.masked_fill_(distance >= params.reach(block.places)[:, None], -torch.inf)
            if params.sinks is None:
                yield logits.softmax(-1).nan_to_num_(0.0)  # a query whose every key was evicted attends to nothing
            else:
                sinks = params.sinks.view(-1, group, 1, 1)[self.heads].float()
                yield (logits - logits.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp()

    def plain_queries(self, tokens: Tokens) -> Tensor:
        """The queries before RoPE, [H, G, T, d]. RoPE's amplitude factor, where there is one, stays in."""
        return self.site.rope.rotate(tokens.queries, -tokens.places)

    def plain_keys(self) -> Tensor:
        """The keys before RoPE, [H, N, d]."""
        return self.site.rope.rotate(self.keys, -self.places)

    def generator(self, seed: int | None = None) -> torch.Generator | None:
        """The source of a press's random draws: its own `seed`, else the call's, else None for the global one.

        Each layer, head slice and chunk has a stream of its own, so that other presses in the run change nothing.
        """
        seed = self.seed if seed is None else seed
        if seed is None:
            return None
        last = self.positions[0, -1:].tolist()
        stream = random.Random(f"{seed} {self.site.index} {self.first_head} {self.next_position} {last}")
        return torch.Generator(self.keys.device).manual_seed(stream.getrandbits(63))
