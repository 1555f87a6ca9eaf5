"""Activations."""

from gq import ops
from gq.frontend.building import builder, deduce
from gq.ir import Expr
from gq.ops.base import normal_axis


@builder
def relu(data: Expr) -> Expr:
    """`max(data, 0)`."""
    return ops.Relu()(data)


@builder
def leaky_relu(data: Expr, alpha: float = 0.01) -> Expr:
    """`data`, times `alpha` where it is negative."""
    return ops.LeakyRelu(float(alpha))(data)


@builder
def prelu(data: Expr, alpha: Expr, axis: int = 1) -> Expr:
    """A leaky relu with a slope for each channel."""
    rank = data.type.rank
    deduce(alpha, [data.shape[normal_axis(axis, rank)]], data.dtype)
    return ops.PRelu()(data, ops.along_axis(alpha, axis, rank))


@builder
def gelu(data: Expr) -> Expr:
    """`data * (0.5 + 0.5 * erf(data / sqrt(2)))`."""
    return ops.Gelu()(data)


@builder
def silu(data: Expr) -> Expr:
    """`data * sigmoid(data)`."""
    return ops.Silu()(data)


@builder
def hardswish(data: Expr) -> Expr:
    """`data * clip(data + 3, 0, 6) / 6`."""
    return ops.HardSwish()(data)


@builder
def softmax(data: Expr, axis: int = -1) -> Expr:
    return ops.Softmax(axis=normal_axis(axis, data.type.rank))(data)


@builder
def fast_softmax(data: Expr, axis: int = -1) -> Expr:
    """A softmax that is good to 2e-4."""
    return ops.Softmax(axis=normal_axis(axis, data.type.rank), fast=True)(data)


@builder
def log_softmax(data: Expr, axis: int = -1) -> Expr:
    return ops.LogSoftmax(normal_axis(axis, data.type.rank))(data)


@builder
def dropout(data: Expr, rate: float = 0.5) -> Expr:
    """`data` unchanged: gq only runs inference."""
    return ops.Dropout(float(rate))(data)
