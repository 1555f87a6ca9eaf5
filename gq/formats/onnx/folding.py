"""What is known before a model runs: constants, and arithmetic on the sizes of tensors."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from gq import ops
from gq.formats.limits import check_type
from gq.ir import Call, Constant, Dim, Expr, Kind, Op, TensorType, dims, post_order
from gq.ir.evaluation import evaluate_node
from gq.ir.sizes import is_symbolic

# A constant may grow to this many elements by folding; past it, its formula is kept instead.
_LARGEST_GROWTH = 2**22
_LONGEST_SIZE_VECTOR = 64


class Folder:
    """Folds and names each node of a graph as the graph grows."""

    def __init__(self) -> None:
        self._folded: dict[Expr, Expr] = {}
        self._constants: dict[tuple[Op, tuple[Expr, ...]], Constant] = {}
        self._sizes: dict[Expr, np.ndarray] = {}

    def fold(self, root: Expr, layer: str = "") -> Expr:
        """`root`, with its new calls computed where possible and otherwise named `layer`."""
        for node in post_order(root, stop=self._folded):
            if node not in self._folded:
                new = node.with_args([self._folded[arg] for arg in node.args])
                if isinstance(new, Call):
                    new = self._fold_call(new.named(new.name or layer))
                self._folded[node] = self._folded[new] = new
        return self._folded[root]

    def sizes(self, node: Expr) -> np.ndarray | None:
        """A folded node's elements as Python objects, if they follow from sizes alone."""
        if isinstance(node, Constant):
            return node.data.astype(object)
        return self._sizes.get(node)

    def _fold_call(self, call: Call) -> Expr:
        result = call.checked_type
        if not isinstance(result, TensorType):
            return call
        check_type(call)
        if _is_computable(call):
            return self._compute(call)
        if isinstance(call.op, ops.Primitive) and all(map(_stretched_constant, call.args)):
            compact = call.with_args([_stretched_constant(arg) or arg for arg in call.args])
            if _is_computable(compact):
                return ops.broadcast_to(self._compute(compact), result.shape)
        values = self._follow_sizes(call) if _is_short(call) else None
        if values is None:
            return call
        if not result.is_float and all(isinstance(value, int) for value in values.flat):
            return Constant(np.array(values % 2**64, np.uint64).astype(result.dtype))
        new: Expr = call
        if result.is_integer:
            new = ops.reshape(ops.Sizes(tuple(values.flat), result.dtype)(), result.shape)
        self._sizes[new] = values
        return new

    def _compute(self, call: Call) -> Constant:
        key = call.op, call.args  # so that layers which share a weight still do
        if key not in self._constants:
            value = evaluate_node(call, [evaluate_node(arg, [], {}) for arg in call.args], {})
            name = next((arg.name for arg in call.args if arg.name), "")
            self._constants[key] = Constant(value, name)
        return self._constants[key]

    def _follow_sizes(self, call: Call) -> np.ndarray | None:
        operands = [self.sizes(arg) if _is_short(arg) else None for arg in call.args]
        if any(operand is None for operand in operands):
            return None
        try:
            return np.asarray(_on_sizes(call, *operands), object)
        except _UnknownError:
            return None


def _is_computable(call: Call) -> bool:
    if is_symbolic(call.op) or not all(isinstance(arg, Constant) for arg in call.args):
        return False
    if isinstance(call.op, ops.Dequantize) or not call.type.is_static:
        return False  # integer weights stay integers
    given = sum(math.prod(arg.type.concrete_shape) for arg in call.args)
    return math.prod(call.type.concrete_shape) <= max(given, _LARGEST_GROWTH)


def _stretched_constant(node: Expr) -> Constant | None:
    """The constant that `node` is, or is a broadcast of."""
    match node:
        case (Constant() as source) | Call(ops.BroadcastTo(), (Constant() as source,)):
            return source
    return None


def _is_short(node: Expr) -> bool:
    type = node.checked_type
    is_static = isinstance(type, TensorType) and type.is_static
    return is_static and math.prod(node.type.concrete_shape) <= _LONGEST_SIZE_VECTOR


class _UnknownError(Exception):
    """A value cannot be written in terms of sizes."""


@dataclass(frozen=True)
class _Ratio:
    """A float that was computed from sizes, as exporters do to scale an image."""

    top: Dim
    bottom: Dim = 1

    @classmethod
    def of(cls, value: Any) -> "_Ratio":
        if isinstance(value, float):
            if not math.isfinite(value):
                raise _UnknownError
            return cls(*Fraction(value).limit_denominator(100_000).as_integer_ratio())
        return value if isinstance(value, _Ratio) else cls(value)

    def __neg__(self) -> "_Ratio":
        return _Ratio(-self.top, self.bottom)

    def over(self, other: "_Ratio") -> "_Ratio":
        """The quotient, whose bottom stays positive."""
        if other.top == 0:
            raise _UnknownError
        sign = -1 if dims.never_negative(-other.top) else 1
        return _Ratio(self.top * other.bottom * sign, self.bottom * other.top * sign)

    def maximum(self, other: "_Ratio") -> "_Ratio":
        top = dims.maximum(self.top * other.bottom, other.top * self.bottom)
        return _Ratio(top, self.bottom * other.bottom)

    def floor(self) -> "_Ratio":
        if dims.never_negative(-self.top):  # a quotient of dimensions is taken to be positive
            return _Ratio(-((self.bottom - 1 - self.top) // self.bottom))
        return _Ratio(self.top // self.bottom)


def _truncated(a: Dim, b: Dim) -> Dim:
    """The quotient toward zero, which for sizes is the floor."""
    if isinstance(a, int) and isinstance(b, int):
        return int(Fraction(a, b)) if b else 0
    if b != 0 and dims.never_negative(-b):
        return -_truncated(a, -b)
    return -(-a // b) if dims.never_negative(-a) else a // b


def _less(a: Dim, b: Dim) -> bool:
    if not dims.never_negative(a - b) and not dims.never_negative(b - a - 1):
        raise _UnknownError
    return not dims.never_negative(a - b)


def _equal(a: Dim, b: Dim) -> bool:
    if a != b and not any(dims.never_negative(gap - 1) for gap in (a - b, b - a)):
        raise _UnknownError
    return a == b


_ON_INTEGERS: dict[type[Op], Callable[..., Any]] = {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Divide: _truncated,
    ops.Negative: operator.neg,
    ops.Abs: lambda a: dims.maximum(a, -a),
    ops.Maximum: dims.maximum,
    ops.Minimum: dims.minimum,
    ops.Equal: _equal,
    ops.Less: _less,
    ops.LessEqual: lambda a, b: not _less(b, a),
    ops.Where: lambda condition, a, b: a if condition else b,
    ops.Relu: lambda a: dims.maximum(a, 0),
    ops.FloorMod: lambda a, b: a % b if b else 0,
}
_ON_RATIOS: dict[type[Op], Callable[..., Any]] = {
    ops.Add: lambda a, b: _Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom),
    ops.Subtract: lambda a, b: _Ratio(a.top * b.bottom - b.top * a.bottom, a.bottom * b.bottom),
    ops.Multiply: lambda a, b: _Ratio(a.top * b.top, a.bottom * b.bottom),
    ops.Divide: _Ratio.over,
    ops.Negative: operator.neg,
    ops.Floor: _Ratio.floor,
    ops.Ceil: lambda a: _Ratio(a.top + a.bottom - 1, a.bottom).floor(),
    ops.Maximum: _Ratio.maximum,
    ops.Minimum: lambda a, b: -(-a).maximum(-b),
    ops.Relu: lambda a: a.maximum(_Ratio(0)),
}


def _on_sizes(call: Call, *operands: Any) -> Any:
    """`call` on arrays of dimensions and ratios."""
    match call.op:
        case ops.Sizes(values):
            return np.array(values, object)
        case ops.Gather() if isinstance(call.args[1], Constant):
            return call.op.reference(*operands)
        case op if op.kind is Kind.VIEW or isinstance(op, ops.Concatenate):
            if not is_symbolic(op):
                return op.reference(*operands)
        case ops.Reduce("sum" | "prod" as reducer, axes) if call.type.is_integer:
            return getattr(operands[0], reducer)(axes, keepdims=True)
        case ops.Cast() if call.type.is_float:
            return _each(_Ratio.of, *operands)
        case ops.Cast("int32" | "int64"):
            ratios = _each(_Ratio.of, *operands)
            return _each(lambda ratio: _truncated(ratio.top, ratio.bottom), ratios)
        case op if call.type.is_float and type(op) in _ON_RATIOS:
            return _each(_ON_RATIOS[type(op)], *(_each(_Ratio.of, x) for x in operands))
        case op if type(op) in _ON_INTEGERS and call.args[-1].type.is_integer:
            return _each(_ON_INTEGERS[type(op)], *operands)
    raise _UnknownError


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)
