"""From a graph to its results, in Relay's words."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.engine import Engine, build
from gq.errors import ConfigError, InputError
from gq.ir import Expr, Function, GlobalVar, IRModule, TupleType, Type, Var
from gq.ir.arrays import NDArray
from gq.passes.binding import bind, bind_params_by_name
from gq.passes.pipelines import optimize

__all__ = ["Executor", "bind_params_by_name", "build", "cpu", "create_executor", "cuda", "optimize"]

_KINDS = ("debug", "graph", "vm", "aot")


def cpu(dev_id: int = 0) -> str:
    """The name of the CPU device."""
    return "cpu"


def cuda(dev_id: int = 0) -> str:
    """The name of a GPU."""
    return f"cuda:{dev_id}"


@dataclass(frozen=True)
class Executor:
    """Evaluates expressions that may call the functions of `module`."""

    module: IRModule
    device: str
    params: Mapping[str, Any] | None

    def evaluate(
        self,
        expr: Expr | Function | GlobalVar | None = None,
        binds: Mapping[Var, Any] | None = None,
    ) -> Any:
        """A callable for a function, by default `main`; the value of any other expression.

        The callable takes arrays by position or by name, and gives a list for a tuple.
        """
        graph = self.module[expr or "main"] if isinstance(expr, GlobalVar | None) else expr
        if isinstance(graph, Function):
            return self._callable(bind(graph, binds or {}))
        return self._callable(IRModule.from_expr(bind(graph, binds or {})).main)()

    def _callable(self, function: Function) -> Callable[..., Any]:
        engine = build(self.module.with_main(function), self.device, params=self.params)

        def run(*arrays: Any, **named: Any) -> Any:
            outputs = engine.run(_by_name(engine, arrays, named))
            return _nested(list(outputs.values()), function.ret_type)

        return run


def create_executor(
    kind: str = "debug",
    mod: IRModule | Function | Expr | None = None,
    device: str | None = None,
    target: str | None = None,
    params: Mapping[str, Any] | None = None,
) -> Executor:
    """An executor on `device`, or else on `target`.

    With neither, the kind "debug" runs on the NumPy reference and the other kinds on the CPU.
    """
    if kind not in _KINDS:
        raise ConfigError(f"unknown executor {kind!r}: use {', '.join(_KINDS)}")
    module = IRModule() if mod is None else IRModule.from_expr(mod)
    return Executor(module, device or target or ("reference" if kind == "debug" else "cpu"), params)


def _by_name(engine: Engine, arrays: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    if len(arrays) > len(engine.inputs):
        raise InputError(f"the function takes {list(engine.inputs)}, but got {len(arrays)} arrays")
    positional = dict(zip(engine.inputs, arrays, strict=False))
    if twice := positional.keys() & named.keys():
        raise InputError(f"{sorted(twice)} are given both by position and by name")
    return positional | named


def _nested(outputs: list[np.ndarray], type: Type) -> Any:
    if isinstance(type, TupleType):
        return [_nested(outputs, field) for field in type.fields]
    return np.asarray(outputs.pop(0)).view(NDArray)
