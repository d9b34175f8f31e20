"""Rice codes for the steps from a base to a piece of floats, emitted as vector code.

A step is the difference of two floats' bits, as integers, in zigzag order: 0, -1, 1, -2 and so on. It is roughly the
real change divided by the spacing of floats there, which both ends know from the base's exponent. So one scale for a
block gives each value its own width: that many low bits go as they are, and the rest in unary. A step that is too large
for such a code, as when a sign changes, escapes and is sent whole.

Each place in a block has its own stack of bits. The stacks spill 16-bit words into one stream, as interleaved rANS
coders do, so a row of values is coded at once. The encoder runs backwards, so that the decoder can run forwards.

The codes of a piece are that stream, the stacks, a header byte for each block, and any values after the last block.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..errors import BaseMismatch
from ..mx.compiler import READ, WRITE, buffers_of, compiled_variant
from ..mx.vectors import F32, I8, I16, I32, I64, Buffer, Variable, Vector, constant, joined
from .base import PIECE_VALUES, Bytes

# A row is one vector. The rows of a block share no stack, so the CPU overlaps them.
_ROW, _ROWS = 32, 4
_BLOCK = _ROW * _ROWS
# A header is 0 for an unchanged block. Any other has a scale, and may say that each row has a mask of values to skip.
_SCALE, _MASKED = 0x7F, 0x80
# A scale is the exponent of a typical change, plus this.
_SCALE_BIAS = 100
# This many sixteenths are added to a mean logarithm before it is cut to a scale. The value gives the shortest codes.
_ROUNDING = 4
# A stack is a 32-bit lane whose highest 1 marks its depth. It never holds less than a word.
_WORD, _EMPTY = 16, 1 << 16
# One shuffle moves this many words.
_GROUP = 8
# A row takes at most its mask, three words for each value, and the extra words that a shuffle touches.
_MOST_ROW_BYTES = _ROW // 8 + 2 * (3 * _ROW + _GROUP)
# Headers are chosen for this many blocks together, and memory is prefetched this many blocks ahead.
_RUN = 16


class _Float(NamedTuple):
    integer: ir.IntType
    mantissa: int
    bias: int

    @property
    def width(self) -> int:
        return int(self.integer.width) // 8

    @property
    def stacks(self) -> int:
        """Counts a block's stacks. float32 has a second for each place, for up to a word of a step's lowest bits."""
        return _BLOCK * self.width // 2


_FLOATS = {"float32": _Float(I32, 23, 127), "bfloat16": _Float(I16, 7, 127), "float16": _Float(I16, 10, 15)}


def encode(element: str, piece: Bytes, base: Bytes) -> tuple[Bytes, int]:
    """Returns the codes, which this thread's next call overwrites, and the bits that changed in any value."""
    kind, room = _FLOATS[element], _scratch.room
    blocks, tail, trailer = _layout(kind, piece, base)
    start, changed_bits = _kernel("encode", element)(blocks, len(room) - trailer, _SHUFFLES, piece, base, room)
    if tail:
        room[-tail:] = piece[-tail:]
        changed_bits |= int(np.bitwise_or.reduce((piece[-tail:] ^ base[-tail:]).view(f"<u{kind.width}")))
    return room[start:], changed_bits


def decode(element: str, codes: Bytes, base: Bytes, out: Bytes) -> None:
    """Undoes `encode` into `out`, which may be `base`."""
    blocks, tail, trailer = _layout(_FLOATS[element], out, base)
    end = len(codes) - trailer
    if end < 0 or _kernel("decode", element)(blocks, end, _SHUFFLES, codes, base, out) != (end, 0):
        raise BaseMismatch("a lossless frame is malformed, or was made from another base")
    if tail:
        out[-tail:] = codes[-tail:]


def _layout(kind: _Float, piece: Bytes, base: Bytes) -> tuple[int, int, int]:
    """Returns the number of blocks, the bytes of the piece after those, and the bytes of the codes after the stream."""
    if len(base) != len(piece) or len(piece) > PIECE_VALUES * kind.width:
        raise ValueError(f"{len(piece)} bytes with a base of {len(base)} are not a piece")
    blocks, tail = divmod(len(piece), _BLOCK * kind.width)
    return blocks, tail, 4 * kind.stacks + blocks + tail


class _CodeScratch(threading.local):
    """Each thread's buffer for codes. It has room for the longest codes, so the encoder checks no bounds."""

    def __init__(self) -> None:
        self.room = np.empty(PIECE_VALUES // _BLOCK * (_ROWS * _MOST_ROW_BYTES + 1) + 8 * _BLOCK, np.uint8)


def _shuffles() -> Bytes:
    """Returns the byte shuffles that move each subset of 8 words to the end, then the shuffles that deal them out."""
    chosen = np.arange(1 << _GROUP)[:, None] >> np.arange(_GROUP) & 1
    words = np.stack([chosen.argsort(axis=1, kind="stable"), chosen.cumsum(axis=1) - chosen])
    return np.ravel(2 * words[..., None] + np.arange(2)).astype(np.uint8)


_scratch, _SHUFFLES = _CodeScratch(), _shuffles()


class _WordWriter:
    """Emits the code that writes words backwards from a place in the codes, or reads them forwards."""

    def __init__(self, builder: ir.IRBuilder, shuffles: Buffer, codes: Buffer, place: ir.Value, stacks: Vector) -> None:
        self._builder, self._shuffles, self._codes = builder, shuffles, codes
        self._place = cgutils.alloca_once_value(builder, place)
        self._stacks, self._count = Buffer.on_stack(builder, 4 * stacks.lanes), stacks.lanes
        self._stacks.store(I64(0), stacks)

    def place(self) -> ir.Value:
        return self._builder.load(self._place)

    def here(self, nbytes: int = 0) -> Buffer:
        return self._codes.after(self._builder.add(self.place(), I64(nbytes)))

    def move(self, nbytes: ir.Value) -> None:
        self._builder.store(self._builder.add(self.place(), nbytes), self._place)

    def put(self, chosen: Vector, values: Vector) -> None:
        """Writes the lowest word of each chosen lane."""
        words = values.resize(I16)
        for first, order, count in reversed(list(self._groups(chosen, 0))):
            self.here(-2 * _GROUP).store(I64(0), words.pick(range(first, first + _GROUP)).view(I8).look_up(order))
            self.move(self._builder.mul(count, I64(-2)))

    def take(self, chosen: Vector) -> Vector:
        """Returns a word in each chosen lane, and anything in the others."""
        groups = []
        for _, order, count in self._groups(chosen, 1 << _GROUP):
            groups.append(self.here().load(I64(0), I8, 2 * _GROUP).look_up(order))
            self.move(self._builder.mul(count, I64(2)))
        return joined(groups).view(I16)

    def _groups(self, chosen: Vector, table: int) -> Iterator[tuple[int, Vector, ir.Value]]:
        """Yields each group's first lane, its shuffle, and how many of its lanes are chosen."""
        builder = self._builder
        bits = builder.zext(_bits(chosen), I64)
        for first in range(0, _ROW, _GROUP):
            mask = builder.and_(builder.lshr(bits, I64(first)), I64(0xFF))
            yield first, self._shuffles.load(builder.add(mask, I64(table)), I8, 2 * _GROUP), builder.ctpop(mask)

    def all_stacks(self) -> Vector:
        return self._stacks.load(I64(0), I32, self._count)

    def stacks(self, row: ir.Value, second: bool = False) -> _Stacks:
        index = self._builder.add(self._builder.urem(row, I64(_ROWS)), I64(_ROWS * second))
        return _Stacks(self, self._stacks, index)


class _Stacks(NamedTuple):
    """Emits the code that works on one stack for each value of a row. A code is at most a word long."""

    stream: _WordWriter
    memory: Buffer
    number: ir.Value

    def peek(self) -> Vector:
        return self.memory.load(self.number, I32, _ROW)

    def push(self, code: Vector, length: Vector) -> None:
        """Adds a code to each stack, after spilling a word from each stack where the code would not fit."""
        held, length = self.peek(), length.resize(I32)
        full = (held >> _WORD >> length.like(_WORD) - length).compare("!=", 0)
        self.stream.put(full, held)
        self.memory.store(self.number, held.replace(full, held >> _WORD) << length | code.resize(I32))

    def pop(self, length: Vector) -> None:
        held = self.peek() >> length.resize(I32)
        short = (held >> _WORD).compare("==", 0)
        self.memory.store(self.number, held.replace(short, held << _WORD | self.stream.take(short).resize(I32)))


def _bits(condition: Vector) -> ir.Value:
    return condition.builder.bitcast(condition.value, ir.IntType(condition.lanes))


def _any(condition: Vector) -> ir.Value:
    return cgutils.is_not_null(condition.builder, _bits(condition))


def _union(values: Vector) -> ir.Value:
    """Returns the OR of all lanes."""
    while half := values.lanes // 2:
        values = values.pick(range(half)) | values.pick(range(half, 2 * half))
    return values.builder.extract_element(values.resize(I64).value, I32(0))


def _lowest(values: Vector, count: Vector) -> Vector:
    return values ^ (values >> count << count)


def _is_zero(floats: Vector) -> Vector:
    return (floats << 1).compare("==", 0)


def _steps(kind: _Float, new: Vector, old: Vector) -> Vector:
    """Returns the differences in zigzag order. A difference from zero is rotated, so that the other zero is step 1."""
    difference = new - old
    sign = difference >> 8 * kind.width - 1
    return difference << 1 ^ (sign.like(0) - sign).replace(_is_zero(old), sign)


def _stepped(kind: _Float, steps: Vector, old: Vector) -> Vector:
    """Undoes `_steps`."""
    return old + (steps >> 1 ^ (steps.like(0) - (steps & 1)).replace(_is_zero(old), steps << 8 * kind.width - 1))


def _widths(kind: _Float, header: Vector, old: Vector) -> Vector:
    """Returns how many low bits of each step go as they are. A zero, which is likely to stay one, has none."""
    exponents = (old << 1 >> kind.mantissa + 1).resize(I16)
    widths = exponents.like((header & _SCALE).resize(I16) + (kind.bias + kind.mantissa - _SCALE_BIAS)) - exponents
    return widths.at_least(0).at_most(kind.mantissa).replace(_is_zero(old), 0)


def _split(kind: _Float, widths: Vector) -> tuple[Vector, Vector, Vector]:
    """Returns the parts of each width that go on the second stack and on the first, and how many zeros escape."""
    low = widths.at_most(_WORD) if kind.width == 4 else widths.like(0)
    high = widths - low
    return low.resize(I32), high, high.like(_WORD) - high


def _as_float32(kind: _Float, floats: Vector) -> list[Vector]:
    """Returns float32 vectors; 16-bit floats give two, of even and odd lanes. float16's inf and NaN become finite."""
    if kind.width == 4:
        return [floats.view(F32)]
    halves = [floats.view(I32) << 16, floats.view(I32) & -(1 << 16)]
    if kind.bias != 127:
        halves = [half & -(1 << 31) | (half << 1 >> 4) + (127 - kind.bias << 23) for half in halves]
    return [half.view(F32) for half in halves]


def _scale(kind: _Float, new: Vector, old: Vector) -> Vector:
    """Returns a block's scale: the mean logarithm of the largest change in each four, which outliers barely move.

    A change outside the range of scales is clamped or ignored, so a CPU's way with NaN and subnormals does not matter.
    """
    pairs = zip(_as_float32(kind, new), _as_float32(kind, old), strict=True)
    sizes = joined([(after - before).view(I32) & 0x7FFFFFFF for after, before in pairs])
    sizes = functools.reduce(Vector.at_least, (sizes.pick(range(at, at + _ROW)) for at in range(0, _BLOCK, _ROW)))
    # A float's bits are nearly its logarithm. Four bits are kept after the point.
    logarithms = ((sizes >> 19) - (127 - _SCALE_BIAS << 4)).at_most(_SCALE << 4)
    # One sum gives both the total of the logarithms, in its low 16 bits, and their count, in the bits above.
    total = (logarithms + (1 << 16)).replace(logarithms.compare("<", 1 << 4), 0).total()
    mean = Vector(new.builder, new.builder.udiv((total & 0xFFFF).value, (total >> 16).at_least(1).value))
    return (mean + _ROUNDING >> 4).at_least(1).resize(I8)


def _header(kind: _Float, new: Vector, old: Vector) -> Vector:
    """Returns the header of a changed block. It has masks if they are shorter than the codes that they spare."""
    scale, same = _scale(kind, new, old), new.compare("==", old)
    header = Variable(scale)
    with new.builder.if_then(_any(same)):
        lengths = _widths(kind, scale, old) + 1
        spared = lengths.like(0).replace(same, lengths).total()
        header.set(scale.replace(spared.compare(">", _BLOCK), scale | _MASKED))
    return header.get()


@contextmanager
def _backwards(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    first, beyond = builder.sub(stop, I64(1)), builder.sub(start, I64(1))
    with cgutils.for_range_slice(builder, first, beyond, I64(-step), inc=False) as (index, _):
        yield index


def _emit_encode(builder: ir.IRBuilder, kind: _Float, blocks: ir.Value, end: ir.Value, *buffers: Buffer) -> list[Any]:
    """Emits the loop that ends its stream at `end`, and returns where the stream starts and the bits that changed.

    A header takes one long chain of instructions. Choosing several before any is used lets the CPU overlap the chains.
    """
    shuffles, piece, base, codes = buffers
    stream = _WordWriter(builder, shuffles, codes, end, constant(builder, I32, kind.stacks, _EMPTY))
    headers = codes.after(end).after(I64(4 * kind.stacks))
    changed_bits = Variable(constant(builder, kind.integer, _ROW, 0))
    with _backwards(builder, I64(0), blocks, _RUN) as last:
        stop = builder.add(last, I64(1))
        start = builder.select(builder.icmp_signed(">", stop, I64(_RUN)), builder.sub(stop, I64(_RUN)), I64(0))
        with _backwards(builder, start, stop) as block:
            new, old = (buffer.load(block, kind.integer, _BLOCK) for buffer in (piece, base))
            headers.store(block, constant(builder, I8, 1, 0))
            with builder.if_then(_any((new ^ old).view(I64).compare("!=", 0))):
                headers.store(block, _header(kind, new, old))
        with _backwards(builder, builder.mul(start, I64(_ROWS)), builder.mul(stop, I64(_ROWS))) as row:
            for buffer in (piece, base):
                buffer.prefetch(builder.sub(row, I64(_RUN * _ROWS)), _ROW * kind.width)
            header = headers.load(builder.udiv(row, I64(_ROWS)), I8, 1)
            with builder.if_then(_any(header.compare("!=", 0))):
                new, old = (buffer.load(row, kind.integer, _ROW) for buffer in (piece, base))
                changed_bits.set(changed_bits.get() | new ^ old)
                _push_row(kind, stream, row, header, _steps(kind, new, old), old)
    codes.after(end).store(I64(0), stream.all_stacks())
    return [stream.place(), _union(changed_bits.get())]


def _push_row(kind: _Float, stream: _WordWriter, row: ir.Value, header: Vector, steps: Vector, old: Vector) -> None:
    builder = steps.builder
    skipped = (steps | (header & _MASKED ^ _MASKED).resize(kind.integer)).compare("==", 0)
    low, high, escape = _split(kind, _widths(kind, header, old))
    top = steps if kind.width == 2 else (steps >> low).at_most_unsigned(0xFFFF).resize(I16)
    unary = (top >> high).at_most_unsigned(escape)
    escaped = unary.compare("==", escape)
    if kind.width == 4:
        low = low.replace(escaped, _WORD).replace(skipped, 0)
        stream.stacks(row, second=True).push(_lowest(steps, low), low)
    with builder.if_then(_any(escaped)):
        stream.put(escaped, steps >> 8 * kind.width - _WORD)
    code = ((_lowest(top, high) << 1 | 1) << unary).replace(escaped | skipped, 0)
    stream.stacks(row).push(code, (unary + high + 1).replace(escaped, escape).replace(skipped, 0))
    mask = Vector(builder, builder.bitcast(skipped.value, ir.VectorType(I8, _ROW // 8)))
    stream.here(-mask.lanes).store(I64(0), mask)
    stream.move(builder.select(_any((header & _MASKED).compare("!=", 0)), I64(-mask.lanes), I64(0)))


def _emit_decode(builder: ir.IRBuilder, kind: _Float, blocks: ir.Value, end: ir.Value, *buffers: Buffer) -> list[Any]:
    """Emits the loop that reads a stream, and returns where it stopped and 0 if it left every stack empty.

    No row starts beyond `end`. A row that runs past `end` stays in the codes, since the stacks are longer than a row.
    """
    shuffles, codes, base, out = buffers
    stream = _WordWriter(builder, shuffles, codes, I64(0), codes.after(end).load(I64(0), I32, kind.stacks))
    headers = codes.after(end).after(I64(4 * kind.stacks))
    with cgutils.for_range(builder, builder.mul(blocks, I64(_ROWS))) as loop:
        row, nbytes = loop.index, _ROW * kind.width
        for buffer in (base, out):
            buffer.prefetch(builder.add(row, I64(_RUN * _ROWS)), nbytes)
        stream.here().prefetch(I64(_RUN * _ROWS), nbytes)
        old = base.load(row, kind.integer, _ROW)
        header, new = headers.load(builder.udiv(row, I64(_ROWS)), I8, 1), Variable(old)
        within = builder.icmp_signed("<=", stream.place(), end)
        with builder.if_then(builder.and_(_any(header.compare("!=", 0)), within)):
            new.set(_stepped(kind, _pop_row(kind, stream, row, header, old), old))
        out.store(row, new.get())
    return [stream.place(), _union(stream.all_stacks() ^ _EMPTY)]


def _pop_row(kind: _Float, stream: _WordWriter, row: ir.Value, header: Vector, old: Vector) -> Vector:
    """Undoes `_push_row`, and returns the steps."""
    builder, mask = old.builder, Variable(constant(old.builder, I8, _ROW // 8, 0))
    with builder.if_then(_any((header & _MASKED).compare("!=", 0))):
        mask.set(stream.here().load(I64(0), I8, _ROW // 8))
        stream.move(I64(_ROW // 8))
    skipped = Vector(builder, builder.bitcast(mask.get().value, ir.VectorType(ir.IntType(1), _ROW)))
    low, high, escape = _split(kind, _widths(kind, header, old))
    held = stream.stacks(row).peek() | _EMPTY
    # The lowest 1 is a power of two, whose exponent as a float counts the zeros before it.
    unary = (((held & held.like(0) - held).convert("sitofp", F32).view(I32) >> 23) - 127).resize(I16)
    escaped = unary.compare(">=", escape).replace(skipped, 0)
    top = Variable(unary << high | _lowest(held.resize(I16) >> unary >> 1, high))
    stream.stacks(row).pop((unary + high + 1).replace(escaped, escape).replace(skipped, 0))
    with builder.if_then(_any(escaped)):
        top.set(top.get().replace(escaped, stream.take(escaped)))
    steps = top.get().replace(skipped, 0).resize(kind.integer)
    if kind.width == 4:
        low, second = low.replace(escaped, _WORD).replace(skipped, 0), stream.stacks(row, second=True)
        steps = steps << low | _lowest(second.peek(), low)
        second.pop(low)
    return steps


@functools.cache
def _kernel(loop: str, element: str) -> Callable[..., tuple[int, int]]:
    variant = f"{loop}_{element}"

    def run(blocks: Any, end: Any, shuffles: Any, source: Any, base: Any, out: Any) -> Any:
        return _emit(variant, blocks, end, (shuffles, source, base, out))

    return compiled_variant(run, f"rice_{variant}", (types.int64, types.int64, READ, READ, READ, WRITE))


def _type_loop(typing_context: Any, variant: Any, blocks: Any, end: Any, arrays: Any) -> Any:
    if not isinstance(variant, types.StringLiteral):
        return None
    loop, element = variant.literal_value.split("_")
    emit, result = _emit_encode if loop == "encode" else _emit_decode, types.UniTuple(types.int64, 2)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffers = buffers_of(context, builder, arrays, args[3])
        return context.make_tuple(builder, result, emit(builder, _FLOATS[element], args[1], args[2], *buffers))

    return result(variant, blocks, end, arrays), generate


_emit: Any = intrinsic(prefer_literal=True)(_type_loop)
