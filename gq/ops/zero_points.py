"""Integer layers with zero points, in the forms that the fast kernels take.

The sum of `(x - zx) * (w - zw)` is `sum(x * w) - zw * sum(x) - sum(zx * (w - zw))`. Only the first
term needs a kernel. The second is absent if `w - zw` fits int8, and the third is then a constant.
"""

import dataclasses
import functools
import operator

import numpy as np

from gq.ir import Call, Constant, Expr, evaluate, require
from gq.ir.sizes import is_symbolic
from gq.ir.types import BYTE_DTYPES
from gq.ops.base import limits
from gq.ops.convolution import Conv
from gq.ops.matrix import BatchMatmul, MatrixOp
from gq.ops.movement import along_axis, broadcast_to, reshape, swap_last_axes
from gq.ops.reduction import reduce

_DTYPES = BYTE_DTYPES | {"int16", "uint16"}
_LONGEST_FORMULA = 10  # A search for constants goes no deeper, so that it never walks the model.


def centred_product(op: MatrixOp, x: Expr, w: Expr, x_zero: Expr, w_zero: Expr) -> Expr:
    """`op(x - x_zero, w - w_zero)` in int32, where padding stands for real zero.

    `op` is a Dense, a BatchMatmul or a channels-first Conv, and the operands have 8 or 16 bits.
    Each zero point is an integer tensor that broadcasts against its operand. That of `x` may vary
    by input channel or, except in a Conv, by row; that of `w` by output channel.
    """
    sums, offset = split_product(op, x, w, x_zero, w_zero)
    return sums if _is_zero(offset) else sums + offset


def split_product(op: MatrixOp, x: Expr, w: Expr, x_zero: Expr, w_zero: Expr) -> tuple[Expr, Expr]:
    """`centred_product` as two int32 addends. The second is a Constant unless an input moves it."""
    require({x.dtype, w.dtype} <= _DTYPES, "operands must be 8-bit or 16-bit integers")
    require(x_zero.type.is_integer and w_zero.type.is_integer, "zero points must be integers")
    op = dataclasses.replace(op, out_dtype="")
    x_zero, w_zero = _settled(x_zero.astype("int32")), _settled(w_zero.astype("int32"))
    summed = range(1, w.type.rank) if isinstance(op, Conv) else [w.type.rank - 1]
    w_zero = _with_rank(w_zero, w.type.rank)
    require(all(w_zero.shape[i] == 1 for i in summed), "a weight zero point varies inside a sum")
    centred = _settled(w.astype("int32") - w_zero)

    data = [x, *_fill(op, x, w, x_zero)]
    digits, remaining_zero = _signed_digits(w, w_zero, centred)
    sums = _product(op, data, digits)
    if not _is_zero(remaining_zero):
        sums = sums - _sum_of_data(op, data, w) * _by_output(op, remaining_zero)
    if _is_zero(x_zero):
        return sums, Constant(np.int32(0))
    return sums, _settled(-_zero_point_product(op, x, x_zero, centred))


def _fill(op: MatrixOp, x: Expr, w: Expr, x_zero: Expr) -> list[Expr]:
    """The third operand of a convolution whose padding is not 0."""
    if not isinstance(op, Conv) or not any(op.padding) or _is_zero(x_zero):
        return []
    if isinstance(x_zero, Constant):
        low, high = limits(x.dtype)
        inside = low <= x_zero.data.min() and x_zero.data.max() <= high
        require(inside, f"the data's zero point is not a value of {x.dtype}")
    return [_settled(_by_input_channel(op, w, x_zero).astype(x.dtype))]


def _signed_digits(w: Expr, w_zero: Expr, centred: Expr) -> tuple[list[Expr], Expr]:
    """Int8 digits in base 256, lowest first, and the zero point of the number that they spell."""
    if isinstance(centred, Constant) and np.array_equal(centred.data.astype(np.int8), centred.data):
        return [Constant(centred.data.astype(np.int8), w.name)], Constant(np.int32(0))
    digits = []
    for place, digit in enumerate(_digits(w)):
        if digit.dtype == "uint8":
            digit, w_zero = (digit ^ 128).astype("int8"), w_zero - (128 << 8 * place)
        digits.append(_settled(digit))
    return digits, _settled(w_zero)


def _digits(x: Expr) -> list[Expr]:
    if x.dtype in BYTE_DTYPES:
        return [x]
    high = (x >> 8).astype("int8" if x.dtype == "int16" else "uint8")
    return [_settled(x.astype("uint8")), _settled(high)]


def _product(op: MatrixOp, data: list[Expr], weight_digits: list[Expr]) -> Expr:
    """The long multiplication of `data` (with its fill, if any) and the weights."""
    terms: list[Expr] = []
    for i, (x, *fill) in enumerate(zip(*map(_digits, data), strict=True)):
        for j, w in enumerate(weight_digits):
            terms.append(op(x, w, *fill) << 8 * (i + j) if i + j else op(x, w, *fill))
    return functools.reduce(operator.add, terms)


def _sum_of_data(op: MatrixOp, data: list[Expr], w: Expr) -> Expr:
    if not isinstance(op, Conv):
        return reduce("sum", data[0].astype("int32"), [-1], keepdims=True)
    outputs, *rest = w.type.concrete_shape
    ones = np.ones((1 if op.groups == 1 else outputs, *rest), np.int8)
    return _product(op, data, [Constant(ones)])


def _zero_point_product(op: MatrixOp, x: Expr, x_zero: Expr, centred: Expr) -> Expr:
    """What the layer gives for data that equals its zero point."""
    if isinstance(op, Conv):
        outputs, inputs = centred.shape[:2]
        grouped = reshape(centred, (op.groups, outputs // op.groups, inputs, -1))
        zeros = reshape(_by_input_channel(op, centred, x_zero), (op.groups, 1, inputs, 1))
        return along_axis(reduce("sum", grouped * zeros, [2, 3]), 1, x.type.rank)
    if x_zero.shape[-1:] in ((), (1,)):
        return x_zero * _by_output(op, reduce("sum", centred, [-1], keepdims=True))
    rows = x_zero.shape[-2:-1] if isinstance(op, BatchMatmul) else x_zero.shape[:-1]
    require(all(size == 1 for size in rows), "a data zero point varies by both row and channel")
    zeros = x_zero if isinstance(op, BatchMatmul) else reshape(x_zero, (-1,))
    return _by_output(op, reduce("sum", centred * zeros, [-1], keepdims=True))


def _by_input_channel(op: Conv, w: Expr, x_zero: Expr) -> Expr:
    """The weights tell the number of channels, which the data may only name."""
    shape = _with_rank(x_zero, w.type.rank).shape
    require(x_zero.type.size == shape[1], "a convolution's data zero point varies by channel only")
    return broadcast_to(reshape(x_zero, (-1,)), (w.shape[1] * op.groups,))


def _by_output(op: MatrixOp, values: Expr) -> Expr:
    """`values`, which broadcast against the weights, shaped to broadcast against the result."""
    if values.type.size == 1:
        return _settled(reshape(values, ()))
    if isinstance(op, Conv):
        return _settled(along_axis(values, 1, len(op.strides) + 2))
    is_batched = isinstance(op, BatchMatmul)
    return _settled(swap_last_axes(values) if is_batched else reshape(values, (-1,)))


def _with_rank(x: Expr, rank: int) -> Expr:
    require(x.type.rank <= rank, "a zero point has more axes than its operand")
    return _settled(reshape(x, (1,) * (rank - x.type.rank) + x.shape))


def _settled(x: Expr) -> Expr:
    """`x` as a constant, if it is a few calls on constants."""
    leaves = [x]
    for _ in range(_LONGEST_FORMULA):
        if not all(isinstance(n, Constant) or _is_fixed_call(n) for n in leaves):
            return x
        leaves = list({arg for node in leaves for arg in node.args})
    return x if leaves or not x.args else Constant(evaluate(x))


def _is_fixed_call(node: Expr) -> bool:
    return isinstance(node, Call) and node.op.foldable and not is_symbolic(node.op)


def _is_zero(x: Expr) -> bool:
    return isinstance(x, Constant) and not x.data.any()
