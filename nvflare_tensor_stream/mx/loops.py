"""The kernels' loops, emitted as vector code: one block of 32 values is one vector.

Each loop handles whole blocks and checks no bounds; `kernels.py` does that. A block is read before any of it is
written, so an output may be the same array as an input. `tests/mx/reference.py` states the arithmetic plainly.
"""

from __future__ import annotations

import math

from llvmlite import ir
from numba.core import cgutils

from .formats import BLOCK, NAN_SCALE, SCALE_BIAS, Dtype, Format
from .vectors import F32, F64, I8, I16, I32, Buffer, Variable, Vector, constant

# float16 goes through the same integer arithmetic as the elements: LLVM's own conversion calls a
# runtime library, which numba does not link, on CPUs without an instruction for it.
_HALF = Format("float16", 16, 10, -14, 15, 65504.0, infinity=0x7C00, first_nan=0x7C01)
# `_GROUP` blocks are packed together, and memory is prefetched `_AHEAD` blocks ahead.
_GROUP, _AHEAD = 16, 64
_SUM_LANES = 8
_MAGNITUDE, _EXPONENT, _SIGN, _NAN = 0x7FFFFFFF, 0x7F800000, -(1 << 31), 0x7FC00000


def decode(builder: ir.IRBuilder, spec: Format, dtype: Dtype, rule: str, blocks: ir.Value, *buffers: Buffer) -> None:
    elements, scales, out = buffers
    with cgutils.for_range(builder, blocks) as loop:
        out.store(loop.index, _narrow(dtype, _decoded(spec, elements, scales, loop.index)))


def add(builder: ir.IRBuilder, spec: Format, dtype: Dtype, rule: str, blocks: ir.Value, *buffers: Buffer) -> None:
    elements, scales, weight, base, out = buffers
    factor = weight.load(blocks.type(0), F32, 1)
    with cgutils.for_range(builder, blocks) as loop:
        start = _load_or_zero(builder, dtype, base, loop.index)
        out.store(loop.index, _narrow(dtype, start + _decoded(spec, elements, scales, loop.index) * factor))


def subtract(
    builder: ir.IRBuilder, spec: Format, dtype: Dtype, rule: str, blocks: ir.Value, *buffers: Buffer
) -> tuple[Vector, ...]:
    new, base, out = buffers
    # As integers, magnitudes order as floats do, with infinity and then NaN above all others.
    largest, zeros = (Variable(constant(builder, I32, BLOCK, 0)) for _ in range(2))
    squares = Variable(constant(builder, F64, _SUM_LANES, 0.0))
    with cgutils.for_range(builder, blocks) as loop:
        values = _load(dtype, new, loop.index)
        magnitude, step = values.view(I32) & _MAGNITUDE, values - _load_or_zero(builder, dtype, base, loop.index)
        largest.set(largest.get().at_least(magnitude))
        zeros.set(zeros.get() + magnitude.compare("==", 0).convert("zext", I32))
        _add_squares(squares, step)
        out.store(loop.index, step)
    peak = largest.get().greatest().view(F32).convert("fpext", F64)
    return peak, zeros.get().total().convert("sitofp", F64), squares.get().total()


def apply(builder: ir.IRBuilder, spec: Format, dtype: Dtype, rule: str, blocks: ir.Value, *buffers: Buffer) -> None:
    decoded, base, out = buffers
    with cgutils.for_range(builder, blocks) as loop:
        start = _load_or_zero(builder, dtype, base, loop.index)
        out.store(loop.index, _narrow(dtype, start + decoded.load(loop.index, F32, BLOCK)))


def settle(
    builder: ir.IRBuilder, spec: Format, dtype: Dtype, rule: str, blocks: ir.Value, *buffers: Buffer
) -> tuple[Vector]:
    wanted, decoded, base, applied = buffers
    squares = Variable(constant(builder, F64, _SUM_LANES, 0.0))
    with cgutils.for_range(builder, blocks) as loop:
        start = _load_or_zero(builder, dtype, base, loop.index)
        stored = _narrow(dtype, start + decoded.load(loop.index, F32, BLOCK))
        _add_squares(squares, wanted.load(loop.index, F32, BLOCK) - (_widen(dtype, stored) - start))
        with builder.if_then(applied.present):
            applied.store(loop.index, stored)
    return (squares.get().total(),)


def _add_squares(running: Variable, values: Vector) -> None:
    wide = values.convert("fpext", F64)  # in float64, the squares neither overflow nor underflow
    running.set(running.get() + (wide * wide).total(_SUM_LANES))


def encode(builder: ir.IRBuilder, spec: Format, dtype: Dtype, rule: str, blocks: ir.Value, *buffers: Buffer) -> None:
    """Emits the loop that packs blocks of values into elements and scales.

    A block's steps form one long chain. Taking a group of blocks through one step at a time lets the CPU overlap them.
    """
    source, elements, scales = buffers
    kept, exponents, chosen = (Buffer.on_stack(builder, _GROUP * size) for size in (4 * BLOCK, 4, 4))
    with cgutils.for_range_slice(builder, blocks.type(0), blocks, blocks.type(_GROUP)) as (first, _):
        left = builder.sub(blocks, first)
        count = builder.select(builder.icmp_signed("<", left, left.type(_GROUP)), left, left.type(_GROUP))

        with cgutils.for_range(builder, count) as loop:
            values = _load(dtype, source, builder.add(first, loop.index))
            exponent = (values.view(I32) & _MAGNITUDE).greatest() >> 23
            kept.store(loop.index, values)
            exponents.store(loop.index, exponent)
            chosen.store(loop.index, (exponent - spec.max_exponent).at_least(0))

        if rule == "best":
            with cgutils.for_range(builder, count) as loop:
                scale, has_room = chosen.load(loop.index, I32, 1), _has_room(dtype, exponents.load(loop.index, I32, 1))
                scaled = _scaled(spec, kept.load(loop.index, F32, BLOCK), scale)
                near = _round(spec, scaled, has_room)[1] - scaled
                far = _round(spec, scaled * 0.5, has_room)[1] * 2.0 - scaled
                step_up = (near * near - far * far).total().compare(">", 0.0) & has_room
                chosen.store(loop.index, scale + step_up.convert("zext", I32))

        with cgutils.for_range(builder, count) as loop:
            index, values = builder.add(first, loop.index), kept.load(loop.index, F32, BLOCK)
            scale, exponent = chosen.load(loop.index, I32, 1), exponents.load(loop.index, I32, 1)
            codes, _ = _round(spec, _scaled(spec, values, scale), _has_room(dtype, exponent))
            if not spec.integer:
                codes = codes | ((values.view(I32) & _SIGN) >> (32 - spec.bits))
            not_finite = exponent.compare("==", 255)
            scale = scale.replace(not_finite, NAN_SCALE)
            elements.store(index, _pack(spec, codes.convert("trunc", I8)).replace(not_finite, 0))
            scales.store(index, scale.convert("trunc", I8))
            # A group is read in one burst, so memory would otherwise idle while it is being packed.
            source.prefetch(builder.add(index, index.type(_AHEAD)), BLOCK * dtype.itemsize)


def _has_room(dtype: Dtype, exponent: Vector) -> Vector:
    # In the dtype's top binade, rounding up to the next power of two would decode to infinity.
    return exponent.compare("<", dtype.max_exponent + SCALE_BIAS)


def _scaled(spec: Format, values: Vector, scale: Vector) -> Vector:
    return (values if spec.integer else (values.view(I32) & _MAGNITUDE).view(F32)) * _inverse_scale(scale)


def _round(spec: Format, scaled: Vector, has_room: Vector) -> tuple[Vector, Vector]:
    """Returns the codes and values of the nearest elements. A float format is given magnitudes."""
    if not spec.integer:
        return _round_magnitude(spec, scaled.at_most(spec.largest))
    lowest = constant(scaled.builder, F32, 1, -spec.largest).replace(has_room, -2.0)
    magic = 1.5 * 2.0 ** (23 - spec.mantissa_bits)
    shifted = scaled.at_most(spec.largest).at_least(lowest) + magic
    return shifted.view(I32), shifted - magic


def _round_magnitude(spec: Format, magnitude: Vector) -> tuple[Vector, Vector]:
    # Adding a power of two whose last place is the element's spacing makes the CPU round to it, ties to even,
    # and leaves the number of steps in the sum's low bits.
    dropped, lowest = 23 - spec.mantissa_bits, (spec.min_exponent + 127) << 23
    binade = (magnitude.view(I32) & _EXPONENT).at_least(lowest)
    magic = binade + (dropped << 23)
    shifted = magnitude + magic.view(F32)
    return shifted.view(I32) - magic + ((binade - lowest) >> dropped), shifted - magic.view(F32)


def _element_values(spec: Format, codes: Vector) -> Vector:
    if spec.integer:
        return codes.convert("sitofp", F32) * 2.0**-spec.mantissa_bits
    codes = codes.convert("zext", I32)
    magnitude = codes & ((1 << (spec.bits - 1)) - 1)
    normal = ((magnitude << (23 - spec.mantissa_bits)) + ((spec.min_exponent + 126) << 23)).view(F32)
    # Read as a normal, a subnormal code gains a leading one. The second term removes it, and is the lesser only then.
    value = normal.at_most(normal + normal - 2.0**spec.min_exponent)
    if spec.infinity is not None:
        value = value.replace(magnitude.compare("==", spec.infinity), math.inf)
    if spec.first_nan is not None:
        value = value.replace(magnitude.compare(">=", spec.first_nan), math.nan)
    return (value.view(I32) | ((codes << (32 - spec.bits)) & _SIGN)).view(F32)


def _scale_value(scale: Vector) -> Vector:
    # Byte 0 is 2 ** -127, a subnormal float32.
    return (scale << 23).at_least(1 << 22).replace(scale.compare("==", NAN_SCALE), _NAN).view(F32)


def _inverse_scale(scale: Vector) -> Vector:
    return ((scale.like(2 * SCALE_BIAS) - scale) << 23).at_least(1 << 22).view(F32)


def _decoded(spec: Format, elements: Buffer, scales: Buffer, index: ir.Value) -> Vector:
    codes = _unpack(spec, elements.load(index, I8, spec.block_bytes))
    return _element_values(spec, codes) * _scale_value(scales.load(index, I8, 1).convert("zext", I32))


def _pack(spec: Format, codes: Vector) -> Vector:
    if spec.bits == 4:
        pairs = codes.view(I16)
        return (pairs | (pairs >> 4)).convert("trunc", I8)
    if spec.bits == 6:
        pairs = codes.view(I16)
        fours = ((pairs & 0x3F) | ((pairs >> 2) & 0xFC0)).view(I32)
        return ((fours & 0xFFF) | ((fours >> 4) & 0xFFF000)).view(I8).pick(i for i in range(BLOCK) if i % 4 < 3)
    return codes


def _unpack(spec: Format, packed: Vector) -> Vector:
    """Returns one code in the low bits of each lane. The bits above the code are not cleared."""
    if spec.bits == 4:
        pairs = packed.convert("zext", I16)
        return (pairs | (pairs << 4)).view(I8)
    if spec.bits == 6:
        fours = packed.pick(i // 4 * 3 + min(i % 4, 2) for i in range(BLOCK)).view(I32)
        pairs = ((fours & 0xFFF) | ((fours << 4) & 0xFFF0000)).view(I16)
        return ((pairs & 0x3F) | ((pairs << 2) & 0x3F00)).view(I8)
    return packed


def _load(dtype: Dtype, buffer: Buffer, index: ir.Value) -> Vector:
    return _widen(dtype, buffer.load(index, F32 if dtype.itemsize == 4 else I16, BLOCK))


def _load_or_zero(builder: ir.IRBuilder, dtype: Dtype, buffer: Buffer, index: ir.Value) -> Vector:
    values = Variable(constant(builder, F32, BLOCK, 0.0))
    with builder.if_then(buffer.present):
        values.set(_load(dtype, buffer, index))
    return values.get()


def _widen(dtype: Dtype, stored: Vector) -> Vector:
    if dtype.name == "bfloat16":
        return (stored.convert("zext", I32) << 16).view(F32)
    return _element_values(_HALF, stored) if dtype.name == "float16" else stored


def _narrow(dtype: Dtype, values: Vector) -> Vector:
    bits = values.view(I32)
    if dtype.name == "bfloat16":
        # Every NaN that gets here has zeros in its low half, so rounding cannot carry out of it.
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).convert("trunc", I16)
    if dtype.name == "float16":
        magnitude = bits & _MAGNITUDE
        codes, _ = _round_magnitude(_HALF, magnitude.view(F32).at_most(65536.0))
        codes = codes.replace(magnitude.compare(">", _EXPONENT), 0x7E00)
        return (codes | ((bits >> 16) & 0x8000)).convert("trunc", I16)
    return values
