"""Looking up a vector of positions in a table."""

from dataclasses import dataclass

from gq.backends.cpu.jobs import BYTE_TABLE
from gq.backends.cpu.kernels import primitives
from gq.backends.cpu.kernels.builder import (
    I1,
    I8,
    I32,
    Code,
    Int,
    Type,
    Value,
    Variable,
    element,
    size_of,
    vector,
)


@dataclass(frozen=True)
class Table:
    code: Code
    address: Int
    length: Int
    is_byte_table: bool

    def fetch(self, dtype: str, positions: Value) -> Value:
        """Positions are clamped, so no read leaves the table."""
        code = self.code
        if self.is_byte_table and primitives.can_pack(code, positions):
            found = self._shuffled(primitives.pack_bytes(code, positions, "uint8"))
        else:
            last = code.splat(code.ir.trunc((self.length - 1).value, I32), positions.type.count)
            positive = code.overloaded("smax", positions, positions.type(None))
            found = self._gathered(element(dtype), code.overloaded("smin", positive, last))
        return primitives.from_memory(code, found, dtype)

    def _shuffled(self, positions: Value) -> Value:
        """x86 looks up 16 entries at a time, and gives 0 where a position's top bit is set."""
        code, found = self.code, positions.type(None)
        for start in range(0, BYTE_TABLE, 16):
            entries = code.load(vector(I8, 16), self.address, start)
            repeated = code.shuffle(entries, entries, (n % 16 for n in range(positions.type.count)))
            offsets = code.ir.sub(positions, code.like(positions, start))
            offsets = code.overloaded("uadd.sat", offsets, code.like(positions, 128 - 16))
            found = code.ir.or_(found, code.x86("vpshufb", found.type, repeated, offsets))
        return found

    def _gathered(self, kind: Type, positions: Value) -> Value:
        """Adjacent positions, as in a row of an embedding, take a single load."""
        code, ir, lanes = self.code, self.code.ir, positions.type.count
        first = ir.extract_element(positions, I32(0))
        matches = ir.icmp_signed(
            "==", positions, ir.add(code.splat(first, lanes), code.iota(lanes))
        )
        found = Variable(code, vector(kind, lanes)(None))
        with code.either(code.call(f"llvm.vector.reduce.and.v{lanes}i1", I1, matches)) as (
            row,
            apart,
        ):
            with row:
                found.set(
                    code.load(vector(kind, lanes), self.address, code.extend(first) * size_of(kind))
                )
            with apart:
                found.set(code.gather(kind, self.address, positions, size_of(kind)))
        return found.get()
