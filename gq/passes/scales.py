"""Folding a constant factor for each channel into the weights of a float layer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Var, find_users, post_order, rebuild, rewrite
from gq.passes.channels import channel_axes, channel_values
from gq.passes.folding import fold_call

# These commute with a positive factor, and with no other.
_RECTIFIERS = (ops.Relu, ops.LeakyRelu)


@dataclass(frozen=True)
class _Path:
    """A way for factors along `axis` to reach weights."""

    axis: int
    needs_positive: bool = False

    def admits(self, factors: np.ndarray) -> bool:
        return bool(np.isfinite(factors).all() and (not self.needs_positive or factors.min() > 0))


def fold_scales_backward(body: Expr, crosses: Callable[[Expr], bool] = lambda _: True) -> Expr:
    """`(conv(x, w) + b) * s` becomes `conv(x, w * s) + b * s`, through the nodes it `crosses`."""
    order = post_order(body)
    users = find_users(order)
    paths: dict[Expr, _Path] = {}
    for node in order:
        if len(users[node]) == 1 and (path := _path_to_producers(node, paths)) and crosses(node):
            paths[node] = path
    owed: dict[Expr, np.ndarray] = {}  # the factors that a node's new value must include
    folded: dict[Expr, Expr] = {}  # each multiply that goes, with the operand that stands for it
    for node in reversed(order):
        if scaling := _foldable_scaling(node, paths):
            folded[node], factors = scaling
            owed[folded[node]] = factors * owed.get(node, 1)
        elif node in owed and not channel_axes(node):
            owed.update((arg, owed[node]) for arg in node.args if arg in paths)

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if node in folded:
            return args[node.args.index(folded[node])]
        if node not in owed:
            return node.with_args(args)
        if channel_axes(node):
            return node.with_args([args[0], _scale_weights(node, args[1], owed[node], False)])
        pairs = enumerate(zip(node.args, args, strict=True))
        axis = paths[node].axis
        return node.with_args(
            [new if old in paths else _scale_addend(node, i, new, owed[node], axis)
             for i, (old, new) in pairs]
        )  # fmt: skip

    return rebuild(body, visit)


def fold_scales_forward(body: Expr) -> Expr:
    """`conv(x * s + b, w)` becomes `conv(x + b / s, w * s)`, if every reader can take `s`."""
    order = post_order(body)
    users = find_users(order)
    paths: dict[Expr, _Path] = {}
    for node in reversed(order):
        if path := _join(_path_through(user, node, paths) for user in users[node]):
            paths[node] = path
    lacking: dict[Expr, np.ndarray] = {}  # the factors that a node's new value leaves out

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if args and node.args[0] in lacking:
            factors = lacking[node.args[0]]
            if channel_axes(node):
                return node.with_args([args[0], _scale_weights(node, args[1], factors, True)])
            lacking[node] = factors
            addends = (_scale_addend(node, 1, b, 1 / factors, paths[node].axis) for b in args[1:])
            return node.with_args([args[0], *addends])
        if node in paths and (scaling := _as_scaling(node, paths[node].axis)):
            x, factors = scaling
            # The reciprocals scale the addends, so they must be finite in the layer's dtype.
            if paths[node].admits(factors) and abs(factors).min() > np.finfo(x.dtype).eps:
                lacking[node] = factors
                return args[node.args.index(x)]
        return node.with_args(args)

    return rebuild(body, visit)


def _path_to_producers(node: Expr, paths: dict[Expr, _Path]) -> _Path | None:
    if _can_take_factors(node) and (axes := channel_axes(node)):
        return _Path(axes.data)
    if scaling := _foldable_scaling(node, paths):
        return paths[scaling[0]]
    match node:
        case Call(op, (x,)) if isinstance(op, _RECTIFIERS) and x in paths:
            return _Path(paths[x].axis, needs_positive=True)
        case Call(ops.Add() | ops.Subtract() | ops.BiasAdd(), args):
            sums = [arg for arg in args if arg in paths]
            path = _join(paths[arg] if arg.shape == node.shape else None for arg in sums)
            addends = [arg for arg in args if arg not in paths]
            if path and all(_is_channel_addend(node, arg, path.axis) for arg in addends):
                return path
    return None


def _path_through(user: Expr, x: Expr, paths: dict[Expr, _Path]) -> _Path | None:
    if user.args[0] is not x or x in user.args[1:]:
        return None
    if _can_take_factors(user) and (axes := channel_axes(user)):
        return _Path(axes.data)
    path = paths.get(user)
    match user:
        case Call(op) if path and isinstance(op, _RECTIFIERS):
            return _Path(path.axis, needs_positive=True)
        case Call(ops.Add() | ops.Subtract() | ops.BiasAdd(), (_, addend)) if path:
            fits = user.shape == x.shape and _is_channel_addend(user, addend, path.axis)
            return path if fits else None
    return None


def _join(paths: Iterable[_Path | None]) -> _Path | None:
    """The one path that serves all of `paths`."""
    distinct = set(paths)
    known = [path for path in distinct if path]
    if None in distinct or len({path.axis for path in known}) != 1:
        return None
    return _Path(known[0].axis, any(path.needs_positive for path in known))


def _can_take_factors(node: Expr) -> bool:
    match node:
        case Call(ops.Conv() | ops.ConvTranspose() | ops.Dense(), (_, Constant() | Var() as w)):
            return w.type.is_float and w.type.is_static and w.dtype == node.dtype
    return False


def _foldable_scaling(node: Expr, paths: dict[Expr, _Path]) -> tuple[Expr, np.ndarray] | None:
    for arg in node.args:
        if arg in paths and (scaling := _as_scaling(node, paths[arg].axis)):
            return scaling if paths[arg].admits(scaling[1]) else None
    return None


def _as_scaling(node: Expr, axis: int) -> tuple[Expr, np.ndarray] | None:
    """`x` and the float64 factors, if `node` is `x` times a constant for each channel."""
    match node:
        case Call(ops.Multiply() | ops.Divide() as op, (x, Constant() as factor)) | Call(
            ops.Multiply() as op, (Constant() as factor, x)
        ) if x.shape == node.shape:
            values = channel_values(factor, x, axis)
            if values is not None and values.size:
                with np.errstate(divide="ignore"):
                    return x, values.astype(np.float64) ** (-1 if op == ops.Divide() else 1)
    return None


def _is_channel_addend(node: Expr, addend: Expr, axis: int) -> bool:
    if isinstance(node, Call) and isinstance(node.op, ops.BiasAdd):
        return node.op.axis == axis and addend is node.args[1]
    sizes = enumerate(addend.shape, node.type.rank - addend.type.rank)
    return isinstance(addend, Constant | Var) and all(n == 1 for i, n in sizes if i != axis)


def _scale_addend(node: Expr, index: int, addend: Expr, factors: np.ndarray, axis: int) -> Expr:
    is_vector = isinstance(node, Call) and isinstance(node.op, ops.BiasAdd) and index == 1
    return _times(addend, factors, 0 if is_vector else node.type.rank - 1 - axis)


def _scale_weights(layer: Expr, weight: Expr, factors: np.ndarray, on_inputs: bool) -> Expr:
    axes = channel_axes(layer)
    assert axes is not None and isinstance(layer, Call)
    axis = axes.weight_inputs if on_inputs else axes.weight_outputs
    shape = weight.type.concrete_shape
    if shape[axis] == len(factors):
        return _times(weight, factors, len(shape) - 1 - axis)
    # This axis counts within a group, and the other one runs over all groups.
    other = axes.weight_outputs if on_inputs else axes.weight_inputs
    table = np.repeat(factors.reshape(axes.groups, -1), shape[other] // axes.groups, axis=0)
    spread = table.reshape(table.shape + (1,) * (len(shape) - 2))
    return _times(weight, np.moveaxis(spread, (0, 1), (other, axis)), 0)


def _times(x: Expr, factors: np.ndarray, trailing_axes: int) -> Expr:
    factor = Constant(factors.reshape(factors.shape + (1,) * trailing_axes).astype(x.dtype))
    return rewrite(x * factor, fold_call)
