"""From a tensor's extremes to the range that minimises its expected error."""

import numpy as np

from gq.quantization.observers import Extremes

# A clipped peak spoils its neighbours too, and its error does not average out as rounding does.
_HARM_OF_CLIPPING = 10
# How far past the whole tensor's extremes the range of one channel may reach.
_HEADROOM = 1.15
_SHRINKS = np.geomspace(1, 0.1, 16)


def expected_range(
    extremes: Extremes, peaks: np.ndarray, steps: int, bounds: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's lowest and highest value, for a grid of `steps` steps.

    Past its last few `peaks`, a channel's per-sample extremes are taken to fall off exponentially.
    The range ends where a wider one would add more rounding error than it saves clipping error.
    """
    peaks = peaks.astype(np.float64)
    count = len(peaks) - 1
    edge = peaks[-1]
    decay = (peaks[:-1] - edge).sum(0) / max(count, 1)
    width = np.maximum(peaks[0].sum(0), 1e-30)
    odds = 12 * steps**2 * _HARM_OF_CLIPPING * count * decay / (extremes.rows * width)
    ends = edge + decay * np.log(np.maximum(odds, 1))
    widest = peaks[0].max(-1, keepdims=True)
    ends = np.minimum(ends, widest + (_HEADROOM - 1) * np.abs(widest))
    # Data that has kept one sign is taken to keep it.
    ends = np.where(widest <= 0, np.minimum(ends, 0), ends)
    return np.clip(-ends[0], *bounds), np.clip(ends[1], *bounds)


def shrink_range(
    rows: np.ndarray, low: np.ndarray, high: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """A narrow grid does best by clipping more than the tail, so try that on sampled `rows`."""
    centre = np.where(low == 0, 0, np.clip(rows.mean(0), low, high))

    def shrunk(share: float) -> tuple[np.ndarray, np.ndarray]:
        return centre + (low - centre) * share, centre + (high - centre) * share

    def error(share: float) -> float:
        start, end = shrunk(share)
        step = np.maximum(end - start, 1e-30) / steps
        return np.square(np.rint((np.clip(rows, start, end) - start) / step) * step + start - rows).sum()

    return shrunk(min(_SHRINKS, key=error))


def lattice(levels: list[np.ndarray] | None, steps: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The range on which evenly spaced values, such as normalised pixels, lose nothing."""
    if not levels or min(map(len, levels)) <= steps // 2:
        return None
    lows, highs = [], []
    for values in (channel.astype(np.float64) for channel in levels):
        span = values[-1] - values[0]
        count = round(span / np.median(np.diff(values)))
        positions = (values - values[0]) * count / span
        if count > steps or np.abs(positions - np.rint(positions)).max() > 0.01:
            return None
        step = span / count
        spare_below = (steps - count) // 2 if values[0] else 0
        lows.append(values[0] - spare_below * step)
        highs.append(lows[-1] + steps * step)
    return np.array(lows), np.array(highs)
