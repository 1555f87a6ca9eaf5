"""Scales and rounding of weights."""

import numpy as np

from gq.ir import Call, Constant
from gq.quantization.config import QConfig
from gq.quantization.moments import Moments
from gq.quantization.points import unmarked
from gq.quantization.table import Grid, Weights

_PANEL = 32
# The shares of a channel's largest weight that are tried as the end of a narrow range.
_CLIPS = np.linspace(1, 0.4, 13, dtype=np.float32)


def float_weights(layer: Call) -> np.ndarray:
    weights = unmarked(layer.args[1])
    assert isinstance(weights, Constant)
    return weights.data


def weights_for(layer: Call, grid: Grid, fitted: Weights | None, config: QConfig) -> Weights:
    """`fitted`, if it was fitted to this layer and to data on `grid`; else nearest rounding."""
    if (
        fitted is not None
        and np.array_equal(fitted.data_scale, grid.scale)
        and fitted.integers.shape == layer.args[1].shape
        and fitted.integers.dtype == config.dtype_weight
        and max(-int(fitted.integers.min()), fitted.integers.max()) <= _largest_integer(config)
    ):
        return fitted
    return fit_weights(layer, grid, None, config)


def fit_weights(layer: Call, grid: Grid, moments: Moments | None, config: QConfig) -> Weights:
    """The layer's weights as integers, with the per-channel scales of its data folded in."""
    weights = float_weights(layer)
    unit = grid.scale.max()
    channels = weights.shape[1] * getattr(layer.op, "groups", 1)
    relative = np.broadcast_to(grid.scale.ravel() / unit, channels)
    folded = (_grouped(layer, weights) * _along_inputs(layer, relative)).reshape(len(weights), -1)
    steps, limit = _choose_steps(folded, grid, config), _largest_integer(config)
    folded *= (1 / steps.astype(np.float64)).astype(np.float32)[:, None]
    exact = folded.reshape(weights.shape)
    if moments and config.compensate_rounding:
        integers = _round_with_feedback(exact, moments, relative, limit)
    else:
        nearest = np.trunc(exact + np.copysign(0.5, exact, dtype=np.float64))
        integers = np.clip(nearest if config.ties_away else np.rint(exact), -limit, limit)
    integers = integers.astype(config.dtype_weight)
    correction = np.zeros(len(weights), np.float32)
    if moments and config.bias_correction:
        correction = steps * _mean_sums(exact - integers, moments, relative)
    return Weights(integers, steps.astype(np.float64) * unit, correction, grid.scale)


def sum_per_output(layer: Call, integers: np.ndarray, channel_values: np.ndarray) -> np.ndarray:
    """The layer's sums for data that holds one value a channel."""
    if not channel_values.any():
        return np.zeros(len(integers))
    totals = _grouped(layer, integers).sum(-1, dtype=np.float64)
    return (totals @ channel_values.reshape(len(totals), -1, 1).astype(np.float64)).ravel()


def _largest_integer(config: QConfig) -> int:
    return 2 ** (config.nbit_weight - 1) - 1


def _grouped(layer: Call, weights: np.ndarray) -> np.ndarray:
    """`[group, output, channel, tap]`."""
    groups = getattr(layer.op, "groups", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def _along_inputs(layer: Call, channel_values: np.ndarray) -> np.ndarray:
    return channel_values.reshape(getattr(layer.op, "groups", 1), 1, -1, 1)


def _choose_steps(rows: np.ndarray, grid: Grid, config: QConfig) -> np.ndarray:
    """The scale of each output channel."""
    limit = _largest_integer(config)
    peaks = np.maximum(rows.max(1), -rows.min(1))
    if config.weight_scale == "channel":
        steps = peaks / limit * (_best_clips(rows, peaks, limit) if limit < 127 else 1)
        # A dead channel's sum is zero at any scale, and its bias never takes this one.
        steps = np.where(steps > 1e-30, steps, np.float32(1e-30))
    else:
        threshold = peaks.max() if peaks.max() > 1e-30 else 1
        if config.weight_scale == "power2":
            threshold = 2.0 ** np.ceil(np.log2(np.float64(threshold)))
        steps = np.full(len(rows), threshold / (limit + 1), np.float32)
    budget = (2**31 - 1) // grid.reach
    if rows.shape[1] * limit > budget > 2 * rows.shape[1] and grid.reach * limit < 2**15:
        # Coarser weights, so that even the worst data cannot overflow int32.
        steps = np.maximum(steps, np.abs(rows).sum(1) / (budget - rows.shape[1]))
    return steps.astype(np.float32)


def _best_clips(rows: np.ndarray, peaks: np.ndarray, limit: int) -> np.ndarray:
    unit = rows / np.maximum(peaks, 1e-30)[:, None] * limit
    errors = [
        np.square(np.clip(np.rint(unit / clip), -limit, limit) * clip - unit).sum(1)
        for clip in _CLIPS
    ]
    return _CLIPS[np.argmin(errors, 0)]


def _mean_sums(weights: np.ndarray, moments: Moments, relative: np.ndarray) -> np.ndarray:
    """Each output channel's mean, for weights that have the `relative` scales folded in."""
    blocking, mean = moments.blocking, moments.mean()
    sums = (mean / blocking.per_product(relative, mean.shape[1]))[:, None] @ blocking.split(weights)
    return sums.reshape(blocking.groups, blocking.blocks, -1).sum(1).ravel()


def _round_with_feedback(
    weights: np.ndarray, moments: Moments, relative: np.ndarray, limit: int
) -> np.ndarray:
    """Round one input's weights after another, each making up for the errors so far.

    This is GPTQ (Frantar et al., 2023), in the form that needs one Cholesky factor and no inverse.
    """
    blocking = moments.blocking
    order, feedback = _feedback(moments, relative)
    each_block = np.arange(len(order))[:, None]
    # A row holds exact weights until it is rounded, and their errors from then on.
    errors = blocking.split(weights)[each_block, order]
    integers = np.empty(errors.shape, np.int16)
    length = errors.shape[1]
    for start in range(0, length, _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = errors[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        for row in range(start, min(start + _PANEL, length)):
            rounded = (feedback[:, row, None, start:row] @ errors[:, start:row])[:, 0]
            rounded += wanted[:, row - start]
            np.rint(rounded, out=rounded)
            np.maximum(np.minimum(rounded, limit, out=rounded), -limit, out=rounded)
            integers[:, row] = rounded
            errors[:, row] -= rounded
    return blocking.join(integers[each_block, np.argsort(order)], weights.shape)


def _feedback(moments: Moments, relative: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of rounding, and how much of each earlier error each input takes on."""
    covariance = moments.covariance()
    length = covariance.shape[-1]
    scales = moments.blocking.per_product(relative, length)
    covariance /= scales[:, :, None]
    covariance /= scales[:, None, :]
    variances = np.einsum("bii->bi", covariance)
    # Correlations from few patches are mostly chance, so they are shrunk toward zero.
    # The floor keeps errors from being piled on inputs that merely happened to be quiet.
    scarcity, sizes = length / moments.count, np.abs(variances)
    floor = (0.03 + 0.3 * scarcity) * sizes.mean(1, keepdims=True) + 1e-30
    variances[...] = sizes * (1 + scarcity) + floor
    ascending = np.argsort(variances, kind="stable")
    each_block = np.arange(len(ascending))[:, None]
    covariance = covariance[each_block, ascending].mT[each_block, ascending]
    factor = np.linalg.cholesky(covariance)
    factor = factor / np.einsum("bii->bi", factor)[:, None, :]
    return ascending[:, ::-1], np.ascontiguousarray(factor.mT[:, ::-1, ::-1])
