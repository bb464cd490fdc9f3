"""Reading tokens onto a cache: the one operation, and the result that `press_context` is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .backends.attention import attend_differentiably, attend_text
from .backends.base import Backend
from .inputs.prompts import Prompts
from .kv.bits import Bits
from .kv.entries import Entries
from .kv.quantized import StoredEntries
from .kv.segments import Segment
from .kv.state import State
from .layer import Layer, Tokens
from .model.attention import Call
from .model.runner import Runner
from .support.memo import Memo
from .support.pausing import pause

Progress = Callable[[str, int, int], None]
"""Told the stage ("prefill", "replay", ...), the work done and the work in all."""


def no_progress(stage: str, done: int, total: int) -> None:
    """For a caller that does not watch."""


@dataclass(frozen=True)
class Reader:
    """One sequence's tokens in a forward call: a chunk of a text, a replay, or a decode step under a press."""

    runner: Runner
    backend: Backend
    position: int
    """The original position of the first token."""
    place: int
    """Where it stands for RoPE. That differs only after a rerotation, or after an image on Qwen-VL."""
    rope_length: int
    seed: int | None = None
    span: slice | None = None
    """Which of the call's tokens these are, if not all."""

    def read(
        self, index: int, call: Call, past: Entries, skip: bool = False, shared: Sequence[StoredEntries] = ()
    ) -> tuple[Tensor, Entries]:
        """A layer's attention output, and `past` with the new entries. With `skip`, the output may be void.

        The `shared` entries come before `past`, and are only attended to.
        """
        pause()
        queries, (keys, values) = call.tensors()[0], self.runner.new_entries(index, call)
        if self.span is not None:
            queries, keys, values = queries[:, :, self.span], keys[:, self.span], values[:, self.span]
        entries = self.runner.computed(past.to(keys.device, past.keys.dtype)).extended(keys, values, self.position)
        images = call.images
        if images is not None and images.starts is not None:
            entries = entries.placed(images.starts + self.place)
        if skip and self.runner.ends_in_attention:
            return self.runner.skip_rest(call), entries
        earlier = (self.runner.computed(part.to(keys.device, part.keys.dtype)) for part in shared)
        seen, whole = Entries.joined([*earlier, entries]) if shared else entries, not (self.position or self.span)
        return attend_text(self.backend, index, call, queries, seen, self.position, whole), entries

    def tokens(self, call: Call) -> Tokens:
        span = self.span or slice(None)
        queries, hidden = call.tensors()[0][:, :, span], call.block_kwargs["hidden_states"][0, span]
        steps = torch.arange(len(hidden), device=hidden.device)
        starts = steps if call.images is None or call.images.starts is None else call.images.starts[:-1].to(steps)
        return Tokens(
            queries, hidden, steps + self.position, starts + self.place, {} if self.span else call.block_kwargs
        )

    def layer(self, index: int, call: Call, entries: Entries) -> Layer:
        """What a press sees."""
        return Layer.of(self.runner.site(index, self.rope_length, call), entries, self.tokens(call), self.seed)


@dataclass(frozen=True, eq=False)
class Replayed:
    """One layer of a replay pass, as its attention runs."""

    layer: int
    """Its place in `Prefill.layers`."""
    tokens: Tokens
    keys: Tensor
    """[H, T, d], the replayed tokens' own."""
    values: Tensor
    output: Tensor
    """[H, G, T, dv], before the output projection."""


@dataclass(frozen=True, eq=False)
class Prefill:
    """A context that has been read, as `press_context` takes it and gives it back."""

    runner: Runner
    backend: Backend
    prompts: Prompts
    token_ids: Sequence[int]
    """All that has been read so far."""
    layers: Sequence[Entries]
    """One for each attention layer; `runner.pressed` lists those to press. A shared layer has its source's."""
    start: int = 0
    """The first token that is new to the press. Earlier ones have been pressed before."""
    n_opening: int = 0
    """How many of the first tokens are the chat template's and not the user's."""
    rope_length: int = 0
    seed: int | None = None
    progress: Progress = no_progress
    report: Mapping[str, Any] = field(default_factory=dict)
    """What the press has to tell the user, in JSON's types. It ends up in `CompressedContext.report`."""
    state: State = field(default_factory=dict)
    """What the context has left in the mixers of a hybrid model."""
    has_ids: bool = True
    """False if the model was given embeddings or pixels, so that `token_ids` does not say what it read."""
    n_pinned: int = 0
    """How many of the first tokens stay whole where they fit."""
    n_prompt: int | None = None
    """How many tokens came before the answer, if it holds part of one."""
    bits: Bits | None = None
    """The widths in which the result will be stored."""
    codes: Mapping[int, StoredEntries] = field(default_factory=dict)
    """By the model's layer number, entries that are rounded already. Those of them that stay keep their codes."""
    shared: Sequence[Segment] = ()
    """The segments that come before `layers`. There are none where a press is to act."""
    memo: Memo = field(default_factory=Memo, init=False)
    """Shared by the presses that are given this very prefill."""

    @property
    def next_position(self) -> int:
        return max((entries.next_position for entries in self.layers), default=len(self.token_ids))

    def layer(self, index: int) -> Layer:
        """`layers[index]` as a press sees it, without `tokens`."""
        return Layer.of(
            self.runner.site(index, self.rope_length), self.runner.computed(self.layers[index]), seed=self.seed
        )

    def with_bits(self, bits: Bits | None) -> Prefill:
        """For one of the widths of a sweep, which all share the memo."""
        copy = replace(self, bits=bits)
        vars(copy)["memo"] = self.memo
        return copy

    def with_layers(self, changed: Mapping[int, Entries]) -> Prefill:
        """A copy with some layers replaced, each by the `pack()` of a pressed layer."""
        return replace(self, layers=[changed.get(i, self.layers[i]) for i in self.runner.holders])

    def replay(
        self, tokens: Sequence[int] | Tensor, observe: Callable[[Replayed], None], output: bool = False
    ) -> Tensor:
        """Run token ids, or embeddings [T, D], after the context, which stays as it is.

        With `output`, gives the final hidden states [T, D]; without, the last MLP is skipped and the result is void.
        Under `torch.enable_grad()`, gradients reach the keys, values and biases of the context that require them.
        """
        if not self.has_ids:
            raise ValueError(
                "this press replays the context, so the model must be given input_ids, not embeddings. "
                "With images, use the pipeline"
            )
        runner, n_read = self.runner, len(self.token_ids)
        reader = Reader(runner, self.backend, n_read, self.next_position, self.rope_length)

        def attend(index: int, call: Call) -> Tensor:
            past = self.layers[index].to(call.key.device, self.layers[index].keys.dtype)
            if (result := attend_differentiably(runner, index, call, past, n_read)) is None:
                result, _ = reader.read(index, call, past)
            observe(Replayed(index, reader.tokens(call), call.key[0], call.value[0], result))
            return result if output or index + 1 < len(self.layers) else runner.skip_rest(call)

        return runner.read(tokens, reader.place, self.rope_length, attend, self.state)
