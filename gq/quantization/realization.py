"""Realize: turn an annotated model and its table of scales into integer operators."""

import dataclasses
from functools import partial

from gq import ops
from gq.errors import QuantizationError
from gq.ir import Call, Expr, IRModule, find_users, post_order, rebuild, rewrite
from gq.ir.traversal import Rule
from gq.ops import Point
from gq.passes.folding import fold_call
from gq.quantization.arithmetic import lower
from gq.quantization.config import QConfig, resolve_config, suggestion
from gq.quantization.contraction import contract
from gq.quantization.conversions import split_conversions
from gq.quantization.fusion import fuse
from gq.quantization.hoisting import absorb_constants, hoist_encoding
from gq.quantization.layers import Encoded, encode, product_layer, weighted_layer
from gq.quantization.points import annotation_of, is_layer, is_marked, point_of
from gq.quantization.record import LayerRecord, summarize
from gq.quantization.simulation import simulate
from gq.quantization.splits import round_before_splits
from gq.quantization.table import Grid, ScaleTable
from gq.quantization.weights import weights_for


def realize(mod: IRModule, table: ScaleTable, config: QConfig | None = None) -> IRModule:
    """The model that `annotate` returned, in integers, with the scales of `table`."""
    config = resolve_config(config)
    float_layers = {**annotation_of(mod)["float_layers"], **table.float_layers}
    layers = [node.name for node in post_order(mod.main.body) if is_layer(node)]
    for name in float_layers.keys() - layers:
        raise QuantizationError(
            f"float_layers: there is no layer {name!r}{suggestion(name, layers)}"
        )
    body, records = realize_body(mod.main.body, table, config)
    main = mod.main.with_body(simulate(body) if config.do_simulation else body)
    attrs = {key: value for key, value in mod.attrs.items() if key != "annotation"}
    attrs["quantization"] = summarize(records, float_layers, table.sizes, config)
    if config.partition_conversions == "disabled":
        return IRModule({"main": main}, attrs)
    is_integral = config.partition_conversions == "fully_integral"
    return IRModule(split_conversions(main, is_integral), attrs)


def realize_body(
    body: Expr, table: ScaleTable, config: QConfig
) -> tuple[Expr, dict[str, LayerRecord]]:
    realizer = _Realizer(body, table, config)
    body = rebuild(body, realizer.visit)
    rules: list[Rule] = [partial(fuse, config=config), hoist_encoding]
    if not config.integer_sections:
        body = round_before_splits(body)
        rules.append(absorb_constants)
    body = rewrite(rewrite(body, *rules), partial(lower, config=config), fold_call)
    return body if config.integer_sections else contract(body), realizer.records


class _Realizer:
    """Replaces each point and marked layer by `Encode`, an integer layer and `Scaled`."""

    def __init__(self, body: Expr, table: ScaleTable, config: QConfig) -> None:
        self.table, self.config = table, config
        self.users = find_users(post_order(body))
        self.exact = self._reaching_outputs(body)
        self.shared: dict[tuple[str, Expr], Encoded] = {}
        self.encoded: dict[Expr, Encoded] = {}
        self.records: dict[str, LayerRecord] = {}

    def visit(self, node: Expr, args: list[Expr]) -> Expr:
        if point := point_of(node):
            return self._point(node, point, args[0]) if self._is_active(node) else args[0]
        if not isinstance(node, Call):
            return node.with_args(args)
        if is_marked(node) and node.name not in self.table.float_layers:
            return self._layer(node)
        if (
            isinstance(node.op, ops.Approximable)
            and self.config.fast_math
            and node not in self.exact
        ):
            return Call(dataclasses.replace(node.op, fast=True), args, node.name)
        return node.with_args(args)

    def _is_active(self, node: Expr) -> bool:
        point = point_of(node)
        return bool(point and point.role != "weight" and point.owner not in self.table.float_layers)

    def _reaching_outputs(self, body: Expr) -> set[Expr]:
        """The nodes whose values reach an output unrounded, which would show a cheaper formula."""
        exact = {body}
        for node in reversed(self.users):
            if node in exact and not self._is_active(node):
                exact.update(node.args)
        return exact

    def _point(self, node: Expr, point: Point, x: Expr) -> Expr:
        if (point.key, x) not in self.shared:
            has_other_readers = not all(map(self._is_active, self.users[node.args[0]]))
            row_axis = point.axes[0] if point.role == "data" and point.axes else x.type.rank - 1
            grid = self._grid(point, x)
            self.shared[point.key, x] = encode(x, grid, row_axis, has_other_readers)
        encoded = self.encoded[node] = self.shared[point.key, x]
        return x if encoded.grid.is_per_row else encoded.real_value()

    def _grid(self, point: Point, x: Expr) -> Grid:
        grid = self.table.tensors.get(point.key)
        if not isinstance(grid, Grid):
            raise QuantizationError(
                f"the table has no Grid for tensor {point.key!r}; calibrate this model with these "
                f"options{suggestion(point.key, self.table.tensors)}"
            )
        allowed = [axis - x.type.rank for axis in point.axes]
        for values in (grid.scale, grid.zero_point):
            varying = [axis - values.ndim for axis, size in enumerate(values.shape) if size != 1]
            fits = all(axis in allowed and values.shape[axis] == x.shape[axis] for axis in varying)
            if values.ndim > x.type.rank or not fits:
                raise QuantizationError(
                    f"the scales of tensor {point.key!r} have shape {values.shape}, but its shape "
                    f"is {x.shape} and they may vary only along axes {list(point.axes)}"
                )
        return grid

    def _layer(self, layer: Call) -> Expr:
        data = self.encoded[layer.args[0]]
        if isinstance(layer.op, ops.BatchMatmul):
            other = self.encoded[layer.args[1]]
            result, readout = product_layer(layer, data, other, self.config)
            self.records[layer.name] = LayerRecord([data.grid, other.grid], readout)
        else:
            fitted = self.table.weights.get(layer.name)
            weights = weights_for(layer, data.grid, fitted, self.config)
            result, readout = weighted_layer(layer, data, weights, self.config)
            self.records[layer.name] = LayerRecord([data.grid], readout, weights, weights is fitted)
        return result
