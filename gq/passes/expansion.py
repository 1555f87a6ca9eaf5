"""Rewriting a graph into the few operators and dtypes that backends implement."""

import dataclasses

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, dims, rewrite
from gq.ir.types import BYTE_DTYPES
from gq.passes.folding import fold_call
from gq.passes.slicing import hoist_slices
from gq.passes.views import sink_views


def expand_to_primitives(body: Expr) -> Expr:
    """Only scalar primitives, views, joins, `Reduce`, and anchors that have kernels remain."""
    rules = fold_call, _expand, _drop_idle_cast, _widen_operands, _legalize_matrix_layer
    return rewrite(hoist_slices(sink_views(rewrite(body, *rules))), fold_call)


def _expand(node: Call) -> Expr | None:
    return node.op.expand(*node.args)


def _drop_idle_cast(node: Call) -> Expr | None:
    match node:
        case Call(ops.Cast(dtype) | ops.Reinterpret(dtype), (x,)) if x.dtype == dtype:
            return x
    return None


def _widen_operands(node: Call) -> Expr | None:
    """Kernels compute on float16 as float32, and fold bool as uint8."""
    match node:
        case Call(ops.Cast(dtype), (x,)):
            through_float = "float16" in (dtype, x.dtype) and "float32" not in (dtype, x.dtype)
            return x.astype("float32").astype(dtype) if through_float else None
        case Call(ops.Reduce(), (x,)) if x.dtype == "bool":
            return node.op(x.astype("uint8")).astype("bool")
        case Call(ops.Reinterpret() | ops.Take()):
            return None
    computes = node.op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.ANCHOR)
    if not computes or all(arg.dtype != "float16" for arg in node.args):
        return None
    args = (arg.astype("float32") if arg.dtype == "float16" else arg for arg in node.args)
    return node.op(*args).astype(node.dtype)


def _legalize_matrix_layer(node: Call) -> Expr | None:
    op = node.op
    if not isinstance(op, ops.MatrixOp):
        return None
    a, b, *fill = node.args
    on_bytes = {a.dtype, b.dtype} <= BYTE_DTYPES and node.type.itemsize <= 4
    has_kernel = on_bytes or a.dtype == "float32"
    if has_kernel and node.dtype != ("int32" if on_bytes else "float32"):
        return dataclasses.replace(op, out_dtype="")(*node.args).astype(node.dtype)
    if on_bytes and b.dtype == "uint8":
        lowest = ops.broadcast_to(Constant(np.int8(-128)), b.shape)
        return op(a, (b ^ 128).astype("int8"), *fill) - op(a, lowest, *fill)
    if isinstance(op, ops.BatchMatmul):
        return None if has_kernel else _as_sum_of_products(a, b, node.dtype)
    if has_kernel and all(isinstance(arg, Constant) for arg in (b, *fill)):
        return None
    product = ops.BatchMatmul(out_dtype=node.dtype)
    if isinstance(op, ops.Conv):
        return _as_product_of_patches(node, op, product)
    rows = ops.reshape(a, (dims.product(a.shape[:-1]), a.shape[-1]))
    return ops.reshape(product(rows, b), node.shape)


def _as_sum_of_products(a: Expr, b: Expr, dtype: str) -> Expr:
    """A matrix product of any dtype, as one reduction kernel."""
    rows = ops.reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
    columns = ops.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    working = a.dtype if a.type.is_float else "int64" if np.dtype(dtype).itemsize > 4 else "int32"
    return ops.reduce("sum", rows.astype(working) * columns.astype(working), [-1]).astype(dtype)


def _as_product_of_patches(node: Call, conv: ops.Conv, product: ops.BatchMatmul) -> Expr:
    """A convolution whose weights cannot be packed ahead of time."""
    x, weight, *fill = node.args
    window, groups = conv.window(weight.shape), conv.groups
    batch, channels, height, width = node.shape
    border = ops.along_axis(fill[0], 1, 4) if fill else 0
    padded = ops.pad(x, (0, 0, *window.before), (0, 0, *window.after), border)
    grouped = (batch, groups, weight.shape[1], height, width)
    taps = [
        ops.transpose(ops.reshape(tap, grouped), (0, 1, 3, 4, 2))
        for tap in window.tap_nodes(padded, (height, width))
    ]
    length = weight.shape[1] * len(taps)
    patches = ops.reshape(ops.concatenate(taps, -1), (batch, groups, height * width, length))
    filters = ops.reshape(ops.transpose(weight, (0, 2, 3, 1)), (groups, channels // groups, length))
    return ops.reshape(product(filters, patches), node.shape)
