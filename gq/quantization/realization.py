"""Realize: turn an annotated model and its table of scales into integer operators."""

import dataclasses
from functools import partial

import numpy as np

from gq import ops
from gq.errors import QuantizationError
from gq.ir import Call, Constant, Expr, IRModule, dims, post_order, rebuild, rewrite
from gq.passes.folding import fold_call
from gq.quantization.arithmetic import lower
from gq.quantization.config import QConfig, resolve_config, suggestion
from gq.quantization.fusion import fuse
from gq.quantization.hoisting import absorb_constants, hoist_encoding
from gq.quantization.points import Point, channel_axis, is_marked, point_of
from gq.quantization.preparation import LONGEST_SUM
from gq.quantization.scaled import Encode, Sum, compact, constant
from gq.quantization.table import Grid, ScaleTable
from gq.quantization.weights import sum_per_output, weights_for

# Keeps the stretch of an all-zero row finite.
_SMALLEST_PEAK = 1e-20


def realize(mod: IRModule, table: ScaleTable, config: QConfig | None = None) -> IRModule:
    """The model that `annotate` returned, in integers, with the scales of `table`."""
    config = resolve_config(config)
    body = rebuild(mod.main.body, _Realizer(mod.main.body, table, config).visit)
    rules = [partial(fuse, config=config), hoist_encoding]
    body = rewrite(body, *rules, *([] if config.integer_sections else [absorb_constants]))
    body = rewrite(body, partial(lower, config=config), fold_call)
    attrs = {key: value for key, value in mod.attrs.items() if key != "annotation"}
    return IRModule(mod.with_main(mod.main.with_body(body)).functions, attrs)


@dataclasses.dataclass(frozen=True)
class _Encoded:
    integers: Expr
    grid: Grid
    peaks: Expr | None = None  # of each row, where the grid is per row


class _Realizer:
    """Replaces each point and marked layer by `Encode`, integer layers and `Scaled`."""

    def __init__(self, body: Expr, table: ScaleTable, config: QConfig) -> None:
        self.table, self.config = table, config
        self.coarse = _only_rounded(body, table) if config.fast_math else set()
        self.shared: dict[tuple[str, Expr], _Encoded] = {}
        self.encoded: dict[Expr, _Encoded] = {}

    def visit(self, node: Expr, args: list[Expr]) -> Expr:
        if point := point_of(node):
            return self._point(node, point, args[0])
        if not isinstance(node, Call):
            return node.with_args(args)
        if is_marked(node) and node.name not in self.table.float_layers:
            return self._product(node) if isinstance(node.op, ops.BatchMatmul) else self._layer(node)
        if isinstance(node.op, ops.Approximable) and node in self.coarse:
            return Call(dataclasses.replace(node.op, fast=True), args, node.name)
        return node.with_args(args)

    def _point(self, node: Expr, point: Point, x: Expr) -> Expr:
        if point.role == "weight" or point.owner in self.table.float_layers:
            return x
        if (point.key, x) not in self.shared:
            self.shared[point.key, x] = encode(x, self._grid(point, x))
        encoded = self.encoded[node] = self.shared[point.key, x]
        grid = encoded.grid
        if grid.is_per_row:
            return x
        offset = -grid.zero_point.astype(np.float64) * grid.scale
        return Sum.single(encoded.integers, grid.scale, grid.reach, offset).node()

    def _grid(self, point: Point, x: Expr) -> Grid:
        grid = self.table.tensors.get(point.key)
        if not isinstance(grid, Grid):
            raise QuantizationError(
                f"the table has no Grid for tensor {point.key!r}; calibrate this model with these "
                f"options{suggestion(point.key, self.table.tensors)}"
            )
        for values in (grid.scale, grid.zero_point):
            varying = [axis - values.ndim for axis, size in enumerate(values.shape) if size != 1]
            allowed = [axis - x.type.rank for axis in point.axes]
            if values.ndim > x.type.rank or any(
                axis not in allowed or values.shape[axis] != x.shape[axis] for axis in varying
            ):
                raise QuantizationError(
                    f"the scales of tensor {point.key!r} have shape {values.shape}, but its shape "
                    f"is {x.shape} and they may vary only along axes {list(point.axes)}"
                )
        return grid

    def _layer(self, layer: Call) -> Expr:
        """A convolution or dense layer, with the data's scales and zero points in its weights."""
        data = self.encoded[layer.args[0]]
        grid, axis = data.grid, channel_axis(layer)
        if grid.is_per_row and isinstance(layer.op, ops.Conv):
            raise QuantizationError(f"convolution {layer.name!r} cannot take scales per row")
        weights = weights_for(layer, grid, self.table.weights.get(layer.name), self.config)
        channels = dims.resolve(layer.args[0].shape[axis], {})
        zero_points = np.broadcast_to(grid.zero_point.ravel(), channels)
        operands = [data.integers, Constant(weights.integers, layer.args[1].args[0].name)]
        if any(getattr(layer.op, "padding", ())) and np.rint(zero_points).any():
            if not grid.low <= zero_points.min().round() <= zero_points.max().round() <= grid.high:
                raise QuantizationError(f"{layer.name!r} pads, so its data's range must hold zero")
            operands.append(constant(np.rint(zero_points), grid.dtype))
        sizes = np.abs(weights.integers.reshape(len(weights.integers), -1))
        reach = int(sizes.sum(1, dtype=np.int64).max()) * grid.reach
        sums = self._sums(layer, operands, reach)

        def per_output(values: np.ndarray) -> np.ndarray:
            return compact(np.reshape(values, (-1,) + (1,) * (layer.type.rank - 1 - axis)))

        steps = weights.steps.astype(np.float64)
        offset = weights.correction - steps * sum_per_output(layer, weights.integers, zero_points)
        if data.peaks is None:
            return Sum.single(sums, per_output(steps), reach, per_output(offset)).node()
        origins = sum_per_output(layer, weights.integers, np.full(channels, grid.row_origin))
        rows = ops.Dequantize()(sums, data.peaks, constant(compact(origins), "int32"))
        return rows * constant(steps / _row_steps(grid), "float32") + constant(offset, "float32")

    def _product(self, layer: Call) -> Expr:
        a, b = (self.encoded[arg] for arg in layer.args)
        rank = layer.type.rank
        scale_a, scale_b = (
            np.array(side.grid.scale, np.float64, ndmin=rank) for side in (a, b)
        )
        scale = scale_a[..., :, None, :] * scale_b[..., None, :, :]
        is_centred = not any(side.grid.zero_point.any() or side.grid.row_origin for side in (a, b))
        if not is_centred or not np.allclose(scale, scale[..., :1], rtol=1e-5, atol=0):
            raise QuantizationError(
                f"the operands of {layer.name!r} take no zero points, and the product of their "
                "scales must be the same along the axis that is summed"
            )
        length = layer.args[0].shape[-1]
        reach = a.grid.reach * b.grid.reach * (length if isinstance(length, int) else LONGEST_SUM)
        result = self._sums(layer, [a.integers, b.integers], reach)
        scale = scale.mean(-1)
        if a.peaks is None and b.peaks is None:
            return Sum.single(result, scale, reach).node()
        result = result.astype("float32")
        if a.peaks is not None:
            result, scale = result * a.peaks, scale / _row_steps(a.grid)
        if b.peaks is not None:
            result, scale = result * ops.swap_last_axes(b.peaks), scale / _row_steps(b.grid)
        return result * constant(compact(scale), "float32")

    def _sums(self, layer: Call, operands: list[Expr], reach: int) -> Expr:
        """The integer layer, in the accumulator that was asked for or the next that is safe."""
        dtypes = ["int16", "int32", "int64"]
        allowed = dtypes[dtypes.index(self.config.dtype_activation) :]
        dtype = next(dtype for dtype in allowed if reach <= np.iinfo(dtype).max)
        op = dataclasses.replace(layer.op, out_dtype=dtype)  # type: ignore[call-arg]
        return Call(op, operands, layer.name)


def encode(x: Expr, grid: Grid) -> _Encoded:
    factor, zero_point = compact(1 / grid.scale.astype(np.float64)), compact(grid.zero_point)
    if grid.row_origin is None:
        return _Encoded(Encode(factor, zero_point, grid.dtype, grid.low, grid.high)(x), grid)
    steps = x if (factor == 1).all() else x * constant(factor, "float32")
    steps = steps + constant(zero_point, "float32") if zero_point.any() else steps
    sizes = steps if grid.row_origin == grid.low else abs(steps)
    peaks = ops.Maximum()(ops.Reduce("max", (x.type.rank - 1,))(sizes), _SMALLEST_PEAK)
    quantize = ops.Quantize(grid.dtype, grid.low, grid.high, reciprocal=True)
    integers = quantize(steps, _row_steps(grid) / peaks, constant(grid.row_origin, "int32"))
    return _Encoded(integers, grid, peaks)


def _only_rounded(body: Expr, table: ScaleTable) -> set[Expr]:
    """The nodes that reach the outputs through roundings only, which hide a cheaper formula."""
    order = post_order(body)
    exact = {body}
    for node in reversed(order):
        point = point_of(node)
        if node in exact and not (point and point.owner not in table.float_layers):
            exact.update(node.args)
    return set(order) - exact


def _row_steps(grid: Grid) -> int:
    return grid.high - (grid.row_origin or 0)
