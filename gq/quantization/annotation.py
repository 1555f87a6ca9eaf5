"""Annotate: decide which tensors are quantized."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Function, IRModule, Kind, post_order, rebuild
from gq.ops import Point
from gq.quantization.config import QConfig, resolve_config
from gq.quantization.hoisting import before_view
from gq.quantization.points import (
    Names,
    channel_axis,
    display_name,
    is_layer,
    strip_points,
    unmarked,
)
from gq.quantization.preparation import is_enabled, prepare, skipped_layers
from gq.quantization.sections import mark_sections

_LONGEST_WALK = 16


def annotate(
    mod: IRModule | Function | Expr,
    params: Mapping[str, Any] | None = None,
    config: QConfig | None = None,
) -> IRModule:
    """The model, simplified, with a `Point` on each tensor to quantize. It still runs in float."""
    config = resolve_config(config)
    module = prepare(mod, params)
    body = strip_points(module.main.body)
    skipped = skipped_layers(body, config)
    if config.integer_sections:
        body, skipped = mark_sections(body, skipped, config)
    else:
        body = rebuild(body, _Placement(body, skipped, config).visit)
    module = module.with_main(module.main.with_body(body))
    return module.with_attrs(annotation={"float_layers": skipped})


@dataclass(frozen=True)
class _Kernel:
    """The layer or pool in whose epilogue a value is computed."""

    depth: int
    owner: str  # the convolution that it is or follows; empty after other layers


class _Placement:
    """Marks what matrix layers read, and what else a convolution's kernel would store as float."""

    def __init__(self, body: Expr, skipped: Mapping[str, str], config: QConfig) -> None:
        self.config = config
        order = post_order(body)
        self.layers = {node for node in order if is_layer(node) and node.name not in skipped}
        self.feeds_layer: set[Expr] = set()
        for node in reversed(order):
            if node in self.layers or node in self.feeds_layer:
                self.feeds_layer.update(node.args)
        self.depth: dict[Expr, int] = {}
        self.kernel: dict[Expr, _Kernel] = {}
        self.keys: dict[tuple[Expr, tuple[int, ...]], str] = {}
        self.names = Names()

    def visit(self, node: Expr, args: list[Expr]) -> Expr:
        is_anchor = isinstance(node, Call) and node.op.kind is Kind.ANCHOR
        self.depth[node] = max((self.depth[arg] for arg in node.args), default=0) + is_anchor
        if not isinstance(node, Call):
            return node.with_args(args)
        if node in self.layers:
            return self._mark_layer(node, args)
        if node not in self.feeds_layer or self.kernel.keys().isdisjoint(node.args):
            return node.with_args(args)
        if node.op.kind is Kind.ELEMENTWISE:
            return self._mark_join(node, args)
        if isinstance(node.op, ops.Pool | ops.AvgPool | ops.Mean):
            return self._mark_pool(node, args[0])
        return node.with_args(args)

    def _mark_layer(self, layer: Call, args: list[Expr]) -> Expr:
        name = layer.name
        self.kernel[layer] = _Kernel(self.depth[layer], name * isinstance(layer.op, ops.Conv))
        if isinstance(layer.op, ops.BatchMatmul):
            factors = [
                Point(self.names.claim(f"{name}:{side}"), "factor", name, _factor_axes(old))(new)
                for side, old, new in zip("ab", layer.args, args, strict=True)
            ]
            return layer.with_args(factors)
        data = self._data(unmarked(args[0]), name, channel_axis(layer))
        return layer.with_args([data, Point(name, "weight", name)(args[1])])

    def _mark_join(self, node: Call, args: list[Expr]) -> Expr:
        """The last kernel to run takes the operator in; the others store their results."""
        kernels = [self.kernel[arg] for arg in node.args if arg in self.kernel]
        last = max(kernels, key=lambda kernel: kernel.depth)
        for index, arg in enumerate(node.args):
            if arg in self.kernel and arg.shape == node.shape:
                if self.kernel[arg] is last:
                    self.kernel[node] = last
                elif is_enabled(node, self.config):
                    args[index] = self._stored(args[index], self.kernel[arg])
        if node not in self.kernel and last.owner:  # a gate that scales a stored image
            self.kernel[node] = _Kernel(last.depth, last.owner)
        return node.with_args(args)

    def _mark_pool(self, pool: Call, operand: Expr) -> Expr:
        source = self.kernel[pool.args[0]]
        mixes_channels = 1 in getattr(pool.op, "axes", ()) or bool(getattr(pool.op, "layout", 0))
        if mixes_channels or not is_enabled(pool, self.config):
            return pool.with_args([operand])
        if not isinstance(pool.op, ops.Mean):
            self.kernel[pool] = _Kernel(self.depth[pool], source.owner)
        if isinstance(pool.op, ops.Pool) and pool.op.reducer == "max":
            # Only the maxima need a range; realization moves the rounding ahead of the pool.
            return self._stored(pool.with_args([operand]), source)
        return pool.with_args([self._stored(operand, source)])

    def _stored(self, x: Expr, kernel: _Kernel) -> Expr:
        is_image = x.type.rank > 2 and any(size != 1 for size in x.shape[2:])
        if not (kernel.owner and is_image and x.dtype == "float32"):
            return x
        return self._data(unmarked(x), kernel.owner, 1)

    def _data(self, x: Expr, owner: str, axis: int) -> Expr:
        axes = (axis,) if isinstance(x.shape[axis], int) else ()
        if (x, axes) not in self.keys:
            self.keys[x, axes] = self.names.claim(display_name(x))
        return Point(self.keys[x, axes], "data", owner, axes)(x)


def _factor_axes(operand: Expr) -> tuple[int, ...]:
    """The axes of a matrix product's operand that run over the channels of the layer before."""
    rank = operand.type.rank
    if isinstance(operand, Constant):
        return tuple(range(rank - 1))
    views, source = _trace_source(operand)
    if source is None:
        return ()

    def is_channel(axis: int) -> bool:
        size = operand.shape[axis]
        if not isinstance(size, int) or size == 1:
            return False
        marks: np.ndarray | None = np.ones([size if i == axis else 1 for i in range(rank)])
        for view in views:
            marks = None if marks is None else before_view(view, marks)
        return marks is not None and marks.size == marks.shape[channel_axis(source)]

    return tuple(filter(is_channel, range(rank)))


def _trace_source(x: Expr) -> tuple[list[Call], Call | None]:
    """The dense layer or convolution that `x` is made from, and the views on the way back."""
    views: list[Call] = []
    for _ in range(_LONGEST_WALK):
        if not isinstance(x, Call):
            break
        if isinstance(x.op, ops.Dense | ops.Conv):
            return views, x
        variable = [arg for arg in x.args if not isinstance(arg, Constant)]
        if len(variable) != 1:
            break
        if x.op.kind is Kind.VIEW:
            views.append(x)
        elif x.op.kind is not Kind.ELEMENTWISE or variable[0].shape != x.shape:
            break
        x = variable[0]
    return views, None
