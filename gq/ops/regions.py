"""Regions of a graph that an outside backend runs, and the markers at their borders."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.errors import DeviceError, UnsupportedError
from gq.ir import Call, Expr, Function, Kind, Op, TensorType, TupleType, Type
from gq.ir.types import compatible
from gq.ops.base import Composite


@dataclass(frozen=True)
class OutsideBackend:
    supports: Callable[[Call], bool]
    compile: Callable[[Function], Callable[..., Any]]


BACKENDS: dict[str, OutsideBackend] = {}


def register_backend(
    name: str,
    compile: Callable[[Function], Callable[..., Any]],
    supports: Callable[[Call], bool] | Iterable[str] = (),
) -> None:
    """Make `name` a target for partitioning.

    `supports` is a test on calls, or a list of operator names. `compile(function)` is called once
    for each region. What it returns takes an array for each parameter, and gives the result: an
    array, or a sequence of them if the function returns a tuple.
    """
    if callable(supports):
        BACKENDS[name] = OutsideBackend(supports, compile)
    else:
        names = frozenset([supports] if isinstance(supports, str) else supports)
        BACKENDS[name] = OutsideBackend(lambda call: call.op.label in names, compile)


@dataclass(frozen=True)
class Marker(Composite):
    """Its operand, at the border of a region for the backend `compiler`."""

    compiler: str
    kind, foldable = Kind.BARRIER, False

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: Any) -> Any:
        return x

    def expand(self, x: Expr) -> Expr:
        return x


class CompilerBegin(Marker):
    name = "annotation.compiler_begin"


class CompilerEnd(Marker):
    name = "annotation.compiler_end"


@dataclass(frozen=True)
class Offloaded(Op):
    """A call to `function`, which the backend in its attribute `Compiler` runs on the host."""

    function: Function
    name, foldable = "offloaded", False

    @property
    def label(self) -> str:
        return str(self.function.attrs["Compiler"])

    def infer(self, *args: Type) -> Type:
        return self.function.infer(*args)

    def reference(self, *args: Any) -> Any:
        return self._checked(self._compiled(*args), self.function.ret_type)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        if self.label not in BACKENDS:
            raise UnsupportedError(
                f"the model is partitioned for {self.label!r}; register that backend first"
            )
        return BACKENDS[self.label].compile(self.function)

    def _checked(self, result: Any, expected: Type) -> Any:
        if isinstance(expected, TupleType):
            if isinstance(result, list | tuple) and len(result) == len(expected.fields):
                return tuple(map(self._checked, result, expected.fields))
            raise DeviceError(f"backend {self.label!r} did not return the tuple {expected}")
        array = np.array(result)  # a copy, since the backend may reuse its buffers
        if not compatible(actual := TensorType(array.shape, array.dtype), expected):
            raise DeviceError(f"backend {self.label!r} returned a {actual}, not a {expected}")
        return array
