"""One matrix layer in integers: its operands, its sums, and the way back to real values."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from gq import ops
from gq.errors import QuantizationError
from gq.ir import Call, Constant, Expr, dims
from gq.quantization.config import QConfig
from gq.quantization.points import channel_axis, is_pointwise, unmarked
from gq.quantization.preparation import LONGEST_SUM
from gq.quantization.scaled import Encode, Sum, compact, constant
from gq.quantization.table import Grid, Weights
from gq.quantization.weights import sum_per_output

# Keeps the stretch of an all-zero row finite.
_SMALLEST_PEAK = 1e-20
_ACCUMULATORS = ["int16", "int32", "int64"]


@dataclass(frozen=True)
class Encoded:
    """A tensor on its grid, with the peak of each row if the grid is per row."""

    integers: Expr
    grid: Grid
    peaks: Expr | None = None

    def real_value(self) -> Expr:
        grid = self.grid
        offset = -grid.zero_point.astype(np.float64) * grid.scale
        return Sum.single(self.integers, grid.scale, grid.reach, offset).node()


@dataclass(frozen=True)
class Readout:
    """A layer's result is `(sums - origin) * peaks * scale + offset`; peaks are 1 if static."""

    scale: np.ndarray
    offset: np.ndarray
    origin: np.ndarray

    def real_value(self, sums: Expr, peaks: Expr | None, reach: int) -> Expr:
        if peaks is None:
            return Sum.single(sums, self.scale, reach, self.offset).node()
        rows = ops.Dequantize()(sums, peaks, constant(self.origin, "int32"))
        return Sum.single(rows, self.scale, reach, self.offset).node()


def encode(x: Expr, grid: Grid, row_axis: int, has_other_readers: bool = True) -> Encoded:
    factor, zero_point = compact(1 / grid.scale.astype(np.float64)), compact(grid.zero_point)
    if grid.row_origin is None:
        return Encoded(Encode(factor, zero_point, grid.dtype, grid.low, grid.high)(x), grid)
    steps = _affine(x, factor, zero_point)
    quantize = ops.Quantize(grid.dtype, grid.low, grid.high, reciprocal=True)
    origin = constant(grid.row_origin, "int32")
    if not has_other_readers and (factors := _softmax_factors(steps, row_axis)):
        return Encoded(quantize(factors[0], np.float32(_row_steps(grid)), origin), grid, factors[1])
    if isinstance(x, Call) and isinstance(x.op, ops.LayerNorm) and not has_other_readers:
        operand, gamma, beta = x.args
        steps = x.op(
            operand, _affine(gamma, factor, np.zeros(())), _affine(beta, factor, zero_point)
        )
    peaks: Expr = ops.Reduce("max", (row_axis,))(steps)
    if grid.row_origin != grid.low:
        peaks = ops.Maximum()(peaks, -ops.Reduce("min", (row_axis,))(steps))
    peaks = ops.Maximum()(peaks, _SMALLEST_PEAK)
    return Encoded(quantize(steps, _row_steps(grid) / peaks, origin), grid, peaks)


def _softmax_factors(x: Expr, axis: int) -> tuple[Expr, Expr] | None:
    """A softmax knows its rows' peaks, which spares a walk along them."""
    match x:
        case Call(ops.Softmax() as op, (scores,)) if op.axis == axis:
            return op.factors(scores)
        case Call(ops.Maximum(), (Constant(floor), rows)) if not floor.any():  # turns NaN into 0
            factors = _softmax_factors(rows, axis) if rows.shape == x.shape else None
            return factors and (factors[0], ops.Maximum()(0, factors[1]))
    return None


def weighted_layer(
    layer: Call, data: Encoded, weights: Weights, config: QConfig
) -> tuple[Expr, Readout]:
    """A convolution or dense layer, whose weights hold the scales and zero points of its data."""
    grid, axis = data.grid, channel_axis(layer)
    if grid.is_per_row and not is_pointwise(layer):
        raise QuantizationError(f"{layer.name!r} has a window, so it cannot take scales per row")
    channels = dims.resolve(layer.args[1].shape[1], {}) * getattr(layer.op, "groups", 1)
    zero_points = np.broadcast_to(grid.zero_point.ravel(), channels)
    operands = [data.integers, Constant(weights.integers, unmarked(layer.args[1]).name)]
    fill = np.rint(zero_points)
    if any(getattr(layer.op, "padding", ())) and fill.any():
        if fill.min() < grid.low or fill.max() > grid.high:
            raise QuantizationError(f"{layer.name!r} pads, so the range of its data must hold zero")
        operands.append(constant(fill, grid.dtype))
    sizes = np.abs(weights.integers.reshape(len(weights.integers), -1))
    reach = int(sizes.sum(1, dtype=np.int64).max()) * grid.reach
    offset = weights.correction - weights.steps * sum_per_output(
        layer, weights.integers, zero_points
    )
    origin = sum_per_output(layer, weights.integers, np.full(channels, grid.row_origin or 0))
    shape = (-1,) + (1,) * (layer.type.rank - 1 - axis)
    parts = weights.steps / _row_steps(grid), offset, origin
    readout = Readout(*(compact(part.reshape(shape)) for part in parts))
    return readout.real_value(_sums(layer, operands, reach, config), data.peaks, reach), readout


def product_layer(layer: Call, a: Encoded, b: Encoded, config: QConfig) -> tuple[Expr, Readout]:
    """A product of two quantized tensors."""
    left, right = (np.array(side.grid.scale, np.float64, ndmin=layer.type.rank) for side in (a, b))
    scale = left[..., :, None, :] * right[..., None, :, :]
    is_centred = not any(side.grid.zero_point.any() or side.grid.row_origin for side in (a, b))
    if not is_centred or b.grid.is_per_row or not np.allclose(scale, scale[..., :1], 1e-5, 0):
        raise QuantizationError(
            f"the operands of {layer.name!r} take no zero points, only the first may be per row, "
            "and the product of their scales must be the same along the axis that is summed"
        )
    length = layer.args[0].shape[-1]
    reach = a.grid.reach * b.grid.reach * (length if isinstance(length, int) else LONGEST_SUM)
    readout = Readout(compact(scale.mean(-1) / _row_steps(a.grid)), compact(0), compact(0))
    sums = _sums(layer, [a.integers, b.integers], reach, config)
    return readout.real_value(sums, a.peaks, reach), readout


def _sums(layer: Call, operands: list[Expr], reach: int, config: QConfig) -> Expr:
    """The integer layer, in the accumulator that was asked for or the next that cannot overflow."""
    allowed = _ACCUMULATORS[_ACCUMULATORS.index(config.dtype_activation) :]
    dtype = next(dtype for dtype in allowed if reach <= np.iinfo(dtype).max)
    assert isinstance(layer.op, ops.MatrixOp)
    return Call(dataclasses.replace(layer.op, out_dtype=dtype), operands, layer.name)


def _affine(x: Expr, factor: np.ndarray, addend: np.ndarray) -> Expr:
    scaled = x if (factor == 1).all() else x * constant(factor, "float32")
    return scaled + constant(addend, "float32") if addend.any() else scaled


def _row_steps(grid: Grid) -> int:
    """How many steps a row's peak lies from the origin."""
    return 1 if grid.row_origin is None else grid.high - grid.row_origin
