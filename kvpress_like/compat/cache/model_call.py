"""One call of a model on a `Cache`: what it reads, and at which positions."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...compress.method import Method
from ...kv.entries import Entries
from ...kv.needs import Needs
from ...model.cache import cache_in
from ...model.runner import Runner
from ...prefill import Progress, no_progress
from ...support.namesakes import ours
from .intercept import this_thread
from .layers import KEPT, Kept, RaggedLayer, columns, kept_of, lay_out, real_tokens

READ = "kvpress_like_ids"


@dataclass(eq=False)
class PressScope:
    """One `with press(model)` block. The pipeline also gives what such a block has to guess, `n_opening` on."""

    press: Method | None
    prompts: Callable[[], Any] = lambda: None
    n_opening: int | None = None
    seed: int | None = None
    progress: Progress = no_progress
    rope_length: int | None = None
    prefilling: bool | None = None
    layer_calls: list[Any] | None = None
    """If given, it collects each block and its `LayerCall`, for a press that edits the cache behind our back."""
    calls: WeakKeyDictionary[Any, ModelCall] = field(default_factory=WeakKeyDictionary)
    """The latest call on each cache. One that has ended does not keep its cache alive."""
    report: dict[str, Any] = field(default_factory=dict)
    thread: int = field(default_factory=threading.get_ident)


class ModelCall:
    """Made from the model's arguments before it runs, some of which it corrects: see `changes`."""

    def __init__(self, runner: Runner, scopes: Sequence[PressScope], module: Any, inputs: dict[str, Any]) -> None:
        self.runner, self.scope, self.module, self.outer = runner, scopes[0], module, this_thread.call
        self.presses = [ours(scope.press) for scope in scopes if scope.press is not None]
        self.cache = cache_in(inputs)
        self.ids: Any = inputs.get("input_ids")
        self.mask: Any = inputs.get("attention_mask")
        self.changes: dict[str, Any] = {}
        self.latest: Any = None
        """The `LayerCall` of the block that is running."""
        self.shared: dict[int, list[Entries]] = {}
        """By layer, the rows that it attended to, for the layers that read its keys."""
        self.finishers: dict[int, Method] = {}
        """The presses that have yet to see all layers at once."""
        self.states: dict[tuple[int, int, int], dict[str, Any]] = {}
        """What decode-time presses remember, by press, layer and row."""
        self.given_ids: list[list[int]] | None = None
        self.stamp: Any = None
        tokens = inputs["inputs_embeds"] if self.ids is None else self.ids
        (self.batch, self.count), self.device = tokens.shape[:2], tokens.device

        self.seen, kept = self._earlier()
        self.prefilling = not self.seen if self.scope.prefilling is None else self.scope.prefilling
        self.pressed, self.moved = bool(kept.rows), kept.moved
        if self.prefilling:
            self._prepare()
        elif self.cache is not None:
            self._go_on()
        self.real = real_tokens(self.mask, self.batch, self.count, self.device)
        if not (isinstance(self.mask, Tensor) and self.mask.dim() == 2):
            self.mask = self.real
        self.padded, self.columns = not self.mask.all(), self.seen + self.count
        since = self.real_since(self.columns - kept.columns).sum(1).tolist()
        before = [(held.n_read, held.next_position) for held in kept.rows] or [(0, 0)] * self.batch
        self.n_read = [n_read + n for (n_read, _), n in zip(before, since, strict=True)]
        """For each row, the tokens read once this call is over."""
        ends = [position + n for (_, position), n in zip(before, since, strict=True)]
        self.places = self._places(inputs.get("position_ids"), ends)
        rope_length = self.scope.rope_length
        self.rope_length = runner.rope_lengths.at(int(self.places.max()) + 1) if rope_length is None else rope_length

    def _earlier(self) -> tuple[int, Kept]:
        """The columns that the cache has read, and the note of one of its pressed layers."""
        layers = [] if self.cache is None else self.cache.layers
        layers = [layers[index] for index in self.runner.storing_layers if index < len(layers)]
        for layer in layers:
            if (kept := kept_of(layer)) is None or isinstance(layer, RaggedLayer):
                continue
            if not layer.is_initialized:  # it was reset
                delattr(layer, KEPT)
            elif layer.get_seq_length() < kept.rows[0].entries.lengths[0]:
                raise ValueError("the cache was cut inside its compressed part, as speculative generation does")
            elif len(kept.rows) != self.batch:  # it was repeated for beams or samples
                rows = [kept.rows[b * len(kept.rows) // self.batch] for b in range(self.batch)]
                setattr(layer, KEPT, replace(kept, rows=rows))
        first = next((layer for layer in layers if kept_of(layer)), layers[0] if layers else None)
        return (0, Kept()) if first is None else (columns(first), kept_of(first) or Kept())

    def _prepare(self) -> None:
        if self.cache is not None:
            lay_out(self.cache, self.runner.model.config)
        if self.ids is None or not self.presses:
            return
        real = real_tokens(self.mask, self.batch, self.count, self.device)
        rows = self.given_ids = [ids[own].tolist() for ids, own in zip(self.ids, real, strict=True)]
        rows = [list(self.presses[0].prepare(row)[1]) for row in rows]
        if rows != self.given_ids:
            ids = pad_sequence([self.ids.new_tensor(row) for row in rows], True, -1, padding_side="left")
            self.ids, self.mask, self.count, self.moved = ids.clamp(min=0), (ids >= 0).long(), ids.shape[1], True
            self.changes.update(input_ids=self.ids, attention_mask=self.mask)

    def _go_on(self) -> None:
        if (last := self.scope.calls.get(self.cache)) is not None:
            if any(press.needs & Needs.STEPS for press in self.presses) and last.stamp is not self._stamp():
                raise ValueError("a decode-time press cannot follow a cache that beams or speculation rearrange")
            self.states = last.states
        if self.pressed:
            self._line_up()

    def _line_up(self) -> None:
        """Callers count tokens by a mask or by the cache's length, and a press has made those disagree."""
        read, length = getattr(self.cache, READ, None), int(self.cache.get_seq_length())
        if self.ids is not None and read is not None and read.shape == (self.batch, self.seen):
            # `generate` takes whatever lies beyond the cache's length for new, evicted tokens too.
            again = self.seen - length
            if 0 < again < self.count and self.ids[:, :again].equal(read[:, length:]):
                self.ids, self.count = self.ids[:, again:], self.count - again
                self.changes["input_ids"] = self.ids
        if isinstance(self.mask, Tensor) and self.mask.dim() == 2:
            if self.mask.all():
                self.mask = None
            elif self.mask.shape[1] > self.seen + self.count:  # the press took tokens out of the prompt
                self.mask = torch.cat([self.mask[:, : self.seen], self.mask[:, -self.count :]], 1)
            self.changes["attention_mask"] = self.mask

    def _places(self, given: Tensor | None, ends: list[int]) -> Tensor:
        """[B, T]. The caller's positions stand, unless it gave none or cannot know where the text goes on."""
        if given is not None and not self.moved and "input_ids" not in self.changes:
            return given[(0,) * (given.dim() - 2)].expand(self.batch, -1)
        if not self.pressed and not self.moved:
            return torch.arange(self.seen, self.columns, device=self.device).expand(self.batch, -1)
        steps = (self.real.cumsum(1) - 1).clamp(min=0) - self.real.sum(1, keepdim=True)
        self.changes["position_ids"] = steps + steps.new_tensor(ends)[:, None]
        return self.changes["position_ids"]

    def real_since(self, count: int) -> Tensor:
        """[B, count]: which of the last `count` tokens, this call's included, are not padding."""
        known = self.mask[:, max(0, self.mask.shape[1] - count) :].bool()
        return torch.cat([known.new_ones(self.batch, count - known.shape[1]), known], 1)

    def prepared(self, press: Method, b: int) -> Method:
        """The press to run on row b of a prefill."""
        return press if self.given_ids is None else ours(press.prepare(self.given_ids[b])[0])

    def _stamp(self) -> Any:
        """Changes when anyone else touches the cache."""
        if not self.runner.pressed:
            return None
        layer = self.cache.layers[self.runner.specs[self.runner.pressed[0]].index]
        return kept_of(layer) if isinstance(layer, RaggedLayer) else layer.keys

    def close(self) -> None:
        """Note what the next call, or the end of the scope, needs to know of this one."""
        if self.scope.rope_length is None:  # the caller is not the pipeline, so `_line_up` needs the ids
            nothing = self.real.new_empty(self.batch, 0, dtype=torch.long)
            read: Any = getattr(self.cache, READ, None) if self.seen else nothing
            known = self.ids is not None and read is not None and read.shape == (self.batch, self.seen)
            setattr(self.cache, READ, torch.cat([read, self.ids], 1) if known else None)
        self.scope.calls[self.cache] = self
        self.stamp, self.cache = self._stamp(), None
