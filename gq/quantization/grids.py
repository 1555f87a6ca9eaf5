"""Choosing each tensor's grid by the error that it leaves in the layers that read it."""

import numpy as np

from gq import ops
from gq.ir import Call, Constant
from gq.quantization import ranges
from gq.quantization.config import QConfig
from gq.quantization.noise import BEST_DB
from gq.quantization.observers import Statistics
from gq.quantization.ranges import Range
from gq.quantization.sensitivity import Sensitivity, rounded_share
from gq.quantization.table import Grid
from gq.quantization.tensors import Tensor
from gq.quantization.weights import float_weights

# By what factor a costlier form must lower the error to be chosen.
_GAIN_FOR_A_COSTLIER_FORM = 2.0
# Run-time scales cost a kernel and a float tensor, so a layer that reaches this does without.
_ENOUGH_DB = 25
# For one row a sample they cost little, and there are few values to tell the range by.
_ENOUGH_DB_OF_A_VECTOR = 30
_NEAR_THE_FLOOR = 0.15


def symmetric_grid(threshold: float, config: QConfig) -> Grid:
    """Relay's grid: `threshold` is one step past the largest integer."""
    limit = 2 ** (config.nbit_input - 1)
    scale = (threshold if threshold > 1e-30 else 1) / limit
    return Grid(scale, 0, _signed_dtype(config), 1 - limit, limit - 1)


def data_grid(tensor: Tensor, seen: Statistics, config: QConfig) -> Grid:
    """The grid of a tensor that convolutions or dense layers read, or that is only stored."""
    rows, steps = seen.sample.rows(), 2**config.nbit_input - 1
    mixes_channels = {getattr(layer.op, "groups", 1) for layer in tensor.readers} == {1}
    model = Sensitivity(tensor, rows, config) if mixes_channels and seen.channels > 1 else None
    span = _find_range(tensor, seen, model.gains if model else None, config)
    if not config.has_zero_points:
        return _centred_grid(span, seen.shape, config)
    if exact := _lossless_grid(seen, steps):
        return exact
    if tensor.is_padded or tensor.bounds[0] == 0:
        span = Range(np.minimum(span.low, 0), np.maximum(span.high, 0), span.clipping)
    if _pads_on_tensor_cores(tensor) and not _zero_points_pay(span):
        return _centred_grid(span, seen.shape, config)
    finest = _usable(span.width / steps, span.reach / steps)
    scale = model.best_static(finest) if model else finest
    if model and config.row_scales and tensor.takes_row_scales:
        grid, error = _per_row_grid(model, span, seen, steps)
        static_error = model.error(scale) + span.clipping
        if _row_scales_pay(tensor, model.signal, static_error, error, _enough_db(seen, config)):
            return grid
    # Room to spare goes to each side of zero in proportion, so zero stays at an end if it was.
    share_below = np.clip(-span.low / np.maximum(span.width, 1e-30), 0, 1)
    zero_point = np.rint(share_below * (steps - span.width / scale) - span.low / scale)
    return Grid(_shaped(scale, seen.shape), _shaped(zero_point, seen.shape), "uint8", 0, steps)


def factor_grids(tensors: list[Tensor], seen: list[Statistics], config: QConfig) -> list[Grid]:
    """The grids of both operands of a matrix product."""
    reaches = []
    for tensor, statistics in zip(tensors, seen, strict=True):
        span = _find_range(tensor, statistics, None, config)
        reaches.append(_usable(span.reach, span.reach).reshape(statistics.shape or 1))
    a, b = reaches
    if a.shape == b.shape and a.shape[-2:-1] == (1,):
        # Only the product of the two scales must be constant along the summed axis.
        slack = np.sqrt((a * b).max(-1, keepdims=True) / (a * b))
        reaches = [a * slack, b * slack]
    else:
        reaches = [reach.max(-1, keepdims=True) for reach in reaches]
    limit, dtype = 2 ** (config.nbit_input - 1) - 1, _signed_dtype(config)
    first, second = (Grid(_shaped(r / limit, r.shape), 0, dtype, -limit, limit) for r in reaches)
    if not config.has_zero_points:
        return [first, second]
    low, high = -limit, limit
    if tensors[0].bounds[0] == 0:
        dtype, low, high = "uint8", 0, 2 * limit + 1
    # What a softmax or the like computes has no channels of its own, and its rows differ widely.
    if config.row_scales and not tensors[0].point.axes:
        return [Grid(1, 0, dtype, low, high, row_origin=0), second]
    return [Grid(first.scale * (limit / high), 0, dtype, low, high), second]


def _per_row_grid(
    model: Sensitivity, span: Range, seen: Statistics, steps: int
) -> tuple[Grid, float]:
    """The best grid with run-time scales, and its error."""
    widths, mean = _usable(span.width, span.reach), seen.sample.rows().mean(0, dtype=np.float64)
    forms = [(mean, (steps + 1) // 2)]
    if np.linalg.norm(mean - span.low) < _NEAR_THE_FLOOR * np.linalg.norm(widths):
        forms.append((span.low, 0))  # as after ReLU or GELU: rows grow from a floor that holds
    trials = []
    for centre, origin in forms:
        smoothing, error = model.best_per_row(widths, centre, steps - origin)
        parts = _shaped(smoothing, seen.shape), _shaped(-centre / smoothing, seen.shape)
        trials.append((Grid(*parts, "uint8", min(origin, 1), steps, origin), error))
    return min(trials, key=lambda trial: trial[1])


def _enough_db(seen: Statistics, config: QConfig) -> float:
    if config.row_scales_below is not None:
        return min(config.row_scales_below, BEST_DB)
    is_vector = seen.extremes.rows <= seen.extremes.count
    return _ENOUGH_DB_OF_A_VECTOR if is_vector else _ENOUGH_DB


def _row_scales_pay(
    tensor: Tensor, signal: float, static_error: float, per_row_error: float, enough_db: float
) -> bool:
    if isinstance(tensor.source, Call) and isinstance(tensor.source.op, ops.LayerNorm):
        return per_row_error < static_error  # its kernel folds over the row anyway
    is_noisy = static_error * 10 ** (enough_db / 10) > signal
    return is_noisy and per_row_error * _GAIN_FOR_A_COSTLIER_FORM < static_error


def _zero_points_pay(span: Range) -> bool:
    error_ratio = np.square(2 * span.reach).sum() / (np.square(span.width).sum() + 1e-60)
    return not span.low.any() or error_ratio > _GAIN_FOR_A_COSTLIER_FORM


def _find_range(
    tensor: Tensor, seen: Statistics, gains: np.ndarray | None, config: QConfig
) -> Range:
    peaks, steps = seen.extremes.peaks(), 2**config.nbit_input - 1
    if isinstance(tensor.source, Constant):
        return Range(-peaks[0, 0], peaks[0, 1])
    if gains is None:  # so each channel's error counts relative to its own size
        sizes = peaks[0].max(0)
        typical = np.median(_usable(sizes, sizes))
        is_rare = (peaks[-1] <= 0).all(0)
        gains = 1 / np.square(np.where(is_rare, np.maximum(sizes, typical), _usable(sizes, sizes)))
    rows = seen.sample.rows()
    span = ranges.expected_range(seen.extremes, steps, tensor.bounds, gains, rounded_share(rows))
    if config.nbit_input < 8:
        return Range(*ranges.shrink_range(rows, span.low, span.high, steps))
    return span


def _lossless_grid(seen: Statistics, steps: int) -> Grid | None:
    ends = ranges.lattice(seen.levels.values, steps) if seen.levels else None
    if ends is None or (ends[0] > 0).any() or (ends[1] < 0).any():
        return None
    scale = (ends[1] - ends[0]) / steps
    zero_point = np.round(-ends[0] / scale, 3)
    return Grid(_shaped(scale, seen.shape), _shaped(zero_point, seen.shape), "uint8", 0, steps)


def _centred_grid(span: Range, shape: tuple[int, ...], config: QConfig) -> Grid:
    limit = 2 ** (config.nbit_input - 1) - 1
    scale = span.reach / limit
    # A clip to the dtype's whole range is free.
    low = -limit if config.integer_sections else -limit - 1
    return Grid(_shaped(_usable(scale, scale), shape), 0, _signed_dtype(config), low, limit)


def _usable(scale: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """`scale` with a value for empty ranges, and none so fine that float32 cannot follow it."""
    scale = np.maximum(scale, magnitude / 1024)
    is_empty = scale < 1e-20
    return np.where(is_empty, 1e-6 if is_empty.all() else np.median(scale[~is_empty]), scale)


def _shaped(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(values.flat[0]) if (values == values.flat[0]).all() else values.reshape(shape)


def _signed_dtype(config: QConfig) -> str:
    return config.dtype_input.removeprefix("u")


def _pads_on_tensor_cores(tensor: Tensor) -> bool:
    """Such a convolution is fastest when the hardware's zero fill can pad it."""
    padded = (layer for layer in tensor.readers if any(getattr(layer.op, "padding", ())))
    return any(float_weights(layer).shape[1] > 4 for layer in padded)
