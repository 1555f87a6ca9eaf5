"""The scalar work of one kernel, as a straight-line program.

A formula holds no sizes and no model data, so equal formulas share one compiled kernel.
Instructions name their operands by position in `Formula.instructions`.
"""

from dataclasses import dataclass

import numpy as np

from gq.ops import Primitive


@dataclass(frozen=True)
class Load:
    """This element of the step's `inputs[index]`."""

    dtype: str
    index: int


@dataclass(frozen=True)
class Accumulator:
    """This element of the step's convolution, matrix product or pool."""

    dtype: str


@dataclass(frozen=True)
class Number:
    """A compile-time constant, held as bytes so that NaN and -0.0 compare as they should."""

    dtype: str
    raw: bytes

    @property
    def value(self) -> np.generic:
        return np.frombuffer(self.raw, self.dtype)[0]


@dataclass(frozen=True)
class Apply:
    """A primitive of `gq.ops.scalar`, other than `Take`.

    float16 is only loaded, stored, reinterpreted, and cast to and from float32.
    """

    dtype: str
    op: Primitive
    args: tuple[int, ...]


@dataclass(frozen=True)
class Fetch:
    """An element of the step's `tables[table]`, at an int32 position clamped into it."""

    dtype: str
    table: int
    position: int


@dataclass(frozen=True)
class Fold:
    """`gq.ops.reduction.fold_rows` of a value over the step's last axis; only in a `RowStep`."""

    dtype: str
    reducer: str
    value: int


type Instruction = Load | Accumulator | Number | Apply | Fetch | Fold


@dataclass(frozen=True)
class Formula:
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]  # what goes to each of the step's outputs


def operands_of(instruction: Instruction) -> tuple[int, ...]:
    match instruction:
        case Apply(args=args):
            return args
        case Fetch(position=operand) | Fold(value=operand):
            return (operand,)
    return ()
