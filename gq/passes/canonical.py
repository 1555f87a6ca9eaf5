"""Rules that replace an operator by the form which later passes know."""

import dataclasses
from typing import Any

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, Op, rebuild
from gq.ir.traversal import Rule
from gq.passes.channels import channel_axis, channel_values

NORMS = (ops.BatchNorm, ops.LayerNorm, ops.GroupNorm, ops.InstanceNorm, ops.L2Normalize)


def expanding(*kinds: type[Op]) -> Rule:
    """The rule that replaces operators of these kinds by their expansions."""

    def expand(node: Call) -> Expr | None:
        return node.op.expand(*node.args) if isinstance(node.op, kinds) else None

    return expand


def use_fast_math(node: Call) -> Expr | None:
    op = node.op
    if isinstance(op, ops.Exp | ops.Erf | ops.Tanh | ops.Softmax) and not op.fast:
        return dataclasses.replace(op, fast=True)(*node.args)
    return None


def to_channels_first(node: Call) -> Expr | None:
    """An average pool in another layout, as a channels-first one."""
    op = node.op
    if not isinstance(op, ops.AvgPool) or not op.layout:
        return None
    plain = "NC" + ops.layout.SPATIAL_AXES[len(op.window.size)]
    pooled = dataclasses.replace(op, layout="")(ops.relayout(node.args[0], op.layout, plain))
    return ops.relayout(pooled, plain, op.layout)


def expand_transposed_convolutions(body: Expr) -> Expr:
    """Expand each transposed convolution, with its bias added before the phases are interleaved."""

    def visit(node: Expr, args: list[Expr]) -> Expr:
        match node := node.with_args(args):
            case Call(ops.Add(), (Call(ops.ConvTranspose()) as layer, bias)):
                return _with_bias_inside(layer, bias) or node
        return node

    return rebuild(body, visit)


def _with_bias_inside(layer: Call, bias: Expr) -> Expr | None:
    axis = channel_axis(layer)
    values = None if axis is None else channel_values(bias, layer, axis)
    node: Any = layer.op.expand(*layer.args)
    views = []
    while node.op.kind is Kind.VIEW:
        views.append(node)
        node = node.args[0]
    if values is None or not isinstance(node.op, ops.Conv):  # a border needs the bias too
        return None
    by_group = values.reshape(node.op.groups, 1, -1)
    phased = Constant(np.repeat(by_group, node.shape[1] // len(values), 1).ravel())
    node = ops.Add()(node.named(layer.name), ops.along_axis(phased, 1, node.type.rank))
    for view in reversed(views):
        node = view.with_args([node.named(layer.name)], layer.name)
    return node


def duplicate_widening_casts(body: Expr) -> Expr:
    """Give each elementwise reader of a widening cast a copy, so the narrow tensor is stored."""
    taken: set[Expr] = set()

    def own(arg: Expr) -> Expr:
        match arg:
            case Call(ops.Cast(), (x,)) if arg.type.itemsize > x.type.itemsize and arg in taken:
                return Call(arg.op, arg.args, arg.name)
        taken.add(arg)
        return arg

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node, Call) and node.op.kind is Kind.ELEMENTWISE:
            copies = {arg: own(arg) for arg in dict.fromkeys(args)}
            args = [copies[arg] for arg in args]
        return node.with_args(args)

    return rebuild(body, visit)
