"""Choosing each tensor's grid by the error that it leaves in the layers that read it."""

from dataclasses import dataclass

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Var
from gq.quantization import ranges
from gq.quantization.config import QConfig
from gq.quantization.observers import Extremes, Levels, RowSample
from gq.quantization.table import Grid
from gq.quantization.tensors import Tensor
from gq.quantization.weights import float_weights

import os
K = lambda name, default: float(os.environ.get(name, default))

# By what factor a costlier form must lower the error to be chosen.
_GAIN_FOR_PADDING_VALUE = 2.0
_GAIN_FOR_ROW_SCALES = K("ROW", 2.5)
_GAIN_FOR_ROW_SCALES_IN_A_NORM = K("ROWN", 1.2)  # whose kernel already folds over the row
# A channel that seldom fired may be far stronger on other data.
_RARE_CHANNEL_SHARE = K("RARE", 0.5)
_SAMPLED_OUTPUTS = 64


class Statistics:
    """Everything that is observed of one tensor."""

    def __init__(self, tensor: Tensor, samples: int, config: QConfig) -> None:
        shape = tensor.scale_shape if config.channel_scales else ()
        self.shape, self.channels = shape, int(np.prod(shape))
        self.extremes = Extremes(samples, tensor.bounds[0] == 0)
        self.sample = RowSample(samples)
        is_image = isinstance(tensor.origin, Var) and self.channels <= 4
        self.levels = Levels() if is_image else None

    def update(self, values: np.ndarray) -> None:
        """Take in one sample, whose channel axes come last."""
        rows = values.reshape(-1, self.channels)
        for observer in (self.extremes, self.sample, self.levels):
            if observer:
                observer.update(rows)

    @property
    def is_finite(self) -> bool:
        """False too for values so large that they are masks, or for a tensor that was never seen."""
        return bool(self.extremes.count and (np.abs(self.extremes.peaks()) < 1e15).all())


def symmetric_grid(threshold: float, config: QConfig) -> Grid:
    """Relay's grid: `threshold` is one step past the largest integer."""
    limit = 2 ** (config.nbit_input - 1)
    scale = (threshold if threshold > 1e-30 else 1) / limit
    return Grid(scale, 0, _signed_dtype(config), 1 - limit, limit - 1)


def data_grid(tensor: Tensor, seen: Statistics, config: QConfig) -> Grid:
    """The grid of a tensor that convolutions or dense layers read, or that is only stored."""
    low, high = _range(tensor, seen, config)
    steps = 2**config.nbit_input - 1
    if config.dtype_input != "uint8" or config.integer_sections:
        return _centred(np.maximum(-low, high), seen.shape, config)
    if exact := ranges.lattice(seen.levels and seen.levels.values, steps):
        scale = (exact[1] - exact[0]) / steps
        if (exact[0] <= 0).all() and (exact[1] >= 0).all():
            return _grid(scale, np.round(-exact[0] / scale, 3), seen.shape, steps)
    if tensor.is_padded or tensor.bounds[0] == 0:
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    if low.any() and _is_padded_tensor_core_input(tensor):
        reach = np.maximum(-low, high)
        if np.square(2 * reach).sum() < _GAIN_FOR_PADDING_VALUE * np.square(high - low).sum():
            return _centred(reach, seen.shape, config)
    scale = _usable((high - low) / steps, np.maximum(-low, high) / steps)
    model = _ErrorModel.of(tensor, seen, config)
    static = model.best_static(scale) if model else scale
    grid = _grid(static, _zero_points(low, high, static, steps, tensor.is_padded), seen.shape, steps)
    if model and config.row_scales and all(isinstance(r.op, ops.Dense) for r in tensor.readers):
        per_row, error = model.best_per_row(high - low, tensor.bounds[0] == 0, seen.shape)
        in_norm = isinstance(tensor.source, Call) and isinstance(tensor.source.op, ops.LayerNorm)
        gain = _GAIN_FOR_ROW_SCALES_IN_A_NORM if in_norm else _GAIN_FOR_ROW_SCALES
        if K("V", 0): print(tensor.point.key, in_norm, np.round(10*np.log10(model.signal/np.array([model.static_error(scale), model.static_error(static), model.weight_error(static), error])),1))
        if error * gain < model.static_error(static):
            return per_row
    return grid


def factor_grids(
    tensors: list[Tensor], seen: list[Statistics], config: QConfig
) -> list[Grid]:
    """The grids of both operands of a matrix product."""
    limit = 2 ** (config.nbit_input - 1) - 1
    reaches = []
    for tensor, statistics in zip(tensors, seen, strict=True):
        low, high = _range(tensor, statistics, config)
        reach = np.maximum(-low, high)
        reaches.append(np.array(_usable(reach, reach).reshape(statistics.shape), ndmin=1))
    if _can_balance(*reaches):
        # Only the product of the two scales must be constant along the summed axis.
        products = reaches[0] * reaches[1]
        slack = np.sqrt(products.max(-1, keepdims=True) / products)
        reaches = [reach * slack for reach in reaches]
    else:
        reaches = [reach.max(-1, keepdims=True) for reach in reaches]
    grids = [Grid(_scalar_if_uniform(r / limit), 0, _signed_dtype(config), -limit, limit) for r in reaches]
    first = tensors[0]
    if config.dtype_input == "uint8" and not config.integer_sections:
        is_unsigned, steps = first.bounds[0] == 0, 2 * limit + 1
        is_computed = not first.point.axes and not isinstance(first.source, Constant)
        if config.row_scales and is_computed:
            grids[0] = Grid(1, 0, "uint8", 0, steps, 0) if is_unsigned else Grid(1, 0, "int8", -limit, limit, 0)
        elif is_unsigned:
            grids[0] = Grid(grids[0].scale * (limit / steps), 0, "uint8", 0, steps)
    return grids


def _can_balance(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.shape[-1] > 1 and a.shape[-2] == 1


def _range(tensor: Tensor, seen: Statistics, config: QConfig) -> tuple[np.ndarray, np.ndarray]:
    peaks, steps = seen.extremes.peaks(), 2**config.nbit_input - 1
    if isinstance(tensor.source, Constant):
        return -peaks[0, 0].astype(np.float64), peaks[0, 1].astype(np.float64)
    low, high = ranges.expected_range(seen.extremes, peaks, steps, tensor.bounds)
    is_rare = (peaks[-1] <= 0).all(0) & (low >= 0)
    if not is_rare.all():
        high = np.where(is_rare, np.maximum(high, _RARE_CHANNEL_SHARE * np.median(high[~is_rare])), high)
    if config.nbit_input < 8:
        return ranges.shrink_range(seen.sample.rows(), low, high, steps)
    return low, high


def _usable(scale: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """`scale` with a value for empty ranges, and none so fine that float32 cannot follow it."""
    scale = np.maximum(scale, magnitude / 1024)
    is_empty = scale < 1e-20
    return np.where(is_empty, 1e-6 if is_empty.all() else np.median(scale[~is_empty]), scale)


def _zero_points(
    low: np.ndarray, high: np.ndarray, scale: np.ndarray, steps: int, is_padded: bool
) -> np.ndarray:
    """Whole zero points that centre each range on its grid, but keep zero at the bottom."""
    if (low >= 0).all() and np.square(high).sum() < 1.1 * np.square(scale * steps).sum() and (high <= scale * (steps + 0.5)).all():
        return np.zeros(len(low))
    centred = np.rint(steps / 2 - (low + high) / 2 / scale)
    return np.clip(centred, 0, steps) if is_padded else centred


def _grid(scale: np.ndarray, zero_point: np.ndarray, shape: tuple[int, ...], steps: int) -> Grid:
    scale, zero_point = (_scalar_if_uniform(a.reshape(shape)) for a in (scale, zero_point))
    return Grid(scale, zero_point, "uint8", 0, steps)


def _centred(reach: np.ndarray, shape: tuple[int, ...], config: QConfig) -> Grid:
    limit = 2 ** (config.nbit_input - 1) - 1
    scale = _scalar_if_uniform(_usable(reach / limit, reach / limit).reshape(shape))
    return Grid(scale, 0, _signed_dtype(config), -limit - (not config.integer_sections), limit)


def _scalar_if_uniform(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.flat[0]) if (values == values.flat[0]).all() else values


def _signed_dtype(config: QConfig) -> str:
    return config.dtype_input.removeprefix("u")


def _is_padded_tensor_core_input(tensor: Tensor) -> bool:
    """Such a convolution is fastest when the hardware's zero fill can pad it."""
    return any(any(getattr(r.op, "padding", ())) and float_weights(r).shape[1] > 4 for r in tensor.readers)


@dataclass(frozen=True)
class _ErrorModel:
    """The squared error that a choice of channel scales leaves in the results of the readers.

    Rounding the data adds noise through the weights. Folding the scales into the weights moves
    their largest value, and so their step and their own rounding noise.
    """

    rows: np.ndarray
    peaks: np.ndarray  # [sampled output, channel]: the largest weight among the taps
    gains: np.ndarray  # [channel]: the mean over outputs of the sum of squared weights
    variances: np.ndarray  # [channel], times the taps
    activity: np.ndarray  # [channel]: the share of values that are not exactly zero
    steps: int
    weight_noise: float

    @classmethod
    def of(cls, tensor: Tensor, seen: Statistics, config: QConfig) -> "_ErrorModel | None":
        readers = tensor.readers
        if seen.channels == 1 or not readers or any(getattr(r.op, "groups", 1) > 1 for r in readers):
            return None
        rows = seen.sample.rows()
        peaks, gains, taps = [], [], []
        for weights in map(float_weights, readers):
            weights = weights.reshape(len(weights), seen.channels, -1)
            some = weights[:: -(-len(weights) // _SAMPLED_OUTPUTS)]
            peaks.append(np.abs(some).max(-1))
            gains.append(np.einsum("oct,oct->c", weights, weights) / len(weights))
            taps.append(weights.shape[-1])
        noise = (K("WN", 0.5) if config.compensate_rounding else 1) / (2 ** (config.nbit_weight - 1) - 1) ** 2
        gain = np.mean(gains, 0, np.float64)
        return cls(
            rows,
            np.concatenate(peaks).astype(np.float64),
            np.maximum(gain, 1e-6 * gain.mean() + 1e-60),
            rows.var(0, dtype=np.float64) * np.mean(taps),
            np.maximum((rows != 0).mean(0), 0.05),
            2**config.nbit_input - 1,
            noise,
        )

    @property
    def signal(self):
        return 12 * (self.gains * self.variances).sum()

    def weight_error(self, scale: np.ndarray) -> float:
        largest = np.square((self.peaks * scale).max(1)).mean()
        return self.weight_noise * largest * (self.variances / scale**2).sum()

    def static_error(self, scale: np.ndarray) -> float:
        return (self.gains * self.activity * scale**2).sum() + self.weight_error(scale)

    def best_static(self, finest: np.ndarray) -> np.ndarray:
        """Widen the channels that matter least, which spares the weights their precision."""
        typical = np.sqrt((self.gains * finest**2).mean() / self.gains)
        floors = (np.minimum(share * typical, finest.max()) for share in (0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5))
        return min((np.maximum(finest, floor) for floor in floors), key=self.static_error)

    def best_per_row(
        self, widths: np.ndarray, is_non_negative: bool, shape: tuple[int, ...]
    ) -> tuple[Grid, float]:
        """The best smoothing between data and weights for scales that are found at run time."""
        centre = np.zeros(len(widths)) if is_non_negative else self.rows.mean(0, dtype=np.float64)
        sizes = np.abs(self.rows - centre.astype(np.float32))
        origin = 0 if is_non_negative else (self.steps + 1) // 2
        spread = np.sqrt(_usable(widths, widths) * _usable(np.sqrt(self.variances), widths / 20))

        def error(scale: np.ndarray) -> float:
            peaks = (sizes * (1 / scale).astype(np.float32)).max(1).astype(np.float64)
            step = np.square(peaks / (self.steps - origin)).mean()
            return step * (self.gains * self.activity * scale**2).sum() + self.weight_error(scale)

        candidates = (spread**power / self.gains ** ((1 - power) / 2) for power in (0.35, 0.5, 0.65, 0.8))
        scale = min((scale / np.median(scale) for scale in candidates), key=error)
        zero_point = _scalar_if_uniform((-centre / scale).reshape(shape))
        low = 0 if is_non_negative else 1
        return Grid(scale.reshape(shape), zero_point, "uint8", low, self.steps, origin), error(scale)
