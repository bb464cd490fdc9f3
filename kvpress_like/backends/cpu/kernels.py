"""The CPU's matrix product, attention and whole decode step, in Numba. `jobs.py` describes the records that they read.

Each kernel takes `(begin, end, job)`, as a task of PyTorch's thread pool does. `job` points to its record, and is typed
as a pointer to the storage type of the weights or entries, so that Numba compiles the kernel for that type.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np
from numba import carray
from numba.extending import register_jitable

from ...kv.bits import HALF
from ...kv.codes import GROUP
from ..sources import COLUMNS, SourceTable
from .codes import address_of, from_float16, halves, levels, shorts, unpack
from .jobs import ATTENTION, BLOCK, LAYER, MATRIX, NORM, PRODUCT, STEP, TOKEN
from .vectors import (
    AHEAD,
    CODES_AHEAD,
    LANES,
    TILE,
    WIDEST,
    after,
    call,
    claim,
    dot_tile,
    exp,
    floats,
    integers,
    larger,
    mix_tile,
    narrow,
    on_stack,
    plus,
    stored,
    untyped,
    widen,
)

jitted = register_jitable(error_model="numpy")
dot_1, dot_2, dot_3, dot_4 = map(dot_tile, (1, 2, 3, 4))
mix_1, mix_3, mix_1_wide, mix_3_wide = (mix_tile(columns, width) for width in (1, TILE) for columns in (1, 3))
mix_4_wide = mix_tile(4, TILE)

ZERO, ONE, TWO, HIDDEN = map(np.float32, (0, 1, 2, -1e30))
ENTRIES = 128  # read at a time, so that they stay in the nearest cache for all queries
SCORES = WIDEST * ENTRIES
DEPTH, TOKENS = 1024, 48  # the part of x that one pass over a thread's weights takes
KEYS, VALUES, BIAS, AGES, OFFSETS = map(SourceTable._fields.index, ("keys", "values", "bias", "ages", "offsets"))
SCALES, ANCHORS, ROTATION, BITS = COLUMNS
MATRIX_BYTES = MATRIX.itemsize
ROOM = 2**15  # float32s of the stack that hold a block's unpacked keys, and as many for its values


@jitted
def dots(rows, count, stride, size, x, columns, out, out_stride, ahead=AHEAD):
    """out[c, r] += x[c] · rows[r] over `size` values. Both have their rows `stride` apart."""
    tiled, whole = count - count % TILE, size - size % LANES
    step = TILE if columns > WIDEST else max(TILE, tiled)  # rows that are read again should still be near
    for r in range(0, tiled, step):
        for c in range(0, columns, WIDEST):
            own, given, target = after(rows, r * stride), after(x, c * stride), after(out, c * out_stride + r)
            if min(WIDEST, columns - c) == 4:
                dot_4(own, step, given, stride, size, target, out_stride, ahead)
            elif columns - c > 2:
                dot_3(own, step, given, stride, size, target, out_stride, ahead)
            elif columns - c == 2:
                dot_2(own, step, given, stride, size, target, out_stride, ahead)
            else:
                dot_1(own, step, given, stride, size, target, out_stride, ahead)
    for r in range(0 if whole < size else tiled, count):
        for c in range(columns):
            total = ZERO
            for k in range(whole if r < tiled else 0, size):
                total = plus(total, widen(rows[r * stride + k]) * x[c * stride + k])
            out[c * out_stride + r] += total


@jitted
def rows_of(matrices):
    total = 0
    for m in range(len(matrices)):
        total += matrices[m].rows
    return total


def product(begin, end, job):
    work = carray(untyped(job), 1, PRODUCT)[0]
    matrices, size = carray(untyped(work.matrices), work.n_matrices, MATRIX), work.size
    total = rows_of(matrices)
    # Parts small enough that a thread which starts late holds nobody up.
    part, depth = min(64, max(1, total // (8 * TILE * work.threads))) * TILE, DEPTH if work.tokens > WIDEST else size
    while True:
        first, at = claim(integers(job)) * part, 0
        if first >= total:
            break
        for m in range(work.n_matrices):
            low, high = max(first, at), min(first + part, at + matrices[m].rows)
            for k in range(0, size if low < high else 0, depth):
                rows = after(stored(matrices[m].weight, job), (low - at) * size + k)
                for t in range(0, work.tokens, TOKENS):
                    x, out = after(floats(work.x), t * size + k), after(floats(work.out), t * work.width + low)
                    dots(rows, high - low, size, min(depth, size - k), x, min(TOKENS, work.tokens - t), out, work.width)
            at += matrices[m].rows


@jitted
def mix(values, size, count, weights, columns, out, ahead=AHEAD):
    """out[c] += Σ_n weights[c, n] · values[n], for up to `WIDEST` columns."""
    wide, whole, done = size - size % (TILE * LANES), size - size % LANES, 0
    while done < columns:
        own, target = after(weights, done * ENTRIES), after(out, done * size)
        taken = 1 if columns - done < 3 else WIDEST if columns == WIDEST and wide == whole else 3
        for k in range(0, wide, TILE * LANES):
            if taken == 4:
                mix_4_wide(after(values, k), size, count, own, ENTRIES, after(target, k), size, ahead)
            elif taken == 3:
                mix_3_wide(after(values, k), size, count, own, ENTRIES, after(target, k), size, ahead)
            else:
                mix_1_wide(after(values, k), size, count, own, ENTRIES, after(target, k), size, ahead)
        for k in range(wide, whole, LANES):
            if taken == 3:
                mix_3(after(values, k), size, count, own, ENTRIES, after(target, k), size, ahead)
            else:
                mix_1(after(values, k), size, count, own, ENTRIES, after(target, k), size, ahead)
        done += taken
    for k in range(whole, size):
        for c in range(columns):
            for n in range(count):
                out[c * size + k] += weights[c * ENTRIES + n] * widen(values[n * size + k])


@jitted
def reach(work, token):
    """`AttentionParams.reach`."""
    return token.position % work.window + 1 if work.chunked else work.window


@jitted
def running(work, first, head, split):
    """From token `first` on: the scaled queries, and a split's outputs, largest logits and sums, and spare room.

    The queries come in two parts: their channels for the keys, and on latents those for the values.
    """
    key_size, value_size, spare = work.key_size, work.value_size, max(work.query_size, work.value_size) + 1
    total, at = work.n_tokens * work.heads * work.group, (head * work.n_tokens + first) * work.group
    parts = after(floats(work.scratch), total * work.query_size)
    own, room = after(parts, split * total * (value_size + 2)), after(parts, work.splits * total * (value_size + 2))
    return (
        after(floats(work.scratch), at * key_size),
        after(floats(work.scratch), total * key_size + at * value_size),
        after(own, at * value_size),
        after(own, total * value_size + 2 * at),
        after(room, (split * total + at) * spare),
    )


@jitted
def weigh(work, row, n, bias, n_biases, behind, ages, t, sums, output):
    """Turn the products of one of token t's queries with n keys into weights, and rescale its running softmax.

    The first key is `behind` entries from the end of the context. For a tail, that is 0 or less. In a window that a
    press has thinned, `ages` is the address of the keys' `Entries.ages`, which count instead; elsewhere it is 0.
    """
    cap = work.softcap
    for i in range(n if cap else 0):
        row[i] = cap * (TWO / (ONE + exp(-TWO * row[i] / cap)) - ONE)  # tanh
    for i in range(n_biases):
        row[i] += bias[i]
    if work.window:
        token = carray(untyped(work.tokens), work.n_tokens, TOKEN)[t]
        too_old = reach(work, token) - token.depth
        for i in range(n):
            if (floats(ages)[i] if ages else np.float32(behind - i)) >= too_old:
                row[i] = HIDDEN
    top, added = sums[0], ZERO
    for i in range(n):
        top = larger(top, row[i])
    for i in range(n):
        row[i] = exp(row[i] - top)
        added = plus(added, row[i])
    decay = exp(sums[0] - top)
    sums[0], sums[1] = top, sums[1] * decay + added
    for k in range(work.value_size):
        output[k] *= decay


@jitted
def ages_at(address, entry):
    return address + 4 * entry if address else 0


@jitted
def absorb(work, keys, values, bias, biased, ages, start, stop, length, first, count, head, split):
    """Add entries `start` to `stop` to the running softmax of `count` tokens. `length` is 0 for a tail."""
    key_size, value_size, group, scores = work.key_size, work.value_size, work.group, on_stack(SCORES)
    queries, absorbed, outputs, sums, _ = running(work, first, head, split)
    for block in range(start, stop, ENTRIES):
        n, own_keys, own_bias = min(ENTRIES, stop - block), after(keys, block * key_size), after(bias, block)
        own_values, own_ages = after(values, block * value_size), ages_at(ages, block)
        for q in range(0, count * group, WIDEST):
            columns = min(WIDEST, count * group - q)
            for i in range(columns * ENTRIES):
                scores[i] = ZERO
            dots(own_keys, n, key_size, key_size, after(queries, q * key_size), columns, scores, ENTRIES)
            if work.query_size > key_size:
                dots(own_values, n, value_size, value_size, after(absorbed, q * value_size), columns, scores, ENTRIES)
            for c in range(q, q + columns):
                row, output, t = after(scores, (c - q) * ENTRIES), after(outputs, c * value_size), first + c // group
                weigh(work, row, n, own_bias, n * biased, length - block, own_ages, t, after(sums, 2 * c), output)
            mix(own_values, value_size, n, scores, columns, after(outputs, q * value_size))


@jitted
def read_codes(table, side, entry, n, size, room, scales):
    """The levels of n keys (side 0) or values (1), unpacked into `room` if need be. It widens their scales too.

    It also gives how far from them the next codes lie, to be fetched during the arithmetic.
    """
    data, bits, given = levels(table[side]), table[BITS + side], after(shorts(table[SCALES + side]), entry)
    for i in range(n):
        scales[i] = widen(given[i])
    if bits >= 8:
        return after(data, entry * size * bits // 8), CODES_AHEAD
    skipped = entry % GROUP
    unpack(after(data, entry // GROUP * bits * size), bits, -(-(skipped + n) // GROUP), size, levels(room))
    unpacked = after(levels(room), skipped * size)
    return unpacked, table[side] + (entry + n) * size * bits // 8 - address_of(unpacked)


@jitted
def code_dots(entries, ahead, bits, n, size, queries, columns, scores, job):
    """The products of up to `WIDEST` rotated queries with the n entries that `read_codes` has given."""
    for i in range(columns * ENTRIES):
        scores[i] = ZERO
    if bits == HALF:
        dots(halves(entries, job), n, size, size, queries, columns, scores, ENTRIES)
    else:
        dots(entries, n, size, size, queries, columns, scores, ENTRIES, ahead)


@jitted
def absorb_codes(work, table, at, start, stop, length, first, count, head, split, job):
    """`absorb` for the quantized head that starts at entry `at`.

    The queries are rotated in place of the keys, and the outputs are rotated back in place of the values.
    """
    key_size, value_size, group, n_queries = work.key_size, work.value_size, work.group, count * work.group
    key_mean = after(stored(table[ANCHORS], job), 2 * head * key_size)
    value_mean = after(stored(table[ANCHORS + 1], job), 2 * head * value_size)
    queries, absorbed, outputs, sums, rotated = running(work, first, head, split)
    for_values, of_mean = after(rotated, n_queries * key_size), after(rotated, n_queries * work.query_size)
    if sums[1] > 0:  # what earlier segments have left is rotated too
        for c in range(n_queries):
            for k in range(value_size):
                rotated[c * value_size + k] = outputs[c * value_size + k] - sums[2 * c + 1] * widen(value_mean[k])
                outputs[c * value_size + k] = ZERO
        dots(floats(table[ROTATION + 1]), value_size, value_size, value_size, rotated, n_queries, outputs, value_size)
    for k in range(n_queries * (work.query_size + 1)):
        rotated[k] = ZERO
    dots(floats(table[ROTATION]), key_size, key_size, key_size, queries, n_queries, rotated, key_size)
    dots(key_mean, 1, key_size, key_size, queries, n_queries, of_mean, 1)
    latents = work.query_size > key_size
    if latents:
        dots(
            floats(table[ROTATION + 1]), value_size, value_size, value_size, absorbed, n_queries, for_values, value_size
        )
        dots(value_mean, 1, value_size, value_size, absorbed, n_queries, of_mean, 1)

    scores, key_scales, value_scales, bias = on_stack(SCORES), on_stack(ENTRIES), on_stack(ENTRIES), on_stack(ENTRIES)
    key_room, value_room, biased = on_stack(ROOM), on_stack(ROOM), table[BIAS] != 0
    of_values, ages = on_stack(SCORES), ages_at(table[AGES], at)
    step = min(ENTRIES, 4 * ROOM // max(key_size, value_size) // GROUP * GROUP)
    block = max(1, start)
    while block < stop:
        n = min(step - (at + block) % GROUP, stop - block)  # so that all later blocks start with a group
        keys, keys_ahead = read_codes(table, 0, at + block, n, key_size, key_room, key_scales)
        values, values_ahead = read_codes(table, 1, at + block, n, value_size, value_room, value_scales)
        for i in range(n * biased):
            bias[i] = from_float16(shorts(table[BIAS])[at + block + i])
        for q in range(0, n_queries, WIDEST):
            columns, own, out = min(WIDEST, n_queries - q), after(rotated, q * key_size), after(outputs, q * value_size)
            code_dots(keys, keys_ahead, table[BITS], n, key_size, own, columns, scores, job)
            if latents:
                own = after(for_values, q * value_size)
                code_dots(values, values_ahead, table[BITS + 1], n, value_size, own, columns, of_values, job)
            for c in range(q, q + columns):
                row, output, shift = after(scores, (c - q) * ENTRIES), after(outputs, c * value_size), of_mean[c]
                for i in range(n):
                    row[i] = row[i] * key_scales[i] + shift
                for i in range(n * latents):
                    row[i] += of_values[(c - q) * ENTRIES + i] * value_scales[i]
                t, own_ages = first + c // group, ages_at(ages, block)
                weigh(work, row, n, bias, n * biased, length - block, own_ages, t, after(sums, 2 * c), output)
                for i in range(n):
                    row[i] *= value_scales[i]
            if table[BITS + 1] == HALF:
                mix(halves(values, job), value_size, n, scores, columns, out)
            else:
                mix(values, value_size, n, scores, columns, out, values_ahead)
        block += n

    for c in range(n_queries):
        for k in range(value_size):
            rotated[c * value_size + k] = outputs[c * value_size + k]
            outputs[c * value_size + k] = sums[2 * c + 1] * widen(value_mean[k])
    dots(floats(table[ROTATION + 1]), value_size, value_size, value_size, rotated, n_queries, outputs, value_size)
    if start == 0:
        bias[0] = from_float16(shorts(table[BIAS])[at]) if biased else ZERO
        exact_key, exact_value = after(key_mean, key_size), after(value_mean, value_size)
        absorb(work, exact_key, exact_value, bias, biased, ages, start, start + 1, length, first, count, head, split)


def attend_parts(begin, end, job):
    """A part is one split of one head of a block's context, and the tails of its share of the block's tokens."""
    work = carray(untyped(job), 1, ATTENTION)[0]
    blocks, tokens = (
        carray(untyped(work.blocks), work.n_blocks, BLOCK),
        carray(untyped(work.tokens), work.n_tokens, TOKEN),
    )
    heads, splits = work.heads, work.splits
    while True:
        part = claim(integers(job))
        if part >= work.n_blocks * heads * splits:
            break
        block, head, split = blocks[part // (heads * splits)], part // splits % heads, part % splits
        # The context's segments come first, as the tokens before the block's own.
        for t in range(block.first - block.n_tables, block.first + block.count):
            if t < block.first:
                segment = t - block.first + block.n_tables
                table = after(integers(integers(block.tables)[segment]), work.table_row)
                at, length = table[OFFSETS + head], table[OFFSETS + head + 1] - table[OFFSETS + head]
                # Short segments stay in one piece, and go to different splits.
                share = max(-(-length // (splits * TILE)) * TILE, 2 * ENTRIES if segment else 0)
                start, first, count = (split + segment) % splits * share, block.first, block.count
                stop = min(length, start + share)
            elif t % splits == split:
                table = after(integers(tokens[t].table), work.table_row)
                at, length = (tokens[t].slot * heads + head) * tokens[t].capacity, 0
                stop, first, count = tokens[t].depth + 1, t, 1
                start = max(0, stop - reach(work, tokens[t])) if work.window else 0
            else:
                continue
            if not table[BITS]:
                keys = after(stored(table[KEYS], job), at * work.key_size)
                values = after(stored(table[VALUES], job), at * work.value_size)
                bias, biased = after(floats(table[BIAS]), at), table[BIAS] != 0
                ages = ages_at(table[AGES], at)
                absorb(work, keys, values, bias, biased, ages, start, stop, length, first, count, head, split)
            elif start < stop:
                absorb_codes(work, table, at, start, stop, length, first, count, head, split, job)


def attend(begin, end, job):
    """Store the new entries, have the threads attend, and merge their parts. `begin` is the job's address."""
    work = carray(untyped(job), 1, ATTENTION)[0]
    tokens, scratch = carray(untyped(work.tokens), work.n_tokens, TOKEN), floats(work.scratch)
    count, heads, group, key_size, value_size = work.n_tokens, work.heads, work.group, work.key_size, work.value_size
    total, query_size = count * heads * group, work.query_size
    parts, part_size, scaling = after(scratch, total * query_size), total * (value_size + 2), work.scaling
    for t in range(count):
        table = after(integers(tokens[t].table), work.table_row)
        for h in range(heads):
            at = (tokens[t].slot * heads + h) * tokens[t].capacity + tokens[t].depth
            for side in range(2):
                size, stride = (value_size, work.value_stride) if side else (key_size, work.key_stride)
                given = after(floats(work.values if side else work.keys), t * stride + h * size)
                target = after(stored(table[side], job), at * size)
                for k in range(size):
                    target[k] = narrow(given[k], job)
            for g in range(group):  # first all the queries' channels for the keys, and then those for the latents
                given = after(floats(work.queries), t * work.query_stride + (h * group + g) * query_size)
                q = (h * count + t) * group + g
                for k in range(key_size):
                    scratch[q * key_size + k] = given[k] * scaling
                for k in range(query_size - key_size):
                    scratch[total * key_size + q * value_size + k] = given[key_size + k] * scaling
    for k in range(work.splits * part_size):
        parts[k] = ZERO
    sums = after(parts, total * value_size)
    for split in range(work.splits):
        for q in range(total):
            sums[split * part_size + 2 * q] = HIDDEN
    work.claimed = 0
    call(work.parallel, (0, work.threads, 1, work.worker, begin))
    for q in range(total):
        h, t, g = q // (count * group), q // group % count, q % group
        out = after(floats(work.out), ((t * heads + h) * group + g) * value_size)
        top = sink = floats(work.sinks)[h * group + g] if work.sinks else HIDDEN
        for split in range(work.splits):
            top = larger(top, sums[split * part_size + 2 * q])
        denominator = exp(sink - top) if work.sinks else ZERO
        for split in range(work.splits):
            denominator += exp(sums[split * part_size + 2 * q] - top) * sums[split * part_size + 2 * q + 1]
        for k in range(value_size):
            out[k] = ZERO
        for split in range(work.splits):
            share = exp(sums[split * part_size + 2 * q] - top) / denominator
            for k in range(value_size):
                out[k] += share * parts[split * part_size + q * value_size + k]


@jitted
def normalise(x, size, norm, out, job):
    """RMSNorm of one vector."""
    own, squares = carray(untyped(norm), 1, NORM)[0], ZERO
    for k in range(size):
        squares = plus(squares, x[k] * x[k])
    scale, weight = ONE / np.sqrt(squares / np.float32(size) + own.epsilon), stored(own.weight, job)
    for k in range(size):
        out[k] = x[k] * scale * widen(weight[k])


@jitted
def linear(work, x, tokens, size, matrices, count, out, residual, job):
    """Some linear layers side by side. Gives their total width."""
    own = carray(untyped(matrices), count, MATRIX)
    width = rows_of(own)
    for k in range(0 if residual else tokens * width):
        floats(out)[k] = ZERO
    at = 0
    for _ in range(tokens):
        for m in range(count):
            for k in range(own[m].rows if own[m].bias else 0):
                floats(out)[at + k] += widen(stored(own[m].bias, job)[k])
            at += own[m].rows
    shared = carray(untyped(work.job), 1, PRODUCT)[0]
    shared.threads, shared.x, shared.tokens, shared.size = work.threads, x, tokens, size
    shared.matrices, shared.n_matrices, shared.out, shared.width, shared.room = matrices, 0, out, width, work.room
    at = 0
    for m in range(count):  # neighbours of one layout share a call
        shared.n_matrices += 1
        at += own[m].rows
        if m + 1 == count or own[m + 1].kernel != own[m].kernel:
            shared.claimed = shared.started = shared.rounded = 0
            call(work.parallel, (0, work.threads, 1, own[m].kernel, work.job))
            shared.matrices, shared.n_matrices, shared.out = matrices + (m + 1) * MATRIX_BYTES, 0, out + 4 * at
    return width


def step(begin, end, job):
    work = carray(untyped(job), 1, STEP)[0]
    layers, attention = (
        carray(untyped(work.layers), work.n_layers, LAYER),
        carray(untyped(work.attention), 1, ATTENTION)[0],
    )
    tokens, width, size, n_queries = work.tokens, work.width, attention.key_size, attention.heads * attention.group
    x, normed, wide, mixed = floats(work.x), floats(work.normed), floats(work.wide), floats(work.mixed)
    for n in range(work.n_layers):
        layer = layers[n]
        for t in range(tokens):
            normalise(after(x, t * width), width, layer.before, after(normed, t * width), job)
        stride = linear(work, work.normed, tokens, width, layer.matrices, 3, work.wide, False, job)
        for t in range(tokens):
            cos, sin = after(floats(work.cos), t * size), after(floats(work.sin), t * size)
            for h in range(n_queries + attention.heads):
                head, half = after(wide, t * stride + h * size), size // 2
                if layer.query_norm:
                    normalise(head, size, layer.query_norm if h < n_queries else layer.key_norm, head, job)
                for k in range(half):
                    a, b = head[k], head[half + k]
                    head[k], head[half + k] = a * cos[k] - b * sin[k], b * cos[k] + a * sin[k]
        attention.table_row, attention.window, attention.scaling = n * work.table_width, layer.window, layer.scaling
        call(work.attend, (work.attention, 0, work.attention))
        linear(work, work.mixed, tokens, n_queries * size, layer.matrices + 3 * MATRIX_BYTES, 1, work.x, True, job)
        for t in range(tokens):
            normalise(after(x, t * width), width, layer.between, after(normed, t * width), job)
        inner = (
            linear(work, work.normed, tokens, width, layer.matrices + 4 * MATRIX_BYTES, 2, work.wide, False, job) // 2
        )
        for t in range(tokens):
            gate, up, out = after(wide, 2 * t * inner), after(wide, (2 * t + 1) * inner), after(mixed, t * inner)
            for k in range(inner):
                out[k] = gate[k] / (ONE + exp(-gate[k])) * up[k]
        linear(work, work.mixed, tokens, inner, layer.matrices + 6 * MATRIX_BYTES, 1, work.x, True, job)
    for w in range(work.n_wanted):
        normalise(after(x, integers(work.wanted)[w] * width), width, work.norm, after(normed, w * width), job)
    linear(work, work.normed, work.n_wanted, width, work.head, 1, work.logits, False, job)
