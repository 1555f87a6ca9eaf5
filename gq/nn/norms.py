"""Normalisation layers. Without `scale`, gamma is ignored, and without `center`, beta."""

import numpy as np

from gq import ops
from gq.frontend.building import Sizes, TupleWrapper, as_integers, builder, deduce
from gq.ir import Constant, Expr, TensorType, require
from gq.ops.base import normal_axis


@builder
def batch_norm(
    data: Expr,
    gamma: Expr,
    beta: Expr,
    moving_mean: Expr,
    moving_var: Expr,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> TupleWrapper:
    """The normalised data, `moving_mean` and `moving_var`. Take `[0]` for the first."""
    axis = normal_axis(axis, data.type.rank)
    statistics = [_vector(vector, data, axis) for vector in (moving_mean, moving_var)]
    affine = _affine(data, gamma, beta, axis, center, scale)
    result = ops.BatchNorm(axis, float(epsilon))(data, *affine, *statistics)
    return TupleWrapper([result, *statistics])


@builder
def layer_norm(
    data: Expr,
    gamma: Expr,
    beta: Expr,
    axis: int = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Expr:
    """Zero mean and unit variance along `axis`, then `* gamma + beta`."""
    rank = data.type.rank
    axis = normal_axis(axis, rank)
    affine = (
        ops.along_axis(v, axis, rank) for v in _affine(data, gamma, beta, axis, center, scale)
    )
    return ops.LayerNorm((axis,), float(epsilon))(data, *affine)


@builder
def instance_norm(
    data: Expr,
    gamma: Expr,
    beta: Expr,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Expr:
    """Zero mean and unit variance in each channel of each sample, then `* gamma + beta`."""
    axis = normal_axis(axis, data.type.rank)
    affine = _affine(data, gamma, beta, axis, center, scale)
    return ops.InstanceNorm(axis, float(epsilon))(data, *affine)


@builder
def group_norm(
    data: Expr,
    gamma: Expr,
    beta: Expr,
    num_groups: int,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Expr:
    """Zero mean and unit variance in each group of each sample, then `* gamma + beta`."""
    axis = normal_axis(axis, data.type.rank)
    affine = _affine(data, gamma, beta, axis, center, scale)
    return ops.GroupNorm(int(num_groups), axis, float(epsilon))(data, *affine)


@builder
def l2_normalize(data: Expr, eps: float, axis: Sizes | None = None) -> Expr:
    """`data / sqrt(max(sum(data * data), eps))`, over all axes by default."""
    rank = data.type.rank
    axes = range(rank) if axis is None else {normal_axis(a, rank) for a in as_integers(axis)}
    return ops.L2Normalize(tuple(sorted(axes)), float(eps))(data)


def _vector(vector: Expr, data: Expr, axis: int) -> Expr:
    expected = TensorType([data.shape[axis]], data.dtype)
    deduce(vector, expected.shape, expected.dtype)
    require(vector.type == expected, f"axis {axis} needs a {expected}, not a {vector.type}")
    return vector


def _affine(
    data: Expr, gamma: Expr, beta: Expr, axis: int, center: bool, scale: bool
) -> list[Expr]:
    gamma, beta = _vector(gamma, data, axis), _vector(beta, data, axis)
    return [
        gamma if scale else Constant(np.ones(gamma.type.concrete_shape, data.dtype)),
        beta if center else Constant(np.zeros(beta.type.concrete_shape, data.dtype)),
    ]
