"""Softmax and the normalisations."""

import numpy as np

from gq import ops
from gq.formats.onnx.converters.layers import magnitude_power, root
from gq.formats.onnx.converters.movement import as_matrix
from gq.formats.onnx.node import Node, converts, scalar, supported
from gq.ir import Expr, dims


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node, x: Expr) -> Expr:
    axis = node.axis(x, -1 if node.opset >= 13 or x.type.rank < 2 else 1)
    rows = x
    if node.opset < 13 and axis != x.type.rank - 1:  # it took in every later axis too
        rows, axis = as_matrix(x, axis), 1
    if node.op_type in ("Softmax", "QLinearSoftmax"):
        result: Expr = ops.Softmax(axis=axis)(rows)
    elif node.op_type == "LogSoftmax":
        result = ops.LogSoftmax(axis)(rows)
    else:
        positions = ops.along_axis(ops.Arange(rows.shape[axis])(), axis, rows.type.rank)
        result = ops.Equal()(positions, ops.ArgReduce("max", axis)(rows)).astype(x.dtype)
    return ops.reshape(result, x.shape)


@converts("BatchNormalization", note="not in training mode")
def batch_norm(node: Node, x: Expr, *statistics: Expr) -> Expr:
    supported(not node.get("training_mode", 0), "training")
    supported(node.get("spatial", 1), "statistics for each position")
    op = ops.BatchNorm(min(1, x.type.rank - 1), _epsilon(node))
    return op(x, *(values.astype(x.dtype) for values in statistics))


@converts("LayerNormalization")
def layer_norm(node: Node, x: Expr, gamma: Expr, beta: Expr | None = None) -> list[Expr]:
    axes = _trailing_axes(node, x)
    result = ops.LayerNorm(axes, _epsilon(node))(x, gamma, beta or scalar(0, x))
    mean = ops.Mean(axes)(x)
    return [result, mean, inverse_rms(x - mean, axes, _epsilon(node))]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(node: Node, x: Expr, gamma: Expr) -> list[Expr]:
    factor = inverse_rms(x, _trailing_axes(node, x), _epsilon(node))
    return [(x * factor).astype(gamma.dtype) * gamma, factor]


def inverse_rms(x: Expr, axes: tuple[int, ...], epsilon: float) -> Expr:
    return 1 / ops.Sqrt()(ops.Mean(axes)(x * x) + epsilon)


@converts("InstanceNormalization")
def instance_norm(node: Node, x: Expr, gamma: Expr, beta: Expr) -> Expr:
    rank = x.type.rank
    op = ops.LayerNorm(tuple(range(2, rank)), _epsilon(node))
    return op(x, ops.along_axis(gamma, 1, rank), ops.along_axis(beta, 1, rank))


@converts("GroupNormalization")
def group_norm(node: Node, x: Expr, gamma: Expr, beta: Expr) -> Expr:
    groups = node.get("num_groups")
    grouped = ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, dims.product(x.shape[2:])))
    # Opset 18 has a scale for each group, and later ones a scale for each channel.
    gamma, beta = (ops.reshape(values, (groups, -1, 1)) for values in (gamma, beta))
    return ops.reshape(ops.LayerNorm((2, 3), _epsilon(node))(grouped, gamma, beta), x.shape)


@converts("MeanVarianceNormalization")
def mean_variance_norm(node: Node, x: Expr) -> Expr:
    axes = node.get("axes", (0, 2, 3)) or None
    centred = x - ops.reduce("mean", x, axes, keepdims=True)
    deviation = ops.Sqrt()(ops.reduce("mean", centred * centred, axes, keepdims=True))
    return centred / (deviation + node.get("epsilon", 1e-9))


@converts("LpNormalization")
def unit_norm(node: Node, x: Expr) -> Expr:
    order = node.get("p", 2)
    norm = root(ops.Reduce("sum", (node.axis(x, -1),))(magnitude_power(x, order)), order)
    return ops.Where()(ops.Equal()(norm, 0), 0, x / norm)


@converts("LRN")
def local_response_norm(node: Node, x: Expr) -> Expr:
    size, untouched = node.get("size"), (0,) * (x.type.rank - 2)
    squares = ops.pad(x * x, (0, (size - 1) // 2, *untouched), (0, size // 2, *untouched))
    first, *rest = (ops.window(squares, 1, start, x.shape[1]) for start in range(size))
    base = sum(rest, first) * (node.get("alpha", 1e-4) / size) + node.get("bias", 1.0)
    return x * ops.Exp()(ops.Log()(base) * -node.get("beta", 0.75))


def _trailing_axes(node: Node, x: Expr) -> tuple[int, ...]:
    return tuple(range(node.axis(x, -1), x.type.rank))


def _epsilon(node: Node) -> float:
    return node.get("epsilon", float(np.float32(1e-5)))
