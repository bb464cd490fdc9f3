"""A step's attention in two Triton kernels. `plan.py` describes the records that they read.

Nothing that changes from step to step is an argument: addresses and lengths come from the plan, so one CUDA graph
serves every context.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ..sources import COLUMNS, SourceTable
from .codes import decoded, pointer_at, rotated_queries, store_rotated_back
from .plan import Tile, Token

TABLE, FIRST, COUNT, PROGRAM, SPLITS, PARTS, LENGTH, SLOT, CAPACITY = map(tl.constexpr, range(len(Tile._fields)))
CONTEXT, TAIL, DEPTH, POSITION, N_SEGMENTS = map(tl.constexpr, range(len(Token._fields)))
KEYS, VALUES, BIAS, AGES, OFFSETS = (
    tl.constexpr(SourceTable._fields.index(n)) for n in ("keys", "values", "bias", "ages", "offsets")
)
SCALES, ANCHORS, ROTATION, BITS = map(tl.constexpr, COLUMNS)
TILE_SIZE, TOKEN_SIZE = tl.constexpr(len(Tile._fields)), tl.constexpr(len(Token._fields))
HIDDEN = tl.constexpr(-1e30)  # finite, so that a part with nothing visible merges with weight 0 and not NaN


@triton.jit
def _table(tile, table_row):
    return tl.load(tile + TABLE).to(tl.pointer_type(tl.int64)) + table_row


@triton.jit
def _states(address, like):
    return pointer_at(address, like.dtype.element_ty)


@triton.jit
def _offset(table, length, head):
    """Where a head starts among a source's entries. A segment has `length` 0, and a pool's table has offsets 0."""
    return (tl.load(table + OFFSETS + head) + head * length).to(tl.int32)


@triton.jit
def _share(tile, table, length, H: tl.constexpr):
    """The entries that each of a tile's programs takes."""
    splits = tl.maximum(tl.load(tile + SPLITS).to(tl.int32), 1)
    return tl.maximum((_offset(table, length, H) + splits - 1) // splits, 1)


@triton.jit
def _reach(position, WINDOW: tl.constexpr, CHUNKED: tl.constexpr):
    """`AttentionParams.reach`."""
    return (position % WINDOW + 1 if CHUNKED else position * 0 + WINDOW).to(tl.int32)


@triton.jit
def _age(ages, n, head_end, inside):
    """How far entries stand before the end of their head: by `Entries.ages` at this address, or else by their count."""
    age = head_end - n
    if ages != 0:
        age = tl.load(ages.to(tl.pointer_type(tl.float32)) + n, inside, 0.0).to(tl.int32)
    return age


@triton.jit
def _capped(scores, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 / (1 + tl.exp(scores * (-2 / SOFTCAP))) - 1)  # tanh
    return scores


@triton.jit(do_not_specialize=["table_row"])
def attend_shares(
    queries,
    owners,
    tiles,
    tokens,
    parts,
    totals,
    table_row,
    scaling,
    H: tl.constexpr,
    G: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DQ: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_DK: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
):
    """A tile's queries [T, H·G, DQ] against one equal share of its source, whichever heads that share touches.

    Split s leaves its output for head h, and the log of its denominator, in the token's part number s + h.
    A launch serves the sources of one pair of widths, which are 0 for entries in the model's dtype.
    On latents, a query's channels beyond DK multiply the values.
    """
    owner = tl.load(owners + tl.program_id(0))
    if owner >= 0:
        tile = tiles + owner * TILE_SIZE
        table, length = _table(tile, table_row), tl.load(tile + LENGTH)
        keys, values = _states(table + KEYS, queries), _states(table + VALUES, queries)
        bias, ages = tl.load(table + BIAS), tl.load(table + AGES)
        biases = bias.to(tl.pointer_type(tl.float16 if KEY_BITS else tl.float32))
        slot, capacity = tl.load(tile + SLOT), tl.load(tile + CAPACITY)

        split = tl.program_id(0) - tl.load(tile + PROGRAM).to(tl.int32)
        share = _share(tile, table, length, H)
        begin, end = split * share, (split + 1) * share
        heads = tl.minimum(tl.arange(0, BLOCK_H), H - 1)
        real = tl.arange(0, BLOCK_H) < H
        first_head = tl.sum((real & (_offset(table, length, heads + 1) <= begin)).to(tl.int32), 0)
        end_head = tl.sum((real & (_offset(table, length, heads) < end)).to(tl.int32), 0)
        end_head *= ((tl.load(table + BITS) == KEY_BITS) & (tl.load(table + BITS + 1) == VALUE_BITS)).to(tl.int32)

        rows, dk, dv = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_DK), tl.arange(0, BLOCK_DV)
        block = tl.arange(0, BLOCK_N)
        key_block, value_block = block[:, None] * DK + dk[None, :], block[:, None] * DV + dv[None, :]
        live = rows < tl.load(tile + COUNT).to(tl.int32) * G
        token = tl.load(tile + FIRST).to(tl.int32) + rows // G
        first_part = (tl.load(tile + PARTS) + rows // G * (tl.load(tile + SPLITS) + H)).to(tl.int32) + split
        if WINDOW > 0:
            reach = _reach(tl.load(tokens + token * TOKEN_SIZE + POSITION, live, 0), WINDOW, CHUNKED)
            reach += (length - tl.load(tokens + token * TOKEN_SIZE + DEPTH, live, 0)).to(tl.int32)

        for head in range(first_head, end_head):
            head_end = _offset(table, length, head + 1)
            start, stop = tl.maximum(_offset(table, length, head), begin), tl.minimum(head_end, end)
            shift = (slot * H + head) * capacity - head * length  # a tail's heads have room between them
            query_row = (token * H + head) * G + rows % G
            query = queries + query_row * DQ
            q = tl.load(query[:, None] + dk[None, :], live[:, None] & (dk < DK)[None, :], 0.0)
            if DQ > DK:
                absorbed = tl.load(query[:, None] + DK + dv[None, :], live[:, None] & (dv < DV)[None, :], 0.0)
            top = tl.full([BLOCK_M], HIDDEN, tl.float32)
            total = tl.zeros([BLOCK_M], tl.float32)
            output = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
            low = start
            if KEY_BITS:
                # The softmax starts from the head's first entry, which is exact, if that lies in this share.
                key_anchors = _states(table + ANCHORS, queries) + 2 * head * DK + dk
                of_mean = tl.sum(q.to(tl.float32) * tl.load(key_anchors, dk < DK, 0.0).to(tl.float32)[None, :], 1)
                exact = tl.sum(q.to(tl.float32) * tl.load(key_anchors + DK, dk < DK, 0.0).to(tl.float32)[None, :], 1)
                if DQ > DK:
                    latent_anchors, wide = _states(table + ANCHORS + 1, queries) + dv, absorbed.to(tl.float32)
                    of_mean += tl.sum(wide * tl.load(latent_anchors, dv < DV, 0.0).to(tl.float32)[None, :], 1)
                    exact += tl.sum(wide * tl.load(latent_anchors + DV, dv < DV, 0.0).to(tl.float32)[None, :], 1)
                    absorbed = rotated_queries(query + DK, live, table + ROTATION + 1, DV, BLOCK_M, BLOCK_DV)
                here = (start == _offset(table, length, head)) & (start < stop)
                exact = _capped(exact * scaling, SOFTCAP) + tl.load(biases + start, here & (bias != 0), 0.0)
                if WINDOW > 0:
                    exact = tl.where(_age(ages, start, head_end, here) < reach, exact, HIDDEN)
                exact = tl.where(here, exact, HIDDEN)
                top, total = exact, total + 1
                q = rotated_queries(query, live, table + ROTATION, DK, BLOCK_M, BLOCK_DK)
                start += here.to(tl.int32)
                low = start // 8 * 8  # codes are packed in groups of eight entries
            for at in range(low, stop, BLOCK_N):
                n, entry = at + block, at + shift
                inside = n < stop
                if KEY_BITS:
                    inside &= n >= start
                    k = decoded(table + KEYS, table + SCALES, at, stop, queries, KEY_BITS, DK, BLOCK_N, BLOCK_DK)
                    v = decoded(
                        table + VALUES, table + SCALES + 1, at, stop, queries, VALUE_BITS, DV, BLOCK_N, BLOCK_DV
                    )
                else:
                    k = tl.load(keys + entry * DK + key_block, inside[:, None] & (dk < DK)[None, :], 0.0)
                    v = tl.load(values + entry * DV + value_block, inside[:, None] & (dv < DV)[None, :], 0.0)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if DQ > DK:
                    scores += tl.dot(absorbed, tl.trans(v), input_precision="ieee")
                if KEY_BITS:
                    scores += of_mean[:, None]
                scores = _capped(scores * scaling, SOFTCAP)
                if bias != 0:
                    scores += tl.load(biases + n, inside, 0.0)[None, :]
                scores = tl.where(inside[None, :], scores, HIDDEN)
                if WINDOW > 0:
                    scores = tl.where(_age(ages, n, head_end, inside)[None, :] < reach[:, None], scores, HIDDEN)
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
                total = total * decay + tl.sum(weights, 1)
                output = output * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
                top = new_top
            total = tl.maximum(total, 1e-30)
            part = (first_part + head) * G + rows % G
            if KEY_BITS:
                value_anchors = _states(table + ANCHORS + 1, queries) + 2 * head * DV
                of_first = tl.exp(exact - top) / total
                target, rotation = parts + part * DV, table + ROTATION + 1
                store_rotated_back(
                    target, live, output / total[:, None], of_first, value_anchors, rotation, DV, BLOCK_DV
                )
            else:
                kept = live[:, None] & (dv < DV)[None, :]
                tl.store(parts + part[:, None] * DV + dv[None, :], output / total[:, None], kept)
            tl.store(totals + part, top + tl.log(total), live)


@triton.jit
def _absorb(top, total, output, scores, values):
    """One step of a running softmax, over scores [N] and values [N, dv]."""
    new_top = tl.maximum(top, tl.max(scores, 0))
    weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
    return new_top, total * decay + tl.sum(weights, 0), output * decay + tl.sum(values * weights[:, None], 0)


@triton.jit(do_not_specialize=["table_row"])
def merge_shares(
    queries,
    new_keys,
    new_values,
    sinks,
    tiles,
    tokens,
    parts,
    totals,
    outputs,
    table_row,
    scaling,
    H: tl.constexpr,
    G: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DQ: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SINKS: tl.constexpr,
    BLOCK_DK: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_OWN: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
):
    """One query head of one token: attend to the step's own tokens, merge in the parts, and extend the tail."""
    token, query_head = tl.program_id(0), tl.program_id(1)
    head, record = query_head // G, tokens + token * TOKEN_SIZE
    dk, dv = tl.arange(0, BLOCK_DK), tl.arange(0, BLOCK_DV)
    result = tl.zeros([BLOCK_DV], tl.float32)  # what a padding token gets
    if tl.load(record + TAIL) >= 0:
        tail, depth = tiles + tl.load(record + TAIL) * TILE_SIZE, tl.load(record + DEPTH)
        top, total = tl.full([], HIDDEN, tl.float32), tl.full([], 0, tl.float32)
        if SINKS:
            top, total = tl.load(sinks + query_head).to(tl.float32), tl.full([], 1, tl.float32)
        output = tl.zeros([BLOCK_DV], tl.float32)

        query = queries + (token * H * G + query_head) * DQ
        q = tl.load(query + dk, dk < DK, 0.0).to(tl.float32)
        if DQ > DK:
            absorbed = tl.load(query + DK + dv, dv < DV, 0.0).to(tl.float32)
        earlier = (depth - tl.load(tail + LENGTH)).to(tl.int32)
        if WINDOW > 0:
            earlier = tl.minimum(earlier, _reach(tl.load(record + POSITION), WINDOW, CHUNKED) - 1)
        for at in range(token - earlier, token + 1, BLOCK_OWN):
            n = at + tl.arange(0, BLOCK_OWN)
            seen, own = n <= token, n * H + head
            k = tl.load(new_keys + own[:, None] * DK + dk[None, :], seen[:, None] & (dk < DK)[None, :], 0.0)
            v = tl.load(new_values + own[:, None] * DV + dv[None, :], seen[:, None] & (dv < DV)[None, :], 0.0)
            scores = tl.sum(k.to(tl.float32) * q[None, :], 1)
            if DQ > DK:
                scores += tl.sum(v.to(tl.float32) * absorbed[None, :], 1)
            scores = _capped(scores * scaling, SOFTCAP)
            top, total, output = _absorb(top, total, output, tl.where(seen, scores, HIDDEN), v.to(tl.float32))

        n_segments = tl.load(record + N_SEGMENTS).to(tl.int32)
        for source in range(n_segments + 1):
            number = tl.where(source < n_segments, tl.load(record + CONTEXT) + source, tl.load(record + TAIL))
            tile = tiles + number * TILE_SIZE
            table, length = _table(tile, table_row), tl.load(tile + LENGTH)
            share = _share(tile, table, length, H)
            start, stop = _offset(table, length, head), _offset(table, length, head + 1)
            end_split = tl.where(stop > start, (stop + share - 1) // share, 0)
            first_part = tl.load(tile + PARTS) + (token - tl.load(tile + FIRST)) * (tl.load(tile + SPLITS) + H) + head
            for first_split in range(start // share, end_split, BLOCK_PARTS):
                split = first_split + tl.arange(0, BLOCK_PARTS)
                inside, part = split < end_split, (first_part + split) * G + query_head % G
                partial = tl.load(parts + part[:, None] * DV + dv[None, :], inside[:, None] & (dv < DV)[None, :], 0.0)
                top, total, output = _absorb(top, total, output, tl.load(totals + part, inside, HIDDEN), partial)
        result = output / total

        # No program of either kernel reads the tail beyond the length it had before this step.
        if query_head % G == 0:
            pool = _table(tail, table_row)
            entry = (tl.load(tail + SLOT) * H + head) * tl.load(tail + CAPACITY) + depth
            key = tl.load(new_keys + (token * H + head) * DK + dk, dk < DK)
            value = tl.load(new_values + (token * H + head) * DV + dv, dv < DV)
            tl.store(_states(pool + KEYS, queries) + entry * DK + dk, key, dk < DK)
            tl.store(_states(pool + VALUES, queries) + entry * DV + dv, value, dv < DV)
    tl.store(outputs + (token * H * G + query_head) * DV + dv, result.to(outputs.dtype.element_ty), dv < DV)
