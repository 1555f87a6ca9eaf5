"""Turning inputs into constants, or into other expressions."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from gq.errors import InputError
from gq.ir import Constant, Expr, Function, TensorType, Var, free_vars, substitute
from gq.ir.types import compatible


def bind[Graph: (Expr, Function)](expr: Graph, binds: Mapping[Var, Any]) -> Graph:
    """`expr` with variables replaced. A function loses the bound inputs and gains any new ones."""
    values: dict[Expr, Expr] = {var: _value_for(var, value) for var, value in binds.items()}
    if isinstance(expr, Expr):
        return substitute(expr, values)
    body = substitute(expr.body, values)
    kept = [param for param in expr.params if param not in values]
    return expr.with_body(body, list(dict.fromkeys(kept + free_vars(body))))


def bind_params_by_name(func: Function, params: Mapping[str, Any] | None) -> Function:
    """`func` with the named inputs as constants. Names that it lacks are ignored."""
    if not params:
        return func
    counts = Counter(param.name for param in func.params)
    if ambiguous := [name for name in params if counts[name] > 1]:
        raise InputError(f"several inputs are named {ambiguous[0]!r}; bind them by variable")
    return bind(func, {param: params[param.name] for param in func.params if param.name in params})


def _value_for(var: Var, value: Any) -> Expr:
    if not isinstance(value, Expr):
        value = Constant(_as_array(var, value), var.name)
    if var.is_typed and not compatible(var.checked_type, value.checked_type):
        raise InputError(f"{var.name!r} is a {var.checked_type}, not a {value.checked_type}")
    return value


def _as_array(var: Var, value: Any) -> np.ndarray:
    """A copy, so that the caller may go on changing the array. Floats take the input's width."""
    array = np.asarray(value)
    wanted = var.checked_type if var.is_typed else None
    if isinstance(wanted, TensorType) and wanted.is_float and array.dtype.kind == "f":
        return array.astype(wanted.dtype)
    return array.copy()
