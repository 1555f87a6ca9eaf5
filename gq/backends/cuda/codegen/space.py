"""A formula's operands over (batch, row, column), as the members of a generated struct."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gq.backends.cuda.codegen.printer import Printer, c_type
from gq.backends.cuda.codegen.text import divisor, for_each_element, ints, template
from gq.backends.cuda.driver import Argument
from gq.backends.cuda.memory import Memory
from gq.runtime.formula import Formula
from gq.runtime.program import Step
from gq.runtime.views import View, merged_shape

VECTOR_BYTES = 16
_MOST_INSPECTED = 1 << 14  # elements of a constant; bounds are one a channel at most


def is_constant(view: View) -> bool:
    return view.buffer.data is not None


def vector_width(view: View, axis: int = -1, most: int = VECTOR_BYTES) -> int:
    """How many elements along `axis` one aligned access can take, up to `most`."""
    if view.strides[axis] != 1:
        return 1
    others = (step for i, step in enumerate(view.strides) if i != axis % len(view.strides))
    widest = VECTOR_BYTES // view.buffer.itemsize
    return math.gcd(most, widest, view.shape[axis], view.offset, *others)


@dataclass(frozen=True)
class Space:
    """The first `batch_rank` axes are the batch and the last is the column.

    A thread handles `run` adjacent columns at a time. If `whole`, it never asks for one that the
    space lacks.
    """

    formula: Formula
    inputs: tuple[View, ...]
    tables: tuple[View, ...]
    outputs: tuple[View, ...]
    batch_rank: int = 0
    run: int = 1
    whole: bool = False

    @classmethod
    def of(
        cls, step: Step, batch_rank: int = 0, arrange: Callable[[View], View] = lambda view: view
    ) -> Space:
        """The operands of `step`, each rearranged alike, with as few row axes as they allow."""
        views = [arrange(view) for view in step.inputs + step.outputs]
        shape = views[0].shape
        rows = merged_shape(views, range(batch_rank, len(shape) - 1))
        views = [reshaped(view, (*shape[:batch_rank], *rows, shape[-1])) for view in views]
        count = len(step.inputs)
        return cls(
            step.formula, tuple(views[:count]), step.tables, tuple(views[count:]), batch_rank
        )

    def with_run(self, run: int) -> Space:
        return replace(self, run=run)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs[0].shape

    @property
    def batches(self) -> int:
        return math.prod(self.shape[: self.batch_rank])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[self.batch_rank : -1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @cached_property
    def printer(self) -> Printer:
        return Printer(self.formula, [i for i, v in enumerate(self.inputs) if _is_ordinary(v)])

    def varies_by_row(self, view: View) -> bool:
        """A lone row counts as one of many, so that a batch of 1 needs no kernel of its own."""
        return any(view.strides[self.batch_rank : -1]) or (self.rows == 1 and not is_constant(view))

    def heading(self, name: str) -> str:
        row_rank = len(self.shape) - 1 - self.batch_rank
        grain = "WHOLE_TILES" if self.whole else math.gcd(self.run, self.columns)
        return f"struct {name} : {template('Space', self.batch_rank, row_rank, self.run, grain)}"

    def members(self) -> list[str]:
        tables = (template("Table", c_type(v.dtype), is_constant(v)) for v in self.tables)
        return [
            *(f"{self._operand(view)} in{i};" for i, view in enumerate(self.inputs)),
            *(f"{kind} table{i};" for i, kind in enumerate(tables)),
            *(f"{self._operand(view)} out{i};" for i, view in enumerate(self.outputs)),
        ]

    def argument(self, memory: Memory) -> Argument:
        """The value of the struct that `heading` and `members` declare."""

        def operand(view: View) -> Argument:
            strides = (*view.strides[: self._rank(view)], view.strides[-1])
            return memory.buffer(view.buffer), *ints(view.offset, *strides)

        return (
            (*ints(self.rows, self.columns), *map(divisor, self.shape[:-1])),
            *map(operand, self.inputs),
            *((memory.start(view), *ints(view.size - 1)) for view in self.tables),
            *map(operand, self.outputs),
        )

    def run_type(self, view: View) -> str:
        """What loading an input gives."""
        return template("Run", c_type(view.dtype), "RUN" if view.strides[-1] else 1)

    def element(self, index: int, run: str) -> str:
        """Element `e` of `run`, which was loaded from `inputs[index]`."""
        return f"{run}[{'e' if self.inputs[index].strides[-1] else 0}]"

    def result(self, output: int) -> Result:
        position = self.formula.results[output]
        kind = self.printer.type_of(position)
        if saturated := self.printer.saturated(position):
            value, low, high = saturated
            pattern = "{}" if high is None else f"min({{}}, {high})"
            pattern = pattern if low is None else f"max({pattern}, {low})"
            return Result(value, "i32", pattern, f"Run<{kind}, RUN>::saturated")
        if (rounded := self.printer.rounded(position)) is not None:
            return Result(rounded, "float", "{}", f"Run<{kind}, RUN>::rounded")
        return Result(position, kind, "{}", f"Run<{kind}, RUN>::of")

    def _rank(self, view: View) -> int:
        return len(self.shape) - 1 if self.varies_by_row(view) else self.batch_rank

    def _operand(self, view: View) -> str:
        widths = {0: "BROADCAST", 1: vector_width(view, most=self.run)}
        width = widths.get(view.strides[-1], "STRIDED")
        return template("Operand", c_type(view.dtype), self._rank(view), width, is_constant(view))


@dataclass(frozen=True)
class Result:
    """How an output is made: `pattern` of instruction `value`, as an array of `kind`, packed."""

    value: int
    kind: str
    pattern: str
    pack: str

    def gather(self, array: str, element: str) -> list[str]:
        """Declare `array` and fill it, ready for `pack`, given the name of `value`'s element."""
        filling = for_each_element([f"{array}[e] = {self.pattern.format(element)};"])
        return [f"{self.kind} {array}[RUN];", *filling]


def _is_ordinary(view: View) -> bool:
    data = view.buffer.data
    if data is None or data.size > _MOST_INSPECTED:
        return False
    return not np.any(np.isnan(data) | ((data == 0) & np.signbit(data)))


def reshaped(view: View, shape: tuple[int, ...]) -> View:
    """`view.reshape`, where the caller knows that strides can express it."""
    result = view.reshape(shape)
    assert result is not None
    return result
