"""What Numba's Python cannot say: vector registers, 16-bit floats and raw pointers, written in LLVM's terms.

LLVM turns the vectors into AVX2, AVX-512 or NEON instructions, whichever the processor has.
"""

# mypy: disable-error-code="no-untyped-def"

import math
from functools import partial
from itertools import chain, product
from operator import itemgetter

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

FLOAT32, BFLOAT16, FLOAT16 = types.float32, types.uint16, types.int16
"""How values are stored. Numba has no 16-bit floats, so two integer types stand for them: see `_widen`."""
_TARGET = codegen.get_host_cpu_features() if (_GIVEN := vars(config)["CPU_FEATURES"]) is None else _GIVEN
FEATURES = {name[1:] for name in _TARGET.split(",") if name.startswith("+")}
"""Those that Numba compiles for: the processor's, or `NUMBA_CPU_FEATURES`."""
CONVERTS_FLOAT16 = bool(FEATURES & {"f16c", "neon"})
LANES = 16 if "avx512f" in FEATURES else 8
TILE = 4  # rows of a tile
WIDEST = 4 if LANES == 16 else 3  # its most columns; with three its sums fill twelve of AVX2's sixteen registers
AHEAD, CODES_AHEAD = 4096, 8192  # bytes by which prefetching runs before reading: of floats, and of integers

F32, I8, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(F32, LANES)


def _widen(builder, stored, storage):
    """A value, or a vector of them, as float32. This is all that the kernels know of a storage type."""

    def like(element):
        return ir.VectorType(element, stored.type.count) if isinstance(stored.type, ir.VectorType) else element

    if storage == types.int8:  # the levels of quantized entries
        return builder.sitofp(stored, like(F32))
    if storage == BFLOAT16:
        shift = ir.Constant(like(I32), [16] * stored.type.count if like(I32) != I32 else 16)
        return builder.bitcast(builder.shl(builder.zext(stored, like(I32)), shift), like(F32))
    return builder.fpext(builder.bitcast(stored, like(ir.HalfType())), like(F32)) if storage == FLOAT16 else stored


def call_llvm(builder, name, *arguments, flags=()):
    """One of LLVM's functions whose result is of its arguments' type."""
    kind = arguments[0].type
    suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
    signature = ir.FunctionType(kind, [kind] * len(arguments))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, arguments, fastmath=flags)


def vector_at(builder, pointer, offset, lanes=LANES):
    element = builder.gep(pointer, [offset])
    return builder.bitcast(element, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def shuffle(builder, a, b, lanes):
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def splat(builder, value, lanes=LANES):
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def _totals(builder, vectors):
    """The sum of each of four vectors' lanes, as one vector."""

    def pairs(a, b):
        count = a.type.count
        even = [block + source + lane for block in range(0, count, 4) for source in (0, count) for lane in (0, 2)]
        return builder.fadd(shuffle(builder, a, b, even), shuffle(builder, a, b, [lane + 1 for lane in even]))

    total = pairs(pairs(*vectors[:2]), pairs(*vectors[2:]))
    while (count := total.type.count) > TILE:
        halves = (shuffle(builder, total, total, range(at, at + count // 2)) for at in (0, count // 2))
        total = builder.fadd(*halves)
    return total


def prefetch(builder, address, ahead):
    """Of what lies so many bytes after the address."""
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(
        function,
        [builder.gep(builder.bitcast(address, I8.as_pointer()), [ahead]), I32(0), I32(3), I32(1)],
    )


def _indices(builder, count, unroll):
    """The index in each copy of a loop's body: `unroll` copies in the main loop, and one in a loop for the rest."""
    whole = builder.sub(count, builder.urem(count, I64(unroll)))
    for start, stop, step in ((I64(0), whole, unroll), (whole, count, 1))[: 1 + (unroll > 1)]:
        with cgutils.for_range_slice(builder, start, stop, I64(step)) as (index, _):
            yield from (builder.add(index, I64(i)) for i in range(step))


def _apart(builder, name, arguments, write):
    """Call `write(builder, *arguments)` as a function of its own. Inlined, tiles spill each other's addresses."""
    signature = ir.FunctionType(ir.VoidType(), [one.type for one in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        write(inner := ir.IRBuilder(function.append_basic_block()), *function.args)
        inner.ret_void()
    builder.call(function, arguments)


def dot_tile(columns):
    """out[c, r] += x[c] · rows[r], for `count` stored rows and these many float32 vectors, over whole registers.

    It takes `TILE` rows at a time. Rows and vectors lie `stride` apart.
    """

    def write(storage, builder, rows, count, x, stride, size, out, out_stride, ahead):
        zero = ir.Constant(VECTOR, None)
        sums = [[cgutils.alloca_once(builder, VECTOR) for _ in range(TILE)] for _ in range(columns)]
        with cgutils.for_range_slice(builder, I64(0), count, I64(TILE)) as (first, _):
            tile = builder.gep(rows, [builder.mul(first, stride)])
            for one in chain(*sums):
                builder.store(zero, one)
            with cgutils.for_range(builder, builder.udiv(size, I64(LANES))) as loop:
                at = builder.mul(loop.index, I64(LANES))

                def load(pointer, row):
                    place = builder.add(builder.mul(stride, I64(row)), at)
                    return builder.load(vector_at(builder, pointer, place), align=1)

                for line in range(0, TILE * LANES, 512 // storage.bitwidth):
                    prefetch(builder, builder.gep(tile, [builder.add(builder.mul(at, I64(TILE)), I64(line))]), ahead)
                inputs = [load(x, c) for c in range(columns)]
                for r in range(TILE):
                    row = _widen(builder, load(tile, r), storage)
                    for own, one in zip(sums, inputs, strict=True):
                        builder.store(call_llvm(builder, "fmuladd", row, one, builder.load(own[r])), own[r])
            for c, own in enumerate(sums):
                target = vector_at(builder, out, builder.add(builder.mul(out_stride, I64(c)), first), TILE)
                totals = _totals(builder, [builder.load(one) for one in own])
                builder.store(builder.fadd(builder.load(target, align=1), totals), target, align=1)

    @intrinsic
    def tile(_, rows, count, x, stride, size, out, out_stride, ahead):
        def generate(context, builder, signature, arguments):
            _apart(builder, f"dots_{columns}_{rows.dtype}", arguments, partial(write, rows.dtype))

        return types.void(rows, types.int64, x, types.int64, types.int64, out, types.int64, types.int64), generate

    return tile


def mix_tile(columns, registers):
    """out[c] += Σ_r weights[c, r] · rows[r], for `count` stored rows and the first so many registers of each."""

    @intrinsic
    def tile(_, rows, row_stride, count, weights, weight_stride, out, out_stride, ahead):
        def generate(context, builder, signature, arguments):
            rows, row_stride, count, weights, weight_stride, out, out_stride, ahead = arguments
            storage, zero = signature.args[0].dtype, ir.Constant(VECTOR, None)

            def register(pointer, stride, row, number):
                return vector_at(builder, pointer, builder.add(builder.mul(row, stride), I64(number * LANES)))

            sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(registers)] for _ in range(columns)]
            # The shorter side stays in registers, and the longer one passes through a single one.
            places = sorted(product(range(columns), range(registers)), key=itemgetter(registers > columns))
            for index in _indices(builder, count, 4 if columns > TILE else 1):
                shares, parts = {}, {}
                for n in range(0, registers if columns <= TILE else 0, max(1, 512 // (LANES * storage.bitwidth))):
                    prefetch(builder, register(rows, row_stride, index, n), ahead)
                for c, n in places:
                    if n not in parts:
                        part = builder.load(register(rows, row_stride, index, n), align=1)
                        parts[n] = _widen(builder, part, storage)
                    if c not in shares:
                        place = builder.gep(weights, [builder.add(builder.mul(weight_stride, I64(c)), index)])
                        shares[c] = splat(builder, builder.load(place))
                    builder.store(
                        call_llvm(builder, "fmuladd", parts[n], shares[c], builder.load(sums[c][n])), sums[c][n]
                    )
            for c, n in places:
                target = register(out, out_stride, I64(c), n)
                builder.store(builder.fadd(builder.load(target, align=1), builder.load(sums[c][n])), target, align=1)

        return types.void(rows, types.int64, types.int64, weights, types.int64, out, types.int64, types.int64), generate

    return tile


@intrinsic
def transpose(_, rows, row_stride, out, out_stride):
    """Widen eight stored rows of eight values, and write them as columns."""

    def generate(context, builder, signature, arguments):
        rows, row_stride, out, out_stride = arguments
        lines = [builder.load(vector_at(builder, rows, builder.mul(row_stride, I64(r)), 8), align=1) for r in range(8)]
        mixes = [[lane // 2 + half + lane % 2 * 8 for lane in range(8)] for half in (0, 4)]
        for _ in range(3):  # three perfect shuffles are a transposition
            lines = [shuffle(builder, lines[r], lines[r + 4], mix) for r in range(4) for mix in mixes]
        for r, line in enumerate(lines):
            target = vector_at(builder, out, builder.mul(out_stride, I64(r)), 8)
            builder.store(_widen(builder, line, signature.args[0].dtype), target, align=1)

    return types.void(rows, types.int64, out, types.int64), generate


@intrinsic
def widen(_, stored):
    return types.float32(stored), lambda context, builder, signature, arguments: _widen(builder, arguments[0], stored)


@intrinsic
def narrow(_, value, like):
    """A float32 rounded to the nearest value of the type that `like` points to."""

    def generate(context, builder, signature, arguments):
        value, half = arguments[0], ir.IntType(16)
        if like.dtype == BFLOAT16:
            bits = builder.bitcast(value, I32)
            odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
            rounded = builder.trunc(builder.lshr(builder.add(bits, builder.add(odd, I32(0x7FFF))), I32(16)), half)
            return builder.select(builder.fcmp_unordered("uno", value, value), half(0x7FC0), rounded)
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), half) if like.dtype == FLOAT16 else value

    return like.dtype(types.float32, like), generate


@intrinsic
def exp(_, x):
    """To float32's precision, and in a form that LLVM can put into vectors, unlike the C library's. NaN stays NaN."""

    def generate(context, builder, signature, arguments):
        [x] = arguments
        for comparison, bound in (("<", -60.0), (">", 88.0)):  # below, products would be subnormal, and slow
            x = builder.select(builder.fcmp_ordered(comparison, x, F32(bound)), F32(bound), x)
        # Adding 1.5·2²³ rounds to a whole power of two, and leaves that in the low bits.
        shifted = call_llvm(builder, "fmuladd", x, F32(1 / math.log(2)), F32(1.5 * 2**23))
        power, series = builder.fsub(shifted, F32(1.5 * 2**23)), F32(1 / math.factorial(7))
        for part in (0.693359375, math.log(2) - 0.693359375):  # the first has few bits, so its product is exact
            x = call_llvm(builder, "fmuladd", power, F32(-part), x)
        for degree in reversed(range(7)):
            series = call_llvm(builder, "fmuladd", series, x, F32(1 / math.factorial(degree)))
        scale = builder.shl(builder.add(builder.bitcast(shifted, I32), I32(127)), I32(23))
        return builder.fmul(series, builder.bitcast(scale, F32))

    return types.float32(types.float32), generate


@intrinsic
def larger(_, a, b):
    def generate(context, builder, signature, arguments):
        return call_llvm(builder, "maxnum", *arguments, flags=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


@intrinsic
def plus(_, a, b):
    """A sum that may be taken in any order, and so in vectors."""
    return types.float32(types.float32, types.float32), lambda c, builder, s, both: builder.fadd(
        *both, flags=["reassoc"]
    )


def as_pointer(context, builder, signature, arguments):
    convert = builder.bitcast if isinstance(signature.args[0], types.CPointer) else builder.inttoptr
    return convert(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def floats(_, address):
    return types.CPointer(types.float32)(address), as_pointer


@intrinsic
def integers(_, address):
    return types.CPointer(types.int64)(address), as_pointer


@intrinsic
def untyped(_, address):
    return types.voidptr(address), as_pointer


@intrinsic
def stored(_, address, like):
    """A pointer to values of the type that `like` points to."""
    return like(address, like), as_pointer


@intrinsic
def after(_, pointer, count):
    return pointer(pointer, types.int64), lambda context, builder, signature, given: builder.gep(given[0], [given[1]])


@intrinsic(prefer_literal=True)
def on_stack(_, count):
    """Room for a constant number of float32s."""

    def generate(context, builder, signature, arguments):
        room = cgutils.alloca_once(builder, F32, size=count.literal_value)
        room.align = 64
        return room

    return types.CPointer(types.float32)(count), generate


@intrinsic
def claim(_, counter):
    """The next number of a count that several threads share."""

    def generate(context, builder, signature, arguments):
        return builder.atomic_rmw("add", arguments[0], I64(1), "release")

    return types.int64(counter), generate


@intrinsic
def claimed(_, counter):
    """That count. What the threads wrote before they raised it can then be read."""
    return types.int64(counter), lambda context, builder, signature, given: builder.load_atomic(*given, "acquire", 8)


@intrinsic
def call(_, address, arguments):
    """Call the C function at this address, with whole numbers or addresses."""

    def generate(context, builder, signature, given):
        values = [
            context.cast(builder, *pair, types.int64)
            for pair in zip(cgutils.unpack_tuple(builder, given[1]), arguments, strict=True)
        ]
        function = builder.inttoptr(given[0], ir.FunctionType(ir.VoidType(), [I64] * len(values)).as_pointer())
        builder.call(function, values)

    return types.void(types.int64, arguments), generate
