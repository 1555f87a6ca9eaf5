"""The elementwise part of a kernel, from graph nodes to a formula and its operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gq import ops
from gq.ir import Call, Expr, Literal
from gq.runtime.formula import (
    Accumulator,
    Apply,
    Fetch,
    Fold,
    Formula,
    Instruction,
    Load,
    Number,
)


@dataclass(frozen=True)
class Body:
    formula: Formula
    inputs: tuple[Expr, ...]
    tables: tuple[Expr, ...]


def copy_formula(dtype: str) -> Formula:
    return Formula((Load(dtype, 0),), (0,))


def compile_body(members: Sequence[Call], results: Sequence[Expr]) -> Body:
    """The formula for `results`. `members` are the calls to compute; all else is loaded."""
    builder = _Builder()
    for node in _needed(members, results):
        builder.compute(node)
    positions = tuple(map(builder.operand, results))
    formula = Formula(tuple(builder.instructions), positions)
    return Body(formula, tuple(builder.inputs), tuple(builder.tables))


def _needed(members: Sequence[Call], results: Sequence[Expr]) -> list[Call]:
    needed = set(results)
    for node in reversed(members):
        if node in needed:
            needed.update(node.args)
    return [node for node in members if node in needed]


class _Builder:
    def __init__(self) -> None:
        self.instructions: dict[Instruction, int] = {}
        self.inputs: dict[Expr, int] = {}
        self.tables: dict[Expr, int] = {}
        self.positions: dict[Expr, int] = {}

    def compute(self, node: Call) -> None:
        instruction: Instruction
        match node:
            case Call(ops.Take(), (table, index)):
                slot = self.tables.setdefault(table, len(self.tables))
                instruction = Fetch(node.dtype, slot, self.operand(index))
            case Call(ops.Primitive() as op, args):
                instruction = Apply(node.dtype, op, tuple(map(self.operand, args)))
            case Call(ops.Reduce(reducer), (x,)):
                instruction = Fold(node.dtype, reducer, self.operand(x))
            case _:
                instruction = Accumulator(node.dtype)
        self.positions[node] = self._emit(instruction)

    def operand(self, node: Expr) -> int:
        if node in self.positions:
            return self.positions[node]
        if isinstance(node, Literal):
            return self._emit(Number(node.dtype, node.data.tobytes()))
        return self._emit(Load(node.dtype, self.inputs.setdefault(node, len(self.inputs))))

    def _emit(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))
