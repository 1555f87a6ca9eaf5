"""The scalar primitives: the only elementwise operators that a backend has to spell.

Each `reference` is the definition, for every input. Integers wrap. Floats follow IEEE 754 with
subnormals and without contraction; only the payload of a NaN is left open.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gq.ir import Kind, Op, TensorType, broadcast_shapes, require
from gq.ir.types import DTYPES, FLOAT_DTYPES, INTEGER_DTYPES
from gq.ops.base import common_type, limits


class Primitive(Op):
    kind = Kind.ELEMENTWISE


class _Uniform(Primitive):
    """A primitive whose operands and result have one dtype."""

    arity: ClassVar[int] = 2
    accepts: ClassVar[frozenset[str]] = INTEGER_DTYPES | FLOAT_DTYPES
    ufunc: ClassVar[np.ufunc]

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == self.arity, f"it takes {self.arity} operands")
        require(operands[0].dtype in self.accepts, f"it is not defined for {operands[0].dtype}")
        return common_type(*operands)

    def reference(self, *operands: Any, **_: Any) -> np.ndarray:
        return self.ufunc(*operands)


class Add(_Uniform):
    name, ufunc = "add", np.add


class Subtract(_Uniform):
    name, ufunc = "subtract", np.subtract


class Multiply(_Uniform):
    name, ufunc = "multiply", np.multiply


class Divide(_Uniform):
    """Integers truncate toward zero; `x / 0` is 0, and the lowest value over -1 wraps."""

    name = "divide"

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


class Maximum(_Uniform):
    """`b if a < b else a`, so `a` wins a tie of zeros and any comparison with NaN."""

    name, accepts = "maximum", DTYPES

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _select(a < b, b, a) if a.dtype.kind == "f" else np.maximum(a, b)


class Minimum(_Uniform):
    """`b if b < a else a`."""

    name, accepts = "minimum", DTYPES

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _select(b < a, b, a) if a.dtype.kind == "f" else np.minimum(a, b)


class Negative(_Uniform):
    name, ufunc, arity = "negative", np.negative, 1


class Abs(_Uniform):
    name, ufunc, arity = "abs", np.abs, 1


class Sqrt(_Uniform):
    name, ufunc, arity, accepts = "sqrt", np.sqrt, 1, FLOAT_DTYPES


class Floor(_Uniform):
    name, ufunc, arity, accepts = "floor", np.floor, 1, FLOAT_DTYPES


class Ceil(_Uniform):
    name, ufunc, arity, accepts = "ceil", np.ceil, 1, FLOAT_DTYPES


class RoundEven(_Uniform):
    name, ufunc, arity, accepts = "round_even", np.rint, 1, FLOAT_DTYPES


class LeftShift(_Uniform):
    """A count that is negative or not under the width shifts every bit out."""

    name, ufunc, accepts = "left_shift", np.left_shift, INTEGER_DTYPES


class RightShift(_Uniform):
    """Arithmetic on signed integers. Counts out of range act as in `LeftShift`."""

    name, ufunc, accepts = "right_shift", np.right_shift, INTEGER_DTYPES


class BitwiseAnd(_Uniform):
    name, ufunc, accepts = "bitwise_and", np.bitwise_and, INTEGER_DTYPES | {"bool"}


class BitwiseOr(_Uniform):
    name, ufunc, accepts = "bitwise_or", np.bitwise_or, INTEGER_DTYPES | {"bool"}


class BitwiseXor(_Uniform):
    name, ufunc, accepts = "bitwise_xor", np.bitwise_xor, INTEGER_DTYPES | {"bool"}


class _Comparison(_Uniform):
    accepts = DTYPES

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(super().infer(*operands).shape, "bool")


class Equal(_Comparison):
    name, ufunc = "equal", np.equal


class Less(_Comparison):
    name, ufunc = "less", np.less


class LessEqual(_Comparison):
    name, ufunc = "less_equal", np.less_equal


class Where(Primitive):
    name = "where"

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype == "bool", "the condition must be bool")
        return TensorType(broadcast_shapes(condition.shape, common_type(a, b).shape), a.dtype)

    def reference(self, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)


@dataclass(frozen=True)
class Cast(Primitive):
    """As NumPy, except that a float becomes an integer by truncating and saturating; NaN is 0."""

    dtype: str
    name = "cast"

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f" or self.dtype not in INTEGER_DTYPES:
            return x.astype(self.dtype)
        lowest, highest = limits(self.dtype)
        wide = np.nan_to_num(x.astype(np.float64))
        too_high = wide >= float(highest)
        inside = np.where(too_high, 0, np.maximum(wide, lowest)).astype(self.dtype)
        return np.where(too_high, np.array(highest, self.dtype), inside)


@dataclass(frozen=True)
class Reinterpret(Primitive):
    """The same bits as another dtype of the same width."""

    dtype: str
    name = "reinterpret"

    def infer(self, x: TensorType) -> TensorType:
        result = TensorType(x.shape, self.dtype)
        require(result.itemsize == x.itemsize, "the widths differ")
        require("bool" not in (x.dtype, self.dtype), "bool has no defined bits")
        return result

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.view(self.dtype)


class MulAdd(_Uniform):
    """`a * b + c`, rounded once: IEEE's fused multiply-add."""

    name, arity, accepts = "mul_add", 3, frozenset({"float32"})

    def reference(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        product = np.multiply(a, b, dtype=np.float64)  # exact
        total = np.asarray(product + c)
        # Rounding twice errs only where an inexact sum lands on a tie; move those off it.
        maybe_tie = total.view(np.uint64) << 36 == 0
        if maybe_tie.any():
            p, c, t = (np.broadcast_to(x, total.shape)[maybe_tie] for x in (product, c, total))
            error = (p - (t - (t - p))) + (c - (t - p))
            total[maybe_tie] = np.where(np.abs(error) > 0, np.nextafter(t, error * np.inf), t)
        return total.astype(np.float32)


class MulAddHigh(Primitive):
    """`(c + x0 * m0 + x1 * m1 + ...) >> 32`, of operands `c, x0, m0, x1, m1, ...`.

    `c` is int64; the others and the result are int32. Nearly every requantize lowers to this.
    """

    name = "mul_add_high"

    def infer(self, c: TensorType, *pairs: TensorType) -> TensorType:
        require(c.dtype == "int64" and pairs and len(pairs) % 2 == 0, "it takes c, then pairs")
        terms = common_type(*pairs)
        require(terms.dtype == "int32", "terms and multipliers must be int32")
        return TensorType(broadcast_shapes(c.shape, terms.shape), "int32")

    def reference(self, c: np.ndarray, *pairs: np.ndarray) -> np.ndarray:
        products = (x.astype(np.int64) * m for x, m in zip(pairs[::2], pairs[1::2], strict=True))
        return (sum(products, c) >> 32).astype(np.int32)


class Take(Primitive):
    """`table.ravel()[index]`, with the int32 index clamped so that no read leaves the table."""

    name = "take_flat"

    def infer(self, table: TensorType, index: TensorType) -> TensorType:
        require(index.dtype == "int32", "the index must be int32")
        return TensorType(index.shape, table.dtype)

    def reference(self, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        return np.take(table, index, mode="clip")


def _select(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`np.where` for floats, on their bits: it has no branch, so it is several times faster."""
    bits = np.dtype(f"int{a.itemsize * 8}")
    return (((a.view(bits) ^ b.view(bits)) * condition) ^ b.view(bits)).view(a.dtype)
