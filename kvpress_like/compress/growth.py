"""Growing a context: reading more tokens onto its entries, and pressing it again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from ..backends.base import Backend
from ..kv.bits import Bits, fewer
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.entries import PLACE
from ..kv.needs import Needs
from ..kv.quantized import rounds
from ..kv.stored import snapshot
from ..model.runner import Runner, own_settings
from ..model.vision.images import images_in
from ..prefill import Prefill
from ..support.memo import Clock
from ..support.namesakes import is_users
from .ceiling import CHUNK, LEAST_BUDGET, LONGEST_TAIL, TAIL_SHARE, Ceiling
from .compressor import Compressor, closed
from .contexts import changed, held_by, unmarked
from .encoding import encoded
from .options import PrefillOptions
from .peaks import peaks
from .pressing import after_prefill, backend_for, mean_length, n_queries
from .reading import read, read_again, read_chunk
from .thinning import without_results

OUTLAST = (
    "With max_cache_bytes and no press, or KeyRerotationPress, an answer or a chat can outlast the model's positions"
)
REPLAY_ROOM = 96  # the positions that a press needs after a text, to read it again
LEAST_QUERIES = 64  # for a press that reads all new tokens, where few are new
COMPACTION_QUERIES = 32  # a compaction may always read this many again, however short its tail


@contextmanager
def for_presses(device: torch.device) -> Iterator[None]:
    """Not inference mode, whose tensors a press could not take gradients through."""
    with torch.inference_mode(False), torch.no_grad(), own_settings(device):
        yield


@dataclass(frozen=True)
class Growth:
    """One way to keep contexts to a size: a press with its ratio, budget or ceiling."""

    compressor: Compressor
    config: CompressionConfig
    options: PrefillOptions = field(default_factory=PrefillOptions)

    @cached_property
    def backend(self) -> Backend:
        return backend_for(self.compressor.backend, self.config.method)

    @property
    def runner(self) -> Runner:
        return self.backend.runner

    def on(self, context: CompressedContext) -> "Growth":
        """For this context. One that holds expanded latents stays so, whatever the press."""
        backend = self.compressor.backend.for_context(context)
        same = backend is self.compressor.backend
        return self if same else replace(self, compressor=replace(self.compressor, backend=backend))

    @cached_property
    def ceiling(self) -> Ceiling | None:
        return None if self.config.max_cache_bytes is None else Ceiling(self.runner, self.config)

    def extended(
        self,
        context: CompressedContext,
        ids: Sequence[int] = (),
        room: int = 0,
        n_prompt: int | None = None,
        earlier: CompressedContext | None = None,
    ) -> CompressedContext:
        """With these tokens read and the whole at its size, less the `room` of so many tokens.

        `n_prompt` is where the answer begins, if the context ends with part of one. `earlier` is the context that it
        has grown from: see `read_again`.
        """
        if (own := self.on(context)) is not self:
            return own.extended(context, ids, room, n_prompt, earlier)
        check_unseen_images(self.runner, self.config, context)
        context, total = self.adopted(context), context.n_tokens + len(ids)
        sized, options = self.compressor.sized(self.config, replace(self.options, room=room), total, budgeted=True)
        sized = replace(sized, bits=fewer(context.bits, sized.bits))
        n_pressed, end = context.n_pressed, context.next_position + len(ids)
        unnoted = sized.takes_notes and n_pressed < context.n_tokens and bool(ids or sized.needs & Needs.STEPS)
        over = not ids and self._is_over(context, self._length(context), n_pressed, sized, room)
        narrows = self._narrows(context, sized.bits if over or ids else fewer(context.bits, self.config.bits))
        if ids or unnoted or over or narrows:
            with for_presses(self.runner.device):
                context = encoded(self.runner, context, None)
                if ids and not narrows and self._keeps_all(context, ids, sized):
                    n_pressed = n_pressed if sized.needs & Needs.CONTEXT else total
                    context = self._added(context, ids, options.chunk_size, n_pressed)
                else:
                    prefill = self._opened(context, end, n_prompt)
                    excess = mean_length(prefill) + len(ids) - (sized.budget or total)
                    if self.options.old_results and excess > 0:
                        prefill = without_results(prefill, self.options.old_results, excess)
                    if unnoted:
                        prefill = self._pressed(prefill, replace(sized, budget=sized.budget and total), earlier)
                    if ids:
                        [(prefill, _)] = read(prefill, ids, [sized], options.chunk_size, Clock())
                    elif self._is_over(context, mean_length(prefill), prefill.start, sized, room):
                        prefill = self._pressed(prefill, sized, earlier)
                    context = closed(context, prefill, sized.bits)
            context = replace(context, peaks=peaks(self.runner, sized, total, len(ids), options.chunk_size))
        with for_presses(self.runner.device):
            return encoded(self.runner, self.within(context, room, n_prompt), self.config.codec)

    def after_turn(self, before: CompressedContext, grown: CompressedContext) -> CompressedContext:
        """`grown` is `before` and a turn. Under a budget or a ratio, the turn stays whole if it takes at most half.

        As under a ceiling, a compaction then makes room for the next turns too.
        """
        if (own := self.on(grown)) is not self:
            return own.after_turn(before, grown)
        turn, budget = grown.token_ids[before.n_tokens :], self.config.final_budget(grown.n_tokens)
        if self.ceiling or budget is None or not len(turn) * 2 <= budget < self._length(grown):
            return self.extended(grown, earlier=before)
        spare = budget - len(turn) - max(before.n_pinned, self.options.n_pinned) - LEAST_BUDGET
        history = self.extended(before, room=len(turn) + max(0, min(spare // TAIL_SHARE, LONGEST_TAIL)))
        with for_presses(self.runner.device):
            whole = self._added(history, turn, CHUNK, history.n_pressed)
        return self.extended(whole)

    def check_replays(self, end: int) -> None:
        """Refuse a sequence that would leave its press no positions to replay at, if compacted at position `end`."""
        if self.config.press is not None and not self.config.needs & Needs.NEW_POSITIONS:
            compressor, start = self.compressor, max(0, end - CHUNK)
            prefill = Prefill(self.runner, self.backend, compressor.prompts, range(end), [], start)
            try:
                self.config.method.check_room(prefill)
            except ValueError as error:
                raise ValueError(f"{error}, or lower max_new_tokens. {OUTLAST}") from None

    def within(self, context: CompressedContext, room: int = 0, n_prompt: int | None = None) -> CompressedContext:
        """Pressed further if it passes the ceiling: a press may round its budget up, or store more for each entry."""
        budget = context.n_tokens
        while self.ceiling is not None and (missing := min(room, 1 + room * 3 // 4) - self.ceiling.room(context)) > 0:
            context = held_by(self.runner, context)
            prefill = self._opened(context, context.next_position, n_prompt)
            if (budget := min(budget, int(mean_length(prefill))) - self.ceiling.entries_for(missing, context)) < 1:
                raise ValueError(
                    f"{type(self.config.press).__name__} cannot bring this context of {context.nbytes} bytes under "
                    f"max_cache_bytes={self.ceiling.max_bytes}: raise it, or use another press"
                )
            with for_presses(self.runner.device):
                smaller = CompressionConfig(self.config.press, budget, bits=context.bits)
                context = closed(context, self._pressed(prefill, smaller))
        return context

    def adopted(self, context: CompressedContext) -> CompressedContext:
        """The same entries, remembering this way to grow. What another press has noted on them is dropped."""
        layers, same = held_by(self.runner, context).layers, same_press(self.config, context)
        return changed(
            context,
            layers=layers if same else layers.map(unmarked),
            config=self.config.remembered(),
            n_pressed=context.n_pressed if same else 0,
            n_pinned=max(context.n_pinned, self.options.n_pinned),
            decode_press=snapshot(self.config.press) if self.config.needs & Needs.STEPS else context.decode_press,
            model=self.compressor.identity,
            texts=[replace(one, apart=False) if one.apart else one for one in context.texts],
        )

    def _length(self, context: CompressedContext) -> float:
        """`mean_length`, without opening the context."""
        return context.layers.mean_length(self.runner.specs[i].index for i in self.runner.pressed)

    def _narrows(self, context: CompressedContext, bits: Bits | None) -> bool:
        return bits != context.bits and any(rounds(bits, spec.dtype) for spec in self.runner.specs)

    def _is_over(
        self, context: CompressedContext, length: float, n_pressed: int, sized: CompressionConfig, room: int
    ) -> bool:
        if self.ceiling is not None:
            return self.ceiling.room(context) < room
        budget = sized.in_windows(self.runner.pressed_windows).budget
        slack = self.config.budget is None  # a ratio over all heads leaves a fraction of an entry more in each
        return sized.press is not None and (n_pressed < context.n_tokens if budget is None else length > budget + slack)

    def _keeps_all(self, context: CompressedContext, ids: Sequence[int], sized: CompressionConfig) -> bool:
        """Whether the context's segments would come through the press unchanged, so that it need not see them."""
        if not context.layers.segments or images_in(ids) or sized.press is None:
            return bool(context.layers.segments) and not images_in(ids)
        if sized.takes_notes or sized.needs & (Needs.STEPS | Needs.WINDOWS | Needs.NEW_POSITIONS):
            return False
        longest = max(context.layers.mean_length([self.runner.specs[i].index]) for i in self.runner.pressed)
        plain = all(one.has_ratio and not is_users(one) for one in sized.family)
        return plain and sized.budget is not None and longest + len(ids) <= sized.budget

    def _added(
        self, context: CompressedContext, ids: Sequence[int], size: int | None, n_pressed: int
    ) -> CompressedContext:
        """With these tokens read, and no press. Each chunk is a segment."""
        end, total, size = context.next_position + len(ids), context.n_tokens + len(ids), size or max(1, len(ids))
        for first in range(0, len(ids), size):
            before = self._opened(context, end, added=True)
            [(prefill, _)] = read_chunk(before, ids[first : first + size], [CompressionConfig()], Clock(), total)
            context = closed(context, replace(prefill, start=n_pressed))
        return context

    def _pressed(self, prefill: Prefill, sized: CompressionConfig, earlier: CompressedContext | None = None) -> Prefill:
        length, new = len(prefill.token_ids), len(prefill.token_ids) - prefill.start
        if sized.press is None or not length:
            return prefill
        if not (sized.needs & Needs.LAYERS or sized.takes_notes):
            return after_prefill(sized, prefill)
        if (count := n_queries(sized.method)) is None:
            count = new if sized.budget is None else max(new, LEAST_QUERIES)
            if not sized.takes_notes:
                count = min(count, max(CHUNK, int(mean_length(prefill))))
        elif prefill.n_prompt is not None:  # in mid-answer, where reading again adds to the cost of every token
            count = min(count, max(COMPACTION_QUERIES, new // 4))
        n_text = length - self.runner.after_images(prefill.token_ids)  # an image cannot be read again
        return read_again(prefill, max(1, min(count, n_text)), sized, earlier)

    def _opened(
        self, context: CompressedContext, end: int, n_prompt: int | None = None, added: bool = False
    ) -> Prefill:
        """`end` is the position that its tokens will reach."""
        n_opening, as_stored = self.compressor.prompts.n_opening(context), added or self.config.layerwise
        prefill = self.compressor.opened(self.backend, context, self.options, n_opening, as_stored, added)
        rope_length = self.runner.rope_lengths.at(min(end, self.runner.position_limit or end))
        return replace(prefill, rope_length=max(context.rope_length, rope_length), n_prompt=n_prompt)


def has_unseen_images(runner: Runner, config: CompressionConfig, context: CompressedContext) -> bool:
    """Whether the press would have to read the context's images again, of which only the entries are left."""
    end = runner.after_images(context.token_ids) if config.needs & Needs.CONTEXT or config.takes_notes else 0
    marked = end and any(one.marks.keys() - {PLACE} for one in context.layers.first.values())
    return bool(end) and not (marked and end <= context.n_pressed and same_press(config, context))


def same_press(config: CompressionConfig, context: CompressedContext) -> bool:
    """Whether the context was made by this press, at any ratio."""
    return config.description == (context.config or CompressionConfig()).description


def check_unseen_images(runner: Runner, config: CompressionConfig, context: CompressedContext) -> None:
    if has_unseen_images(runner, config, context):
        raise ValueError(
            f"{type(config.press).__name__} would have to read this context's images again, and they are gone: "
            f"compress the images with it in the first place, or give a press such as SnapKVPress"
        )
