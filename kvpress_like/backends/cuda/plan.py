"""One model call as one int64 tensor: its tokens, and how its attention is shared out among the kernel's programs.

A source is a segment of a context, or one sequence's tail. A tile is a source and a run of tokens that attend to it.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ...kv.bits import Bits
from ...kv.segments import MOST_SEGMENTS
from ...model.layers.probe import LayerSpec
from ..base import end_to_end
from ..sources import Sources
from ..tails import Span

NARROW_ROWS, WIDE_ROWS = 16, 64  # queries in a tile, for a step of few tokens and for any other
HEAD_COST = 128  # starting on a head takes a program about as long as reading this many entries
LEAST_SHARE = 128


class Tile(NamedTuple):
    table: int
    first: int
    """The first token."""
    n_tokens: int
    program: int
    """The first of its programs."""
    splits: int
    """How many programs it has."""
    parts: int
    """Where its partial outputs start. Each token has splits + H of them."""
    length: int = 0
    """The tail's length before this call. Like the next two, 0 for a segment."""
    slot: int = 0
    capacity: int = 0


class Token(NamedTuple):
    context: int
    """Its tile on its context's first segment. Those on the others follow."""
    tail: int
    """Its tile on its tail, or -1 for padding."""
    depth: int
    """Its place in its tail."""
    position: int
    n_segments: int


class Sections(NamedTuple):
    """A plan on the device."""

    ids: Tensor
    positions: Tensor
    wanted: Tensor
    owners: Tensor
    """Each program's tile, or -1 for an idle one."""
    tokens: Tensor
    tiles: Tensor


@dataclass(frozen=True)
class CallShape:
    """All that the launches of a call depend on. Calls of one shape can share a graph."""

    tokens: int
    wanted: int
    tile_tokens: int
    programs: int
    """What the device runs at once. Each tile may need one more."""
    heads: int
    widths: frozenset[Bits] = frozenset()
    """Those of its quantized contexts. Each takes a launch of its own."""
    segments: int = 1
    """The most that a context may have."""

    @property
    def parts(self) -> int:
        return self.programs * self.tile_tokens + (1 + self.segments) * self.tokens * (self.heads + 1)

    @cached_property
    def sizes(self) -> list[int]:
        """Of the sections. They are even, since Triton compiles anew for an address that is aligned otherwise."""
        tiles = (1 + self.segments) * self.tokens
        sizes = [self.tokens, self.tokens, self.wanted, self.programs + tiles, self.tokens * len(Token._fields)]
        return [size + size % 2 for size in (*sizes, tiles * len(Tile._fields))]

    def sections(self, plan: Tensor) -> Sections:
        ids, positions, wanted, owners, tokens, tiles = plan.split(self.sizes)
        n_tiles = (1 + self.segments) * self.tokens
        records = tokens[: self.tokens * len(Token._fields)], tiles[: n_tiles * len(Tile._fields)]
        return Sections(ids[: self.tokens], positions[: self.tokens], wanted[: self.wanted], owners, *records)


class Planner:
    """Plans for one card. Its tables have a row for every layer, of which the kernel reads those on this card."""

    def __init__(self, specs: Sequence[LayerSpec], programs: int, device: torch.device) -> None:
        self.specs, self.programs, self.device = specs, programs, device
        self.heads, self.group = max(spec.n_heads for spec in specs), max(spec.group for spec in specs)
        # A wide tile of float32 or of larger heads would not fit in the registers and shared memory of every card.
        small = all(spec.dtype.itemsize == 2 and max(spec.key_size, spec.value_size) <= 128 for spec in specs)
        self.tile_tokens = [max(1, rows // self.group) for rows in (NARROW_ROWS, WIDE_ROWS if small else NARROW_ROWS)]
        self.sources = Sources(specs, device)

    def shape(self, tokens: int, wanted: int, spans: Sequence[Span] = ()) -> CallShape:
        narrow, wide = self.tile_tokens
        widths = frozenset(bits for span in spans if (first := span.segments[0][0]) and (bits := first.bits))
        most = max((len(span.segments) for span in spans), default=1)
        segments = most if most == 1 else max(most, MOST_SEGMENTS)  # so that a chat needs few graphs
        tile_tokens = narrow if tokens <= narrow else wide
        return CallShape(tokens, wanted, tile_tokens, self.programs, self.heads, widths, segments)

    def plan(self, spans: Sequence[Span], shape: CallShape) -> Tensor:
        """On the host. It is valid for as long as the spans are held and their pools do not grow."""
        done = 0
        tokens: list[int] = []
        runs: list[tuple[int, int, int, int, tuple[int, ...]]] = []  # table, first, count, cost, a tail's fields
        step, overhead = shape.tile_tokens, self.heads * HEAD_COST
        pools = {pool: self.sources.pool(pool).table.data_ptr() for pool in {span.pool for span in spans}}

        def add_runs(costs: Sequence[tuple[int, int]], count: int, *tail: int) -> int:
            """For each run of tokens, a tile on each of these tables. Gives the number of the first."""
            first = len(runs)
            for at in range(0, count, step):
                runs.extend((table, done + at, min(step, count - at), cost, tail) for table, cost in costs)
            return first

        for _, group in groupby(spans, lambda span: id(span.segments)):
            together, begin = list(group), done
            if len(together[0].segments) > shape.segments:
                raise ValueError("a context has more segments than the call's buffers have room for")
            sources = map(self.sources.segment, together[0].segments)
            costs = [(source.table.data_ptr(), source.entries + overhead) for source in sources]
            shared = add_runs(costs, sum(len(span.tokens) for span in together))
            for span in together:
                cost = span.start and span.start * self.heads + overhead
                own = add_runs([(pools[span.pool], cost)], len(span.tokens), span.start, span.slot, span.pool.capacity)
                for i in range(len(span.tokens)):
                    context = shared + (done - begin + i) // step * len(costs)
                    tokens += Token(context, own + i // step, span.start + i, span.position + i, len(costs))
                done += len(span.tokens)

        # Rounding down keeps the programs to one wave, of which a few stragglers would double the time.
        share = max(LEAST_SHARE, -(-sum(run[3] for run in runs) // shape.programs))
        owners: list[int] = []
        tiles: list[int] = []
        parts = 0
        for number, (table, first, count, cost, tail) in enumerate(runs):
            splits = cost and max(1, cost // share)
            tiles += Tile(table, first, count, len(owners), splits, parts, *tail)
            owners += [number] * splits
            parts += count * (splits + self.heads)

        plan = array("q")
        sections = *end_to_end(spans), owners, tokens, tiles
        for section, end, filler in zip(sections, accumulate(shape.sizes), (0, 0, 0, -1, -1, 0), strict=True):
            plan.extend(section)
            plan += array("q", [filler]) * (end - len(plan))
        return torch.frombuffer(plan, dtype=torch.int64)
