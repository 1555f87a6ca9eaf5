"""Loops, integers and vectors on top of llvmlite's builder, for the bodies of intrinsics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from gq.backends.cpu.isa import Isa

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
type Value = Any  # an llvmlite value, which is usually a vector
type Type = Any


def element(dtype: str) -> Type:
    """How a dtype is held in memory. float16 is only ever bits."""
    floats = {"float32": F32, "float64": F64}
    return floats.get(dtype) or ir.IntType(8 * np.dtype(dtype).itemsize)


def vector(kind: Type, lanes: int) -> Type:
    return ir.VectorType(kind, lanes)


def size_of(kind: Type) -> int:
    if isinstance(kind, ir.VectorType):
        return int(kind.count) * size_of(kind.element)
    return 4 if kind == F32 else 8 if kind == F64 else int(kind.width) // 8


def mangled(kind: Type) -> str:
    """A type as the names of LLVM's intrinsics spell it."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def _arithmetic(name: str, reflected: bool = False) -> Callable[[Int, Int | int], Int]:
    def method(self: Int, other: Int | int) -> Int:
        operands = self.value, _raw(other)
        return Int(self.builder, getattr(self.builder, name)(*operands[:: -1 if reflected else 1]))

    return method


def _comparison(symbol: str) -> Callable[[Int, Int | int], Value]:
    return lambda self, other: self.builder.icmp_signed(symbol, self.value, _raw(other))


def _raw(number: Int | int) -> Value:
    return number.value if isinstance(number, Int) else I64(number)


class Int:
    """A run-time int64: a size or an address. Division is for numbers that are not negative."""

    def __init__(self, builder: Any, value: Value) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __floordiv__, __mod__, __and__ = _arithmetic("udiv"), _arithmetic("urem"), _arithmetic("and_")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def within(self, size: Int | int) -> Value:
        """Whether `0 <= self < size`."""
        return self.builder.icmp_unsigned("<", self.value, _raw(size))


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, code: Code, initial: Value) -> None:
        self._ir, self._is_int = code.ir, isinstance(initial, Int | int)
        self._slot = cgutils.alloca_once(code.ir, I64 if self._is_int else initial.type)
        self.set(initial)

    def get(self) -> Value:
        value = self._ir.load(self._slot)
        return Int(self._ir, value) if self._is_int else value

    def set(self, value: Value) -> None:
        self._ir.store(_raw(value) if self._is_int else value, self._slot)


class Code:
    """The body of one intrinsic, while it is written. Offsets and addresses count bytes."""

    def __init__(self, builder: Any, isa: Isa) -> None:
        self.ir, self.isa = builder, isa

    def int(self, number: Int | Any) -> Int:
        return Int(self.ir, _raw(number))

    def select(self, condition: Value, a: Int | Any, b: Int | Any) -> Int:
        return Int(self.ir, self.ir.select(condition, _raw(a), _raw(b)))

    def min(self, a: Int, b: Int | Any) -> Int:
        return self.select(a < b, a, b)

    def max(self, a: Int, b: Int | Any) -> Int:
        return self.select(a > b, a, b)

    @contextmanager
    def loop(self, start: Int | Any, stop: Int | Any, step: Int | Any = 1) -> Iterator[Int]:
        with cgutils.for_range_slice(self.ir, _raw(start), _raw(stop), _raw(step), I64) as (
            index,
            _,
        ):
            yield Int(self.ir, index)

    def when(self, condition: Value) -> Any:
        return self.ir.if_then(condition)

    def either(self, condition: Value) -> Any:
        return self.ir.if_else(condition)

    def pointer(self, kind: Type, address: Int, offset: Int | Any = 0) -> Value:
        start = self.ir.inttoptr(address.value, I8.as_pointer())
        return self.ir.bitcast(self.ir.gep(start, [_raw(offset)]), kind.as_pointer())

    def load(self, kind: Type, address: Int, offset: Int | Any = 0) -> Value:
        return self.ir.load(self.pointer(kind, address, offset), align=1)

    def store(self, value: Value, address: Int, offset: Int | Any = 0) -> None:
        self.ir.store(value, self.pointer(value.type, address, offset), align=1)

    def read(self, table: Int, index: Int | Any, kind: Type = I64) -> Int:
        """An entry of an array of integers."""
        return self.extend(self.load(kind, table, index * size_of(kind)))

    def extend(self, scalar: Value) -> Int:
        return Int(self.ir, self.ir.sext(scalar, I64))

    def record(self, layout: Any, address: Int) -> Any:
        """The fields of one of the records of `jobs`."""
        fields = enumerate(layout._fields)
        return SimpleNamespace(**{name: self.read(address, index) for index, name in fields})

    def temporary(self, kind: Type, count: Any = 1) -> Int:
        """The address of some stack memory."""
        slot = cgutils.alloca_once(self.ir, ir.ArrayType(kind, count))
        return Int(self.ir, self.ir.ptrtoint(slot, I64))

    def call(self, name: str, result: Type, *operands: Value) -> Value:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.ir.module, signature, name)
        return self.ir.call(function, operands)

    def overloaded(self, name: str, *operands: Value) -> Value:
        """One of LLVM's intrinsics whose result has the type of its first operand."""
        kind = operands[0].type
        return self.call(f"llvm.{name}.{mangled(kind)}", kind, *operands)

    def x86(self, mnemonic: str, result: Type, *operands: Value, updates: bool = False) -> Value:
        """Exactly this instruction: LLVM would split or widen some of them.

        One that `updates` adds to its first operand.
        """
        register = "v" if self.isa.has_masks else "x"
        sources = ["0" if updates else register, register, register][: len(operands)]
        read = range(len(operands), int(updates), -1)
        text = f"{mnemonic} {''.join(f'${number}, ' for number in read)}$0"
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        constraints = ",".join([f"={register}", *sources])
        return self.ir.asm(signature, text, constraints, operands, side_effect=False)

    def prefetch(self, address: Int, offset: Int | Any = 0) -> None:
        """Start to bring a line into the second-level cache."""
        line = self.pointer(I8, address, offset)
        self.call("llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    def splat(self, scalar: Value, lanes: Any) -> Value:
        one = self.ir.insert_element(vector(scalar.type, 1)(ir.Undefined), scalar, I32(0))
        return self.ir.shuffle_vector(one, one, vector(I32, lanes)(None))

    def like(self, model: Value, number: Any) -> Value:
        """A constant with the type of the vector `model`."""
        return self.splat(model.type.element(number), model.type.count)

    def shuffle(self, a: Value, b: Value, order: Iterable[Any]) -> Value:
        positions = list(order)
        return self.ir.shuffle_vector(a, b, vector(I32, len(positions))(positions))

    def split(self, whole: Value, lanes: Any) -> list[Value]:
        if whole.type.count == lanes:
            return [whole]
        starts = range(0, whole.type.count, lanes)
        return [self.shuffle(whole, whole, range(start, start + lanes)) for start in starts]

    def join(self, parts: Sequence[Value]) -> Value:
        """A power of two of vectors, end to end."""
        while len(parts) > 1:
            order = range(2 * parts[0].type.count)
            parts = [
                self.shuffle(a, b, order) for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    def interleave(self, rows: Sequence[Value]) -> Value:
        """The first element of each vector, then the second of each, and so on."""
        lanes = rows[0].type.count
        padded = [*rows, rows[0]] if len(rows) == 3 else rows
        whole = self.join(padded)
        order = (row * lanes + lane for lane in range(lanes) for row in range(len(rows)))
        return self.shuffle(whole, whole, order)

    def transpose(self, kind: Type, start: Int, stride: Int, count: Int, to: Int) -> None:
        """Store the columns of a square of vectors, of which the first `count` are real."""
        side, half = kind.count, kind.count // 2
        rows = [self.load(kind, start, self.min(count - 1, n) * stride) for n in range(side)]
        low = [source + lane for lane in range(half) for source in (0, side)]
        orders = low, [lane + half for lane in low]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self.shuffle(a, b, order) for a, b in pairs for order in orders]
        for n, row in enumerate(rows):
            self.store(row, to, n * size_of(kind))

    def view(self, value: Value, kind: Type) -> Value:
        """The same bits as a vector of `kind`."""
        return self.ir.bitcast(value, vector(kind, size_of(value.type) // size_of(kind)))

    def widen(self, value: Value, dtype: str, kind: Type) -> Value:
        extend = self.ir.zext if dtype[0] == "u" else self.ir.sext
        return extend(value, vector(kind, value.type.count))

    def iota(self, lanes: Any) -> Value:
        return vector(I32, lanes)(list(range(lanes)))

    def first_lanes(self, count: Int, lanes: Any) -> Value:
        """A mask of the lanes below `count`."""
        limit = self.splat(self.ir.trunc(count.value, I32), lanes)
        return self.ir.icmp_signed("<", self.iota(lanes), limit)

    def gather(self, kind: Type, address: Int, positions: Value, stride: Int | Any) -> Value:
        """The elements at `address + positions * stride`."""
        lanes = positions.type.count
        wide = self.ir.sext(positions, vector(I64, lanes))
        offsets = self.ir.mul(wide, self.splat(_raw(stride), lanes))
        result = vector(kind, lanes)(ir.Undefined)
        for lane in range(lanes):
            offset = Int(self.ir, self.ir.extract_element(offsets, I32(lane)))
            result = self.ir.insert_element(result, self.load(kind, address, offset), I32(lane))
        return result

    def scatter(self, value: Value, address: Int, stride: Int | Any, count: Int | Any) -> None:
        kind, spill = value.type.element, self.temporary(value.type)
        self.store(value, spill)
        with self.loop(0, count) as lane:
            # As an atomic store it does not become a call of memcpy, which spills every register.
            place = self.pointer(kind, address, lane * stride)
            scalar = self.load(kind, spill, lane * size_of(kind))
            self.ir.store_atomic(scalar, place, "monotonic", size_of(kind))

    def store_first(self, value: Value, address: Int, count: Int) -> None:
        """Store `count` lanes, and touch nothing after them."""
        kind = value.type
        if self.isa.has_masks:
            name, mask = (
                f"llvm.masked.store.{mangled(kind)}.p0",
                self.first_lanes(count, kind.count),
            )
            self.call(name, ir.VoidType(), value, self.pointer(kind, address), I32(1), mask)
            return
        with self.either(count >= kind.count) as (whole, part):
            with whole:
                self.store(value, address)
            with part:
                self.scatter(value, address, size_of(kind.element), count)
