"""What the builders share."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gq.errors import GraphError
from gq.ir import Dim, Expr, TensorType, Tuple, Type, Var, require
from gq.ir.types import dtype_name

type Sizes = int | Sequence[int]


class TupleWrapper(Tuple):
    """The results of an operator that has several."""

    __slots__ = ()

    def astuple(self) -> Tuple:
        return Tuple(self.args)

    def __len__(self) -> int:
        return len(self.args)


class ShapelessVar(Var):
    """A variable that declares its dtype, and takes its shape from the layer that reads it."""

    __slots__ = ("declared_dtype",)

    declared_dtype: str

    def __init__(self, name: str, dtype: DTypeLike) -> None:
        super().__init__(name)
        self._fill(declared_dtype=dtype_name(dtype))

    def settle(self, type: Type) -> None:
        assert isinstance(type, TensorType)
        super().settle(TensorType(type.shape, self.declared_dtype))


def builder[**Arguments, Result](build: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make every refusal by `build` name the operator and the types of its operands."""
    family = next((f"{n}." for n in ("nn", "qnn") if n in build.__module__.split(".")), "")

    @functools.wraps(build)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return build(*args, **kwargs)
        except GraphError as error:
            name = family + checked.__name__
            if str(error).startswith(f"{name}("):
                raise
            operands = ", ".join(map(_describe, _operands([*args, *kwargs.values()])))
            raise GraphError(f"{name}({operands}): {error}") from None

    return checked


def named[**Arguments, Result](
    name: str, doc: str, build: Callable[Arguments, Result]
) -> Callable[Arguments, Result]:
    """`build` as the public builder `name`."""
    build.__name__, build.__qualname__, build.__doc__ = name, name, doc
    return builder(build)


def is_undeclared(x: Expr) -> bool:
    return isinstance(x, Var) and not x.is_typed


def deduce(x: Expr, shape: Iterable[Dim], dtype: str) -> Expr:
    """`x`, with this type if it is a variable that has none yet."""
    if isinstance(x, Var):
        x.settle(TensorType(shape, dtype))
    return x


def per_axis(sizes: Sizes, rank: int, what: str) -> tuple[int, ...]:
    """One size for each of `rank` axes, from as many or from one."""
    values = as_integers(sizes)
    require(len(values) in (1, rank), f"{what} needs 1 or {rank} values, not {len(values)}")
    return values * (rank // len(values))


def per_side(padding: Sizes, rank: int) -> tuple[int, ...]:
    """Every axis's leading width, then every trailing one."""
    values = as_integers(padding)
    fits = len(values) in (1, rank, 2 * rank)
    require(fits, f"padding needs 1, {rank} or {2 * rank} values, not {len(values)}")
    return values * (2 * rank // len(values))


def as_integers(values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, [values] if np.ndim(values) == 0 else values))
    except TypeError:
        raise GraphError(f"expected integers, not {values!r}") from None


def _operands(arguments: list[Any]) -> list[Expr]:
    flat = (x for a in arguments for x in (a if isinstance(a, list | tuple) else [a]))
    return [x for x in flat if isinstance(x, Expr)]


def _describe(x: Expr) -> str:
    return "?" if is_undeclared(x) else str(x.checked_type)
