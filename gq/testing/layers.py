"""Layers that make their own parameters, named after `name` as `create_workload` expects."""

from typing import Any

from gq import nn
from gq.frontend.values import var
from gq.ir import Call, Expr


def conv2d(data: Expr, weight: Expr | None = None, *, name: str, **options: Any) -> Expr:
    return _named(nn.conv2d(data, weight or var(f"{name}_weight"), **options), name)


def dense_add_bias(
    data: Expr,
    weight: Expr | None = None,
    bias: Expr | None = None,
    units: int | None = None,
    *,
    name: str,
    **options: Any,
) -> Expr:
    product = _named(nn.dense(data, weight or var(f"{name}_weight"), units, **options), name)
    return nn.bias_add(product, bias or var(f"{name}_bias"), axis=-1)


def batch_norm_infer(data: Expr, *, name: str, **options: Any) -> Expr:
    for role in ("gamma", "beta", "moving_mean", "moving_var"):
        options[role] = options.get(role) or var(f"{name}_{role}")
    return nn.batch_norm(data, **options)[0]


def _named(layer: Expr, name: str) -> Expr:
    assert isinstance(layer, Call)
    return layer.named(name)
