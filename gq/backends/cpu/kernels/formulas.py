"""A formula and its operands, as vector code. Every kernel that applies a formula uses this."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gq.backends.cpu.jobs import Access, Elementwise
from gq.backends.cpu.kernels import primitives
from gq.backends.cpu.kernels.builder import (
    I32,
    Code,
    Int,
    Value,
    Variable,
    element,
    size_of,
    vector,
)
from gq.backends.cpu.kernels.tables import Table
from gq.ops import scalar
from gq.ops.functions import ROUNDER
from gq.runtime.formula import Apply, Fetch, Formula, Load, Number, operands_of


@dataclass(frozen=True)
class Operand:
    """An input or output within one index of the outer axes.

    Vectors run along columns. `count` says how many lanes are real, if not all are.
    """

    code: Code
    access: Access
    address: Int
    row_stride: Int
    column_stride: Int

    def _at(self, dtype: str, row: Int, column: Int) -> Int:
        if self.access is Access.SCALAR:
            return self.address
        start = self.address + (0 if self.access is Access.PER_COLUMN else row * self.row_stride)
        if self.access is Access.PER_ROW:
            return start
        is_dense = self.access in (Access.DENSE, Access.PER_COLUMN)
        return start + column * (size_of(element(dtype)) if is_dense else self.column_stride)

    def load(self, dtype: str, row: Int, column: Int, lanes: int, count: Int | None) -> Value:
        code, kind, address = self.code, element(dtype), self._at(dtype, row, column)
        if self.access in (Access.SCALAR, Access.PER_ROW):
            stored = code.splat(code.load(kind, address), lanes)
        elif self.access is Access.STRIDED:
            positions = code.iota(lanes)
            if count is not None:
                real = code.first_lanes(count, lanes)
                positions = code.ir.select(real, positions, positions.type(None))
            stored = code.gather(kind, address, positions, self.column_stride)
        else:
            stored = code.load(vector(kind, lanes), address)
        return primitives.from_memory(code, stored, dtype)

    def store(self, value: Value, dtype: str, row: Int, column: Int, count: Int | None) -> None:
        code, address = self.code, self._at(dtype, row, column)
        stored = primitives.to_memory(code, value, dtype)
        if self.access in (Access.SCALAR, Access.PER_ROW):
            code.store(code.ir.extract_element(stored, I32(0)), address)
        elif self.access is Access.STRIDED:
            real = stored.type.count if count is None else count
            code.scatter(stored, address, self.column_stride, real)
        elif count is None:
            code.store(stored, address)
        else:
            code.store_first(stored, address, count)


class Operands:
    """The table that `jobs.Elementwise` describes, read for one index of the outer axes."""

    def __init__(self, code: Code, spec: Elementwise, table: Int, outer: Int) -> None:
        self.code, self.formula = code, spec.formula
        accesses = spec.inputs + spec.outputs
        addresses = [Variable(code, code.read(table, 1 + 3 * n)) for n in range(len(accesses))]
        tables = 1 + 3 * len(accesses)
        rest = Variable(code, outer)
        with code.loop(0, code.read(table, 0)) as axis:
            entry = axis * (1 + len(accesses)) + tables + 2 * len(spec.tables)
            size = code.read(table, entry)
            position = rest.get() % size
            rest.set(rest.get() // size)
            for n, address in enumerate(addresses):
                address.set(address.get() + position * code.read(table, entry + 1 + n))
        found = [
            Operand(code, access, address.get(), *(code.read(table, 3 * n + k) for k in (2, 3)))
            for n, (access, address) in enumerate(zip(accesses, addresses, strict=True))
        ]
        self.inputs, self.outputs = found[: len(spec.inputs)], found[len(spec.inputs) :]
        self.tables = [
            Table(
                code, code.read(table, tables + 2 * n), code.read(table, tables + 2 * n + 1), small
            )
            for n, small in enumerate(spec.tables)
        ]

    def loads(self, *accesses: Access) -> list[int]:
        """The instructions that load operands of these kinds."""
        return [
            position
            for position, instruction in enumerate(self.formula.instructions)
            if isinstance(instruction, Load) and self.inputs[instruction.index].access in accesses
        ]


def needed(formula: Formula, wanted: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """In order, the instructions that give `wanted` from what is `known`."""
    pending, stops = set(wanted), set(known)
    for position in reversed(range(len(formula.instructions))):
        if position in pending and position not in stops:
            pending.update(operands_of(formula.instructions[position]))
    return sorted(pending - stops)


class Evaluation:
    """A formula's values at one vector of elements, emitted as they are asked for."""

    def __init__(
        self,
        operands: Operands,
        row: Int,
        column: Int,
        lanes: int,
        count: Int | None = None,
        known: dict[int, Value] | None = None,
    ) -> None:
        self._operands, self._code = operands, operands.code
        self._instructions = operands.formula.instructions
        self._row, self._column, self._lanes, self._count = row, column, lanes, count
        self.known = dict(known or {})

    def value(self, wanted: int) -> Value:
        for position in needed(self._operands.formula, [wanted], self.known):
            self.known[position] = self._emit(position)
        return self.known[wanted]

    def values(self, wanted: Iterable[int]) -> dict[int, Value]:
        return {position: self.value(position) for position in wanted}

    def store(self, output: int) -> None:
        result = self._operands.formula.results[output]
        dtype, place = self._instructions[result].dtype, (self._row, self._column, self._count)
        self._operands.outputs[output].store(self.value(result), dtype, *place)

    def _emit(self, position: int) -> Value:
        code = self._code
        match self._instructions[position]:
            case Load(dtype=dtype, index=index):
                place = self._row, self._column, self._lanes, self._count
                return self._operands.inputs[index].load(dtype, *place)
            case Number() as number:
                return primitives.constant(code, number.value, self._lanes)
            case Fetch(dtype=dtype, table=table, position=index):
                return self._operands.tables[table].fetch(dtype, self.known[index])
            case Apply(op=op, args=args):
                if isinstance(op, scalar.Cast) and (packed := self._saturated(op.dtype, args[0])):
                    return packed
                dtype = self._instructions[args[-1]].dtype
                return primitives.apply(code, op, dtype, [self.known[arg] for arg in args])
        raise AssertionError("sums and folds come from the kernel")

    def _saturated(self, dtype: str, source: int) -> Value | None:
        """A clip and a cast to bytes as x86's saturating packs, which LLVM does not find."""
        code = self._code
        if dtype not in ("int8", "uint8") or not primitives.can_pack(code, self.known[source]):
            return None
        clip = self._integer_clip(source) or self._rounding_clip(source)
        limits = np.iinfo(dtype)
        if clip is None or not limits.min <= clip[1] <= clip[2] <= limits.max:
            return None
        packed, sign = primitives.pack_bytes(code, clip[0](), dtype), dtype[0].replace("i", "s")
        packed = code.overloaded(f"{sign}max", packed, code.like(packed, clip[1]))
        return code.overloaded(f"{sign}min", packed, code.like(packed, clip[2]))

    def _integer_clip(self, position: int) -> tuple[Callable[[], Value], int, int] | None:
        """What `ops.Clip` expands to, as its operand and bounds."""
        outer = self._with_number(position, scalar.Maximum)
        inner = outer and self._with_number(outer[0], scalar.Minimum)
        if not outer or not inner or self._instructions[position].dtype != "int32":
            return None
        return lambda: self.value(inner[0]), int(outer[1]), int(inner[1])

    def _rounding_clip(self, position: int) -> tuple[Callable[[], Value], int, int] | None:
        """What `ops.Quantize` expands to when its zero point is 0."""
        bits = self._instructions[position]
        if not isinstance(bits, Apply) or not isinstance(bits.op, scalar.Reinterpret):
            return None
        rounded = self._with_number(bits.args[0], scalar.Add)
        upper = rounded and self._with_number(rounded[0], scalar.Minimum)
        lower = upper and self._with_number(upper[0], scalar.Maximum, side=0)
        if not rounded or not upper or not lower or rounded[1] != ROUNDER:
            return None
        if not (lower[1].is_integer() and upper[1].is_integer()):
            return None

        def nearest() -> Value:
            # NaN gets past this minimum, and then converts to the lowest integer, as it should.
            x = self.value(lower[0])
            pair = [x, self._code.like(x, upper[1])]
            capped = primitives.apply(self._code, scalar.Minimum(), "float32", pair)
            return primitives.nearest_integers(self._code, capped)

        return nearest, int(lower[1]), int(upper[1])

    def _with_number(self, position: int, kind: type, side: int = 1) -> tuple[int, float] | None:
        """The other operand and the number, if this applies `kind` with a number on that side."""
        call = self._instructions[position]
        if not isinstance(call, Apply) or not isinstance(call.op, kind):
            return None
        number = self._instructions[call.args[side]]
        if not isinstance(number, Number):
            return None
        return call.args[1 - side], float(number.value.item())
