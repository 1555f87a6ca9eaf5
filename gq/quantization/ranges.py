"""From a tensor's extremes to the range that minimises its expected error."""

import math
from dataclasses import dataclass

import numpy as np

from gq.quantization.observers import ENOUGH_SAMPLES, Extremes

# The error of a clipped peak does not average out in later layers, as that of rounding does.
_HARM_OF_CLIPPING = 3
# About how many values near a peak are clipped with it, for the first guess at a range.
_CLIPPED_TOGETHER = 10
# The tail models on trial: how much heavier than exponential, how far a channel is taken to be
# like the average one, and how far past the whole tensor's extremes it may reach.
_STRETCHES = np.reshape([1, 1.4, 2, 2.8, 4], (-1, 1, 1))
_LIKENESSES = np.reshape([0.5, 1, 1.5], (-1, 1, 1, 1))
_HEADROOMS = np.reshape([0.05, 0.25, 0.6, 1.5], (-1, 1))
_SHRINKS = np.geomspace(1, 0.1, 16)


@dataclass(frozen=True)
class Range:
    """The ends of each channel's range, and the squared error that clipping to them will add."""

    low: np.ndarray
    high: np.ndarray
    clipping: float = 0

    @property
    def width(self) -> np.ndarray:
        return self.high - self.low

    @property
    def reach(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)


def expected_range(
    extremes: Extremes,
    steps: int,
    bounds: tuple[float, float],
    gains: np.ndarray,
    activity: np.ndarray,
) -> Range:
    """The range with the least error on unseen samples, for a grid of `steps` steps.

    A channel's error counts `gains` times, and only its share `activity` of values is rounded.
    Each tail model is fitted without a channel's most extreme sample, and scored on that sample.
    """
    peaks, overall = extremes.peaks(), extremes.overall_peaks()
    second = min(len(peaks) - 1, 1)
    width = np.maximum(peaks[0].sum(0), 1e-30)
    # A peak has neighbours that are nearly as high, and more of them in a larger sample.
    cost = _HARM_OF_CLIPPING * math.sqrt(extremes.rows / extremes.count) / extremes.rows
    doubt = max(1 - extremes.samples / ENOUGH_SAMPLES, 0) ** 2
    # The fewer the rows, the likelier it is by chance that the two highest peaks are close.
    headrooms = np.maximum(_HEADROOMS, 4 / math.sqrt(extremes.rows))
    ends, clipping = [], 0.0
    for side, limit in enumerate((-bounds[0], bounds[1])):
        tail = peaks[:, side]
        odds = 12 * steps**2 * _CLIPPED_TOGETHER / (extremes.rows * width)
        trials = _tail_ends(tail[second:], _caps(overall[second, side], headrooms), odds, gains)
        trials = np.minimum(trials, limit)
        clipped = np.square(np.maximum(tail[0] - trials, 0)) @ gains * cost
        rounded = np.square(trials + peaks[0, 1 - side]) @ (gains * activity) / (12 * steps**2)
        best = np.argmin(clipped + rounded)
        end = _tail_ends(tail, _caps(overall[0, side], headrooms), odds, gains)[best]
        ends.append(np.minimum(end + doubt * (end.max() - end), limit))
        clipping += clipped[best]
    return Range(-ends[0], np.maximum(ends[1], -ends[0]), clipping)


def _caps(widest: float, headrooms: np.ndarray) -> np.ndarray:
    """Ends past the whole tensor's peak. Data that has kept one sign is taken to keep it."""
    return widest * (1 + headrooms if widest > 0 else np.maximum(1 - headrooms, 0))


def _tail_ends(
    tail: np.ndarray, caps: np.ndarray, odds: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """`[model, channel]`: where more range would add more rounding than it saves clipping.

    `tail` holds each channel's highest per-sample peaks, which are taken to fall off exponentially.
    """
    edge, count = tail[-1], len(tail) - 1
    decay = (tail[:-1] - edge).sum(0) / max(count, 1)
    sizes = np.sqrt(gains)
    average = (decay * sizes).mean() / sizes
    blended = np.maximum(decay, _LIKENESSES * average)
    ends = edge + _STRETCHES * blended * np.log(np.clip(count * blended * odds, math.e, 1e6))
    return np.minimum(ends, caps).reshape(-1, len(edge))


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
        rounded = np.rint((np.clip(rows, start, end) - start) / step) * step + start
        return np.square(rounded - rows).sum()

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
