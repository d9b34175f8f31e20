"""Operators over LLVM's vector types, so that the kernels read as arithmetic.

Only target-independent instructions are used, and none has a fast-math flag. LLVM lowers them to whatever SIMD the
CPU has, and every CPU gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
_BITS = {I8: 8, I16: 16, I32: 32, I64: 64, F32: 32, F64: 64}
_CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Vector:
    """An LLVM vector in the function being built. Integer lanes compare as signed, and shift and widen as unsigned."""

    builder: ir.IRBuilder
    value: ir.Value

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    @property
    def is_float(self) -> bool:
        return self.value.type.element in (F32, F64)

    def like(self, other: Operand) -> Vector:
        """Returns a number, or a vector of one lane, repeated to this vector's width."""
        if not isinstance(other, Vector):
            return constant(self.builder, self.value.type.element, self.lanes, other)
        return other if other.lanes == self.lanes else other.pick([0] * self.lanes)

    def _apply(self, instruction: str, other: Operand) -> Vector:
        emit = getattr(self.builder, "f" + instruction if self.is_float else instruction)
        return Vector(self.builder, emit(self.value, self.like(other).value))

    def __add__(self, other: Operand) -> Vector:
        return self._apply("add", other)

    def __sub__(self, other: Operand) -> Vector:
        return self._apply("sub", other)

    def __mul__(self, other: Operand) -> Vector:
        return self._apply("mul", other)

    def __and__(self, other: Operand) -> Vector:
        return self._apply("and_", other)

    def __or__(self, other: Operand) -> Vector:
        return self._apply("or_", other)

    def __xor__(self, other: Operand) -> Vector:
        return self._apply("xor", other)

    def __lshift__(self, other: Operand) -> Vector:
        return self._apply("shl", other)

    def __rshift__(self, other: Operand) -> Vector:
        return self._apply("lshr", other)

    def compare(self, operator: str, other: Operand) -> Vector:
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Vector(self.builder, emit(operator, self.value, self.like(other).value))

    def replace(self, condition: Vector, other: Operand) -> Vector:
        """Returns `other` in the lanes where `condition` holds, and this vector elsewhere."""
        chosen = self.builder.select(self.like(condition).value, self.like(other).value, self.value)
        return Vector(self.builder, chosen)

    def at_most(self, other: Operand) -> Vector:
        return self.replace(self.compare(">", other), other)

    def at_most_unsigned(self, other: Operand) -> Vector:
        above = self.builder.icmp_unsigned(">", self.value, self.like(other).value)
        return self.replace(Vector(self.builder, above), other)

    def at_least(self, other: Operand) -> Vector:
        return self.replace(self.compare("<", other), other)

    def pick(self, lanes: Iterable[int]) -> Vector:
        indices = list(lanes)
        mask = ir.Constant(ir.VectorType(I32, len(indices)), indices)
        return Vector(self.builder, self.builder.shuffle_vector(self.value, self.value, mask))

    def look_up(self, indices: Vector) -> Vector:
        """Returns the lanes that `indices` name, which must exist. LLVM emits a single shuffle if the CPU has one."""
        builder, found = self.builder, self.value
        for lane in map(I32, range(self.lanes)):
            element = builder.extract_element(self.value, builder.extract_element(indices.value, lane))
            found = builder.insert_element(found, element, lane)
        # The fence changes no bit. It keeps LLVM from merging neighbouring look-ups into one too wide for a shuffle.
        floats = Vector(builder, found).view(F32).value
        fence = builder.module.declare_intrinsic(
            f"llvm.arithmetic.fence.v{floats.type.count}f32", fnty=ir.FunctionType(floats.type, [floats.type])
        )
        return Vector(builder, builder.call(fence, [floats])).view(self.value.type.element)

    def view(self, element: ir.Type) -> Vector:
        """Returns the same bits as lanes of another type."""
        lanes = self.lanes * _BITS[self.value.type.element] // _BITS[element]
        return Vector(self.builder, self.builder.bitcast(self.value, ir.VectorType(element, lanes)))

    def convert(self, instruction: str, element: ir.Type) -> Vector:
        return Vector(self.builder, getattr(self.builder, instruction)(self.value, ir.VectorType(element, self.lanes)))

    def resize(self, element: ir.IntType) -> Vector:
        """Returns integer lanes cut to, or widened to, another size."""
        return self.convert("zext" if element.width > self.value.type.element.width else "trunc", element)

    def total(self, lanes: int = 1) -> Vector:
        """Adds the upper half to the lower until `lanes` are left. The order fixes the rounding."""
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        return (self.pick(range(half)) + self.pick(range(half, self.lanes))).total(lanes)

    def greatest(self) -> Vector:
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        return self.pick(range(half)).at_least(self.pick(range(half, self.lanes))).greatest()


Operand = Vector | int | float


def constant(builder: ir.IRBuilder, element: ir.Type, lanes: int, number: float) -> Vector:
    return Vector(builder, ir.Constant(ir.VectorType(element, lanes), [number] * lanes))


def joined(parts: Sequence[Vector]) -> Vector:
    """Returns vectors of one type joined end to end. The number of vectors must be a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    lanes = ir.Constant(ir.VectorType(I32, 2 * low.lanes), list(range(2 * low.lanes)))
    return Vector(low.builder, low.builder.shuffle_vector(low.value, high.value, lanes))


class Variable:
    """A vector that outlives a branch or an iteration of a loop."""

    def __init__(self, initial: Vector) -> None:
        self._builder = initial.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(initial.value.type)
        self.set(initial)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    def set(self, vector: Vector) -> None:
        self._builder.store(vector.value, self._slot)


class Buffer:
    """Memory seen as a row of equal vectors. It need not be aligned."""

    def __init__(self, builder: ir.IRBuilder, data: ir.Value, nbytes: ir.Value) -> None:
        self._builder = builder
        self._data = builder.bitcast(data, I8.as_pointer())
        self.present = builder.icmp_signed("!=", nbytes, nbytes.type(0))

    @classmethod
    def on_stack(cls, builder: ir.IRBuilder, nbytes: int) -> Buffer:
        with builder.goto_entry_block():
            data = builder.alloca(ir.ArrayType(I8, nbytes))
        data.align = _CACHE_LINE
        return cls(builder, data, I64(nbytes))

    def after(self, nbytes: ir.Value) -> Buffer:
        """Returns the buffer that starts `nbytes` further on."""
        return Buffer(self._builder, self._builder.gep(self._data, [nbytes]), I64(1))

    def _address(self, index: ir.Value, kind: ir.VectorType) -> ir.Value:
        offset = self._builder.mul(index, index.type(kind.count * _BITS[kind.element] // 8))
        return self._builder.bitcast(self._builder.gep(self._data, [offset]), kind.as_pointer())

    def load(self, index: ir.Value, element: ir.Type, lanes: int) -> Vector:
        return Vector(self._builder, self._builder.load(self._address(index, ir.VectorType(element, lanes)), align=1))

    def store(self, index: ir.Value, vector: Vector) -> None:
        self._builder.store(vector.value, self._address(index, vector.value.type), align=1)

    def prefetch(self, index: ir.Value, nbytes: int) -> None:
        """Asks for a vector to be brought into the cache. This never faults, even beyond the buffer's end."""
        hint = self._builder.module.declare_intrinsic(
            "llvm.prefetch.p0", fnty=ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        )
        start = self._builder.mul(index, index.type(nbytes))
        for line in range(0, nbytes, _CACHE_LINE):
            address = self._builder.gep(self._data, [self._builder.add(start, start.type(line))])
            self._builder.call(hint, [address, I32(0), I32(3), I32(1)])  # to read, keep in every level, as data
