"""Giving named dimensions their sizes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gq.errors import InputError, LimitError
from gq.ir import dims
from gq.ir.expr import Call, Expr, Op, Var
from gq.ir.traversal import rebuild
from gq.ir.types import TensorType, TupleType

MAX_ELEMENTS = 2**31 - 1  # kernels index with int32


def match_sizes(
    declared: Mapping[str, TensorType], shapes: Sequence[tuple[int, ...]]
) -> dict[str, int]:
    """The size of each named dimension, given the shapes of the tensors that `declared` names."""
    sizes: dict[str, int] = {}
    for type, shape in zip(declared.values(), shapes, strict=True):
        for size, actual in zip(type.shape, shape, strict=False):
            if name := dims.name_of(size):
                sizes.setdefault(name, actual)
    for (name, type), shape in zip(declared.items(), shapes, strict=True):
        if type.rank != len(shape) or type.resolve(sizes).shape != shape:
            hint = _hint(type, shape, sizes)
            raise InputError(
                f"input {name!r} has shape {shape}; the model takes {type.shape}{hint}"
            )
    return sizes


def resolve_op(op: Op, sizes: Mapping[str, int]) -> Op:
    """`op` with each named dimension in its attributes at its size."""
    changed = {
        field: _resolve(value, sizes) for field, value in vars(op).items() if any(_symbolic(value))
    }
    return dataclasses.replace(op, **changed) if changed else op


def is_symbolic(op: Op) -> bool:
    """True if `op` cannot be evaluated until named dimensions have sizes."""
    return any(_symbolic(*vars(op).values()))


def names_in_attributes(op: Op) -> set[str]:
    """The named dimensions that `op` needs sizes for."""
    return {name for size in _symbolic(*vars(op).values()) for name in dims.names_in(size)}


def specialize(
    params: Sequence[Var], body: Expr, sizes: Mapping[str, int]
) -> tuple[list[Var], Expr]:
    """The graph at fixed sizes. Every type rule runs again, and constants keep their identity."""
    fixed = {param: Var(param.name, param.type.resolve(sizes)) for param in params}

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node, Var):
            return _within_limit(fixed[node])
        if isinstance(node, Call) and is_symbolic(node.op):
            return _within_limit(Call(resolve_op(node.op, sizes), args, node.name))
        return _within_limit(node.with_args(args))

    return list(fixed.values()), rebuild(body, visit)


def _within_limit(node: Expr) -> Expr:
    type = node.checked_type
    if isinstance(type, TensorType) and math.prod(type.concrete_shape) > MAX_ELEMENTS:
        raise LimitError(
            f"{node!r} is past the limit of {MAX_ELEMENTS:,} elements in a tensor; "
            "run a smaller batch"
        )
    return node


def _symbolic(*values: object) -> Iterator[dims.SymbolicDim]:
    for value in values:
        if isinstance(value, dims.SymbolicDim):
            yield value
        elif isinstance(value, tuple):
            yield from _symbolic(*value)
        elif _is_record(value):
            yield from _symbolic(*vars(value).values())


def _resolve(value: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(value, dims.SymbolicDim):
        return dims.resolve(value, sizes)
    if isinstance(value, tuple):
        return tuple(_resolve(item, sizes) for item in value)
    return resolve_op(value, sizes) if _is_record(value) else value


def _is_record(value: object) -> bool:
    """True for a group of attributes, such as a pool's window."""
    return dataclasses.is_dataclass(value) and not isinstance(value, Op | TensorType | TupleType)


def _hint(type: TensorType, shape: tuple[int, ...], sizes: Mapping[str, int]) -> str:
    def fits(candidate: tuple[int, ...]) -> bool:
        return len(candidate) == type.rank and all(map(dims.may_equal, type.shape, candidate))

    if fits(shape):
        named = filter(None, map(dims.name_of, type.shape))
        return ", where " + " and ".join(f"{name} is already {sizes[name]}" for name in named)
    if fits((1, *shape)):
        return ". Add the batch axis: array[None]"
    if len(shape) == 4 and fits((shape[0], shape[3], shape[1], shape[2])):
        return ". It looks channels-last: pass array.transpose(0, 3, 1, 2)"
    if len(shape) == 3 and fits((1, shape[2], shape[0], shape[1])):
        return ". It looks like one channels-last image: pass array.transpose(2, 0, 1)[None]"
    return ""
