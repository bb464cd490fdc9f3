"""From `max_cache_bytes` to counts of entries and tokens."""

import sys
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..kv.bits import fewer
from ..kv.codes import GROUP, overhead, row_bytes
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..kv.quantized import SHORT, rounds
from ..model.runner import Runner
from .options import PrefillOptions

LEAST_BUDGET = 8  # entries per head
LEAST_TAIL, LONGEST_TAIL = 8, 1024  # tokens between two compactions
TAIL_SHARE = 4  # a compaction frees a quarter of the ceiling: less means more of them, and more means fewer entries
CHUNK = 4096  # tokens that a prefill reads at once, unless it is told
POSITION_BYTES = 4
RECALLED_BYTES = 8  # of a recalled entry, for its position and its bias
LADDER = {None: 1, (8, 8): 1, (6, 4): 1 / 8, (4, 4): 0}
"""Where the bits are ours to choose, they are the first in which this share of the tokens fits. See docs/memory.md."""
MOVING_LADDER = {None: 1, (8, 8): 0}
"""For keys that are moved, and so rounded, again and again."""


@dataclass(frozen=True)
class Ceiling:
    """Each method that takes `n_tokens` is about a context that has read so many, evicted or not."""

    runner: Runner
    config: CompressionConfig

    @property
    def max_bytes(self) -> int:
        """What recalled passages leave of it."""
        assert isinstance(self.config.max_cache_bytes, int)
        return self.config.max_cache_bytes - self.config.reserved * self._bytes(self.runner.holding, RECALLED_BYTES)

    def rounding(self, n_tokens: int, room: int = 0) -> "Ceiling":
        """This ceiling with its bits settled, for so many tokens beside a tail of `room` more."""
        if "bits" not in self.config.chosen:
            return self
        for bits, share in (MOVING_LADDER if self.config.needs & Needs.NEW_POSITIONS else LADDER).items():
            ceiling = Ceiling(self.runner, replace(self.config, bits=fewer(self.config.bits, bits), chosen=()))
            # A tail takes at most its usual share, however long the answer is.
            tokens, tail = (n_tokens, room) if share == 1 else (int((n_tokens + room) * share), min(room, self.tail(0)))
            if ceiling.unpressed_bytes(tokens, tail) <= self.max_bytes:
                break
        return ceiling

    def holds(self, n_tokens: int, room: int = 0) -> bool:
        """Whether the tokens fit with nothing evicted, beside a tail of `room` more."""
        most = self._most_positions
        size = self.rounding(n_tokens).unpressed_bytes(n_tokens, room)
        return size <= self.max_bytes and (most is None or n_tokens + room <= most)

    def check(self, n_tokens: int, answering: bool = False, n_more: int | None = 0) -> None:
        """Refuse a ceiling that cannot take these tokens and `n_more` after them; None is any number more."""
        room, total = LEAST_TAIL * answering, sys.maxsize if n_more is None else n_tokens + n_more
        own = self.rounding(n_tokens, total - n_tokens)
        pressed = own.fixed_bytes(total) + LEAST_BUDGET * own.head_bytes(total) + self._tail_bytes(room)
        if self.max_bytes < (least := min(pressed, own.unpressed_bytes(n_tokens, total - n_tokens))):
            state = self.runner.state_bytes * (1 + answering)
            beside = f" beside {state} bytes of recurrent state" if state else ""
            raise ValueError(
                f"max_cache_bytes is too small: it must be at least {least} here, which holds {LEAST_BUDGET} entries "
                f"per head{f' and {room} new tokens' * answering}{beside}, and it is {self.max_bytes}"
            )

    def tokens(self, n_tokens: int) -> int:
        """How many tokens would fill the ceiling, or the positions of a press that moves its keys."""
        count = (self.max_bytes - self.fixed_bytes(n_tokens) - self.runner.state_bytes) // self._token_bytes
        return min(count, self._most_positions or count)

    def tail(self, n_tokens: int) -> int:
        """The room that a compaction makes, in tokens."""
        return max(LEAST_TAIL, min(self.tokens(n_tokens) // TAIL_SHARE, LONGEST_TAIL))

    def beside_tail(self, n_tokens: int) -> int:
        """The bytes that leave a context the usual room."""
        return max(1, self.max_bytes - self.tail(n_tokens) * self._token_bytes)

    def longest_turn(self, context: CompressedContext) -> int:
        """The tokens that the context gives way to: half of the ceiling, unless its pinned tokens need more."""
        total, usual = self.tokens(context.n_tokens), self.tail(context.n_tokens)
        beside_pins = total - LEAST_BUDGET - context.n_pinned
        return max(usual, min(total // 2, beside_pins if beside_pins >= usual else total - LEAST_BUDGET))

    def budget(self, n_tokens: int, room: int = 0) -> int:
        """The entries per head that leave room for a tail of so many tokens."""
        if self.holds(n_tokens, room):
            return max(1, n_tokens)
        free = self.max_bytes - self.fixed_bytes(n_tokens) - self._tail_bytes(room)
        count, most = free // max(1, self.head_bytes(n_tokens)), self._most_positions
        if any(self.runner.pressed_windows):  # what a window cannot hold of its share goes to the other layers
            pressed, extra = self.runner.pressed, self._extra
            count = bisect_right(range(n_tokens + 1), free, key=lambda n: self._filled(pressed, n, extra)) - 1
        return max(1, count if most is None else min(count, most - max(room, most // 3)))

    def break_even(self, n_tokens: int) -> int:
        """The most entries per head with which a pressed context is no larger than an unpressed one."""
        whole = (n_tokens - (GROUP - 1) * self._rounds) * self._stored(self.runner.pressed)  # a last group has gaps
        return max(1, whole // max(1, self.head_bytes(n_tokens)))

    def entries_for(self, n_more: int, context: CompressedContext) -> int:
        """The entries per head that this context must give up for a tail of `n_more` tokens more."""
        own = Ceiling(self.runner, replace(self.config, bits=context.bits))
        return n_more * max(1, self._bytes(self.runner.pressed) // max(1, own.head_bytes(context.n_tokens)))

    def chunk_size(self, n_tokens: int) -> int:
        most = self._most_positions
        return CHUNK if most is None or n_tokens <= most else min(CHUNK, most // 3)

    def room(self, context: CompressedContext) -> int:
        """The tokens that can be added to this context; negative if it is too large itself."""
        latest = (context.layers.parts(number)[-1] for number in context.layers)
        notes = sum(len(entries.lengths) * entries.bookkeeping for entries in latest)
        free = self.max_bytes - context.nbytes
        free = min(free, max(0, free - self.runner.state_bytes))  # the first token also needs a state of its own
        count = free // (self.runner.token_bytes + notes)
        most = self._most_positions
        return count if most is None else min(count, most - context.next_position)

    @property
    def _most_positions(self) -> int | None:
        """For a press that moves its keys, positions run out as bytes do. A quarter is left for chunks and replays."""
        limit = self.runner.position_limit
        return limit - limit // 4 if limit is not None and self.config.needs & Needs.NEW_POSITIONS else None

    def _bytes(self, layers: Iterable[int], extra: int = 0) -> int:
        """Of one token in these layers, with `extra` bytes for each entry."""
        specs = (self.runner.specs[i] for i in layers)
        return sum(spec.token_bytes + spec.n_heads * extra for spec in specs)

    @property
    def _extra(self) -> int:
        """What a pressed entry is expected to have beside its key and value. `room` goes by what it does have."""
        placed = bool(self.config.needs & (Needs.NEW_POSITIONS | Needs.WINDOWS))
        return POSITION_BYTES * (1 + placed) + sum(one.entry_bytes for one in self.config.family)

    def _stored(self, layers: Iterable[int], extra: int = 0) -> int:
        """`_bytes` for a token of a context, which unlike those of a tail may be rounded."""
        if not self._rounds:
            return self._bytes(layers, extra)
        specs = (self.runner.specs[i] for i in layers)
        return sum(
            s.n_heads * (sum(map(row_bytes, (s.key_size, s.value_size), self.config.bits)) + extra) for s in specs
        )

    @property
    def _rounds(self) -> bool:
        return any(rounds(self.config.bits, spec.dtype) for spec in self.runner.specs)

    def head_bytes(self, n_tokens: int) -> int:
        short = self._rounds and n_tokens <= SHORT
        return self._stored(self.runner.pressed, self._extra - short * POSITION_BYTES // 2)

    @property
    def _token_bytes(self) -> int:
        return self._bytes(self.runner.holding, self._extra)

    def _tail_bytes(self, room: int, pressed: bool = True) -> int:
        """With its tail, the sequence of a hybrid has its own copy of the state."""
        token = self._token_bytes if pressed else self.runner.token_bytes
        return room and room * token + self.runner.state_bytes

    def fixed_bytes(self, n_tokens: int, pressed: bool = True) -> int:
        """The bytes that no press changes: windows, a hybrid's state, and what codes need for each head."""
        runner, extra = self.runner, self._extra if pressed else 0
        windows = self._filled([i for i in runner.holding if i not in runner.pressed], n_tokens, extra)
        whole = windows + (runner.state_bytes if n_tokens else 0)
        return whole + sum(
            overhead(spec.n_heads, size, bits, spec.dtype)
            for spec in (runner.specs[i] for i in runner.holding if self._rounds)
            for size, bits in zip((spec.key_size, spec.value_size), self.config.bits, strict=True)
        )

    def _filled(self, layers: Iterable[int], count: int, extra: int = 0) -> int:
        """The bytes of these layers with `count` entries in each head, or as many as its window has."""
        windows = ((i, self.runner.specs[i].window) for i in layers)
        return sum(min(count, window - 1 if window else count) * self._stored([i], extra) for i, window in windows)

    def unpressed_bytes(self, n_tokens: int, room: int) -> int:
        tail = self._tail_bytes(room, pressed=False)
        return self.fixed_bytes(n_tokens, pressed=False) + self._filled(self.runner.pressed, n_tokens) + tail


def sized(
    runner: Runner, config: CompressionConfig, options: PrefillOptions, n_tokens: int, budgeted: bool = False
) -> tuple[CompressionConfig, PrefillOptions]:
    """A ceiling as the budget and the chunks that it means for so many tokens. With `budgeted`, a ratio too."""
    if config.max_cache_bytes is not None:
        ceiling = Ceiling(runner, config).rounding(n_tokens, options.room)
        options = replace(options, chunk_size=options.chunk_size or ceiling.chunk_size(n_tokens))
        return CompressionConfig(
            config.press, ceiling.budget(n_tokens, options.room), bits=ceiling.config.bits
        ), options
    if budgeted and (budget := config.final_budget(n_tokens + options.room)) is not None:
        config = replace(config, budget=max(1, budget - options.room))
    if "press" in config.chosen:  # its notes on the entries must not outweigh those that it removes
        most = Ceiling(runner, config).break_even(n_tokens)
        config = replace(config, budget=most) if most < (config.final_budget(n_tokens) or 0) < n_tokens else config
    return config, options
