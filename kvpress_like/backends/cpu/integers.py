"""Products of bytes in LLVM's terms, for weights in `model/weights/layout.py`'s tiles.

A token's values are rounded to signed bytes, a tile's columns at a time. Such a *record* has the bytes, their scale,
and for each group of weights what the sum of its bytes adds: see `_round`.
"""

# mypy: disable-error-code="no-untyped-def"

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...model.weights.layout import LINE, STEPS, STRIP, TILE
from .vectors import CODES_AHEAD, F32, FEATURES, I8, I32, I64, call_llvm, prefetch, shuffle, splat

I16 = ir.IntType(16)
SCALE, SUMS, RECORD = TILE, TILE + 4, TILE + 12  # a record's places and size, in bytes
TOP = 127  # the largest byte of a record

BYTES = 64 if "avx512bw" in FEATURES else 32 if "avx2" in FEATURES else 16  # of a register
VNNI = ("avx512vnni" if BYTES == 64 else "avxvnni") in FEATURES
IN_PAIRS = BYTES > 16 and not VNNI  # x86 without VNNI adds two products at a time, in 16 bits
MOST_RECORDS = 6 if BYTES == 64 else 2  # that a tile is multiplied by, with their sums in registers
ROWS = BYTES // 4
WORDS, FLOATS = ir.VectorType(I32, ROWS), ir.VectorType(F32, ROWS)


def _at(builder, pointer, offset, kind):
    return builder.bitcast(builder.gep(pointer, [I64(offset)]), kind.as_pointer())


def _load(builder, pointer, offset, kind):
    return builder.load(_at(builder, pointer, offset, kind), align=1)


def _all(kind, value):
    return ir.Constant(kind, [value] * kind.count)


def _call(builder, name, result, *arguments):
    signature = ir.FunctionType(result, [one.type for one in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _is_signed(layout):
    """Whether levels are multiplied less their zero. Only VNNI takes all the values of an unsigned byte."""
    return layout.bits == 8 and not VNNI


def _round(builder, layout, values, record):
    """Write the record of a tile's values, and give what the rounding has left out. A NaN goes into the scale.

    With offsets, a group's sum is a float to multiply them by. Without, it is the start that takes the zero away.
    """
    floats, words = values.type, ir.VectorType(I32, TILE)
    sizes = builder.and_(builder.bitcast(values, words), _all(words, 0x7FFFFFFF))
    largest = _call(builder, f"vector.reduce.smax.v{TILE}i32", I32, sizes)
    least = builder.bitcast(F32(1e-20), I32)  # so that no product is subnormal, and slow
    largest = builder.bitcast(builder.select(builder.icmp_signed(">", largest, least), largest, least), F32)
    scale, inverse = builder.fmul(largest, F32(1 / TOP)), builder.fdiv(F32(TOP), largest)
    # Adding 1.5·2²³ rounds to a whole number, and leaves that in the low bits.
    shifted = call_llvm(builder, "fmuladd", values, splat(builder, inverse, TILE), _all(floats, 1.5 * 2**23))
    levels = builder.sub(builder.bitcast(shifted, words), _all(words, 0x4B400000))
    narrow = builder.trunc(levels, ir.VectorType(I8, TILE))
    builder.store(narrow, _at(builder, record, 0, narrow.type), align=1)
    builder.store(scale, _at(builder, record, SCALE, F32))
    for n, first in enumerate(range(0, TILE, layout.group)):
        group = shuffle(builder, levels, levels, range(first, first + layout.group))
        total = _call(builder, f"vector.reduce.add.v{layout.group}i32", I32, group)
        total = builder.sitofp(total, F32) if layout.has_offsets else builder.mul(total, I32(-layout.zero))
        builder.store(total, _at(builder, record, SUMS + 4 * n, total.type))
    return builder.fsub(values, builder.fmul(builder.sitofp(levels, floats), splat(builder, scale, TILE)))


def rounding(layout):
    @intrinsic
    def round_tile(_, x, record, next_record):
        """Unless `next_record` is 0, what the first record leaves out goes in a second, so many bytes later."""

        def generate(context, builder, signature, arguments):
            x, record, distance = arguments
            rest = _round(builder, layout, _load(builder, x, 0, ir.VectorType(F32, TILE)), record)
            with builder.if_then(builder.icmp_signed("!=", distance, I64(0))):
                _round(builder, layout, rest, builder.gep(record, [distance]))

        return types.void(x, record, types.int64), generate

    return round_tile


def _levels(builder, layout, tile, step, first):
    """A register of one step's levels, from row `first` on."""
    levels = _all(WORDS, 0)
    for width, below, line, shift in layout.fields(step):
        field = _load(builder, tile, layout.header + line * LINE + 4 * first, WORDS)
        field = (builder.shl if below > shift else builder.lshr)(field, _all(WORDS, abs(below - shift)))
        levels = builder.or_(levels, builder.and_(field, _all(WORDS, (2**width - 1 << below) * 0x01010101)))
    return builder.xor(levels, _all(WORDS, 0x80808080)) if _is_signed(layout) else levels


class _Sum:
    """In each lane, the sum of products of four levels and four bytes of a record."""

    def __init__(self, builder, layout, start):
        self.builder, self.signed, self.total = builder, _is_signed(layout), start
        self.pairs, self.count = None, 0
        self.most_pairs = 1 if self.signed else (2**15 - 1) // (2 * TOP * (2**layout.bits - 1))

    def add(self, levels, values):
        builder, octets = self.builder, ir.VectorType(I8, BYTES)
        if VNNI:
            self.total = _call(builder, f"x86.avx512.vpdpbusd.{8 * BYTES}", WORDS, self.total, levels, values)
            return
        a, b = builder.bitcast(levels, octets), builder.bitcast(values, octets)
        if IN_PAIRS:
            self._add_pairs(a, b)
        elif "dotprod" in FEATURES:
            self.total = _call(builder, "aarch64.neon.sdot.v4i32.v16i8", WORDS, self.total, a, b)
        else:
            products = builder.mul(*(builder.sext(one, ir.VectorType(I32, BYTES)) for one in (a, b)))
            for n in range(4):
                self.total = builder.add(self.total, shuffle(builder, products, products, range(n, BYTES, 4)))

    def _add_pairs(self, a, b):
        builder, shorts = self.builder, ir.VectorType(I16, BYTES // 2)
        if self.signed:  # the instruction's first factor is unsigned, so the other takes its sign
            negative = builder.icmp_signed("<", a, _all(a.type, 0))
            if BYTES == 32:
                b = _call(builder, "x86.avx2.psign.b", b.type, b, a)
            else:
                b = builder.select(negative, builder.neg(b), b)
            a = builder.select(negative, builder.neg(a), a)
        pairs = _call(builder, "x86.avx512.pmaddubs.w.512" if BYTES == 64 else "x86.avx2.pmadd.ub.sw", shorts, a, b)
        self.pairs, self.count = builder.add(self.pairs, pairs) if self.count else pairs, self.count + 1
        if self.count == self.most_pairs:
            self.result()

    def result(self):
        if self.count:
            name = "x86.avx512.pmaddw.d.512" if BYTES == 64 else "x86.avx2.pmadd.wd"
            wide = _call(self.builder, name, WORDS, self.pairs, _all(self.pairs.type, 1))
            self.total, self.count = self.builder.add(self.total, wide), 0
        return self.total


def _add_group(builder, layout, tile, group, records, outputs):
    """outputs[record, first row] += the product of one group of a tile's columns."""
    steps, firsts = STEPS * layout.group // TILE, range(0, STRIP, ROWS)

    def shared(record, offset, kind):
        return splat(builder, _load(builder, record, offset, kind), ROWS)

    def halves(offset, first):
        given = _load(builder, tile, offset + 2 * (group * STRIP + first), ir.VectorType(ir.HalfType(), ROWS))
        return builder.fpext(given, FLOATS)

    sums, from_zero = {}, layout.has_offsets or _is_signed(layout)
    for n, record in enumerate(records):
        start = _all(WORDS, 0) if from_zero else shared(record, SUMS + 4 * group, I32)
        sums |= {(n, first): _Sum(builder, layout, start) for first in firsts}
    for step in range(group * steps, (group + 1) * steps):
        levels = {first: _levels(builder, layout, tile, step, first) for first in firsts}
        for n, record in enumerate(records):
            values = shared(record, 4 * step, I32)
            for first in firsts:
                sums[n, first].add(levels[first], values)
    for (n, first), own in sums.items():
        value = builder.fmul(builder.sitofp(own.result(), FLOATS), halves(0, first))
        if layout.has_offsets:
            total = shared(records[n], SUMS + 4 * group, F32)
            value = call_llvm(builder, "fmuladd", halves(layout.header // 2, first), total, value)
        output = outputs[n, first]
        builder.store(
            call_llvm(builder, "fmuladd", value, shared(records[n], SCALE, F32), builder.load(output)), output
        )


def multiplying(layout, count):
    @intrinsic
    def multiply_strip(_, strip, tiles, records, out):
        """out [count, STRIP] = the records [count, tiles] times a strip."""

        def generate(context, builder, signature, arguments):
            strip, tiles, records, out = arguments
            places = product(range(count), range(0, STRIP, ROWS))
            outputs = {place: cgutils.alloca_once_value(builder, _all(FLOATS, 0)) for place in places}
            with cgutils.for_range(builder, tiles) as loop:
                tile = builder.gep(strip, [builder.mul(loop.index, I64(layout.tile_bytes))])
                numbers = (builder.add(builder.mul(tiles, I64(n)), loop.index) for n in range(count))
                own = [builder.gep(records, [builder.mul(number, I64(RECORD))]) for number in numbers]
                for line in range(0, layout.tile_bytes, 64):
                    prefetch(builder, builder.gep(tile, [I64(line)]), I64(CODES_AHEAD))
                for group in range(TILE // layout.group):
                    _add_group(builder, layout, tile, group, own, outputs)
            for (n, first), output in outputs.items():
                builder.store(builder.load(output), _at(builder, out, n * STRIP + first, FLOATS), align=1)

        return types.void(strip, types.int64, records, out), generate

    return multiply_strip


@intrinsic
def add_strip(_, out, sums):
    """out += sums, for `STRIP` floats."""

    def generate(context, builder, signature, arguments):
        kind = ir.VectorType(F32, STRIP)
        total = builder.fadd(*(_load(builder, pointer, 0, kind) for pointer in arguments))
        builder.store(total, _at(builder, arguments[0], 0, kind), align=1)

    return types.void(out, sums), generate
