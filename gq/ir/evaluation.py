"""Running a graph on each operator's NumPy reference."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gq.errors import InputError
from gq.ir import dims
from gq.ir.expr import Call, Constant, Expr, Kind, Tuple, TupleGetItem
from gq.ir.sizes import resolve_op
from gq.ir.traversal import post_order
from gq.ir.types import TupleType, Type


def evaluate(
    root: Expr, given: Mapping[Any, Any] | None = None, sizes: Mapping[str, int] | None = None
) -> Any:
    """The value of `root`: an array, or a tuple of them. Any node may be `given` a value."""
    return next(value for node, value in trace(root, given or {}, sizes or {}) if node is root)


def trace(
    root: Expr, given: Mapping[Any, Any], sizes: Mapping[str, int]
) -> Iterator[tuple[Expr, Any]]:
    """Yield each node with its value, and hold a value only until its last use."""
    order = post_order(root, stop=given)
    uses_left = Counter(arg for node in order if node not in given for arg in node.args)
    values: dict[Expr, Any] = {}
    sizes = dict(sizes)
    for node in order:
        if node in given:
            values[node] = given[node]
        else:
            values[node] = evaluate_node(node, [values[arg] for arg in node.args], sizes)
            for arg in node.args:
                uses_left[arg] -= 1
                if not uses_left[arg]:
                    del values[arg]
        if isinstance(node, Call) and node.op.kind is Kind.OPAQUE:
            _learn_sizes(node.checked_type, values[node], sizes)
        yield node, values[node]


def _learn_sizes(type: Type, value: Any, sizes: dict[str, int]) -> None:
    """A host operator's result may give a named dimension its size."""
    if isinstance(type, TupleType):
        for field, item in zip(type.fields, value, strict=True):
            _learn_sizes(field, item, sizes)
        return
    for size, actual in zip(type.shape, np.shape(value), strict=False):
        if name := dims.name_of(size):
            sizes.setdefault(name, actual)


def evaluate_node(node: Expr, args: list[Any], sizes: Mapping[str, int]) -> Any:
    """One node's value, given its operands' values."""
    match node:
        case Constant(data):
            return np.asarray(data)
        case Tuple():
            return tuple(args)
        case TupleGetItem(_, index):
            return args[0][index]
        case Call(op) if op.kind is Kind.OPAQUE and _is_empty(node.checked_type, sizes):
            return _empty(node.checked_type, sizes)  # outside code may not survive an empty batch
        case Call(op):
            # Overflow, NaN and division by zero all have defined results.
            with np.errstate(all="ignore"):
                result = resolve_op(op, sizes).reference(*args)
            return result if isinstance(result, tuple) else np.asarray(result)
    raise InputError(f"input {node.name!r} is missing")


def _is_empty(type: Type, sizes: Mapping[str, int]) -> bool:
    """True if `sizes` tell the whole shape of each tensor, and none has an element."""
    if isinstance(type, TupleType):
        return all(_is_empty(field, sizes) for field in type.fields)
    is_known = all(dims.names_in(size) <= sizes.keys() for size in type.shape)
    return is_known and any(dims.resolve(size, sizes) == 0 for size in type.shape)


def _empty(type: Type, sizes: Mapping[str, int]) -> Any:
    if isinstance(type, TupleType):
        return tuple(_empty(field, sizes) for field in type.fields)
    return np.empty([dims.resolve(size, sizes) for size in type.shape], type.dtype)
