"""Reductions, running sums and rankings."""

from gq import ops
from gq.formats.onnx.node import Node, converts
from gq.ir import Expr
from gq.ops.base import normal_axis

_REDUCERS = {
    "ReduceSum": "sum",
    "ReduceProd": "prod",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceMean": "mean",
}


@converts(*_REDUCERS)
def reduce(node: Node, x: Expr, axes: Expr | None = None) -> Expr:
    return _reduce(node, _REDUCERS[node.op_type], x, axes)


@converts("ReduceL1")
def sum_of_magnitudes(node: Node, x: Expr, axes: Expr | None = None) -> Expr:
    return _reduce(node, "sum", abs(x), axes)


@converts("ReduceSumSquare")
def sum_of_squares(node: Node, x: Expr, axes: Expr | None = None) -> Expr:
    return _reduce(node, "sum", x * x, axes)


@converts("ReduceL2")
def length(node: Node, x: Expr, axes: Expr | None = None) -> Expr:
    squares = sum_of_squares(node, x if x.type.is_float else x.astype("float64"), axes)
    return ops.Sqrt()(squares).astype(x.dtype)


@converts("ReduceLogSum")
def log_sum(node: Node, x: Expr, axes: Expr | None = None) -> Expr:
    return ops.Log()(_reduce(node, "sum", x, axes))


@converts("ReduceLogSumExp")
def log_sum_exp(node: Node, x: Expr, axes: Expr | None = None) -> Expr:
    peak = ops.reduce("max", x, _axes(node, axes), keepdims=True)
    peak = ops.Where()(abs(peak) < float("inf"), peak, 0)
    logarithm = log_sum(node, ops.Exp()(x - peak), axes)
    return logarithm + ops.reshape(peak, logarithm.shape)


@converts("ArgMax", "ArgMin")
def position_of_extreme(node: Node, x: Expr) -> Expr:
    axis, last = node.axis(x, 0), bool(node.get("select_last_index", 0))
    positions = ops.ArgReduce(node.op_type[3:].lower(), axis, last)(x).astype("int64")
    if node.get("keepdims", 1):
        return positions
    return ops.reshape(positions, x.shape[:axis] + x.shape[axis + 1 :])


@converts("CumSum", "CumProd")
def running_total(node: Node, x: Expr, axis: Expr) -> Expr:
    along = normal_axis(node.ints("axis", axis)[0], x.type.rank)
    step = -1 if node.get("reverse", 0) else 1
    op = ops.Scan(node.op_type[3:].lower(), along, bool(node.get("exclusive", 0)))
    return ops.slice_axis(op(ops.slice_axis(x, along, None, None, step)), along, None, None, step)


@converts("TopK", note="ranks on the host")
def top_k(node: Node, x: Expr, k: Expr | None = None) -> list[Expr]:
    axis = node.axis(x, -1)
    count = node.sizes("k", k)[0] if k else node.get("k")
    return list(ops.TopK(axis, count, bool(node.get("largest", 1)))(x))


def _reduce(node: Node, reducer: str, x: Expr, axes: Expr | None) -> Expr:
    return ops.reduce(reducer, x, _axes(node, axes), bool(node.get("keepdims", 1)))


def _axes(node: Node, axes: Expr | None) -> list[int] | None:
    if axes is not None and axes.type.size == 0:
        axes = None
    return node.ints("axes", axes, []) or ([] if node.get("noop_with_empty_axes", 0) else None)
