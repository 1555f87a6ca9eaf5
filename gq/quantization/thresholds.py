"""Relay's calibration modes, which give one symmetric threshold a tensor.

Both need a first pass over the samples, for the largest magnitude or the number of values.
"""

import numpy as np

_PERCENTILE = 0.99999
_BINS = 8001
_SMOOTHING = 1e-4


class Extent:
    """How many values a tensor has taken, and their largest magnitude."""

    def __init__(self) -> None:
        self.count = 0
        self.largest = np.float32(0)

    def update(self, values: np.ndarray) -> None:
        self.count += values.size
        self.largest = np.maximum(self.largest, np.abs(values).max())


class Percentile:
    """The exact 99.999th percentile of the magnitudes, from just those above it."""

    def __init__(self, extent: Extent, bits: int) -> None:
        self._kept = extent.count - int(_PERCENTILE * extent.count)
        self._largest = np.zeros(self._kept, np.float32)

    def update(self, values: np.ndarray) -> None:
        sizes = np.abs(values).ravel()
        pooled = np.concatenate([self._largest, sizes[sizes > self._largest[0]]])
        self._largest = np.partition(pooled, -self._kept)[-self._kept :].copy()

    def threshold(self) -> float:
        return float(self._largest[0])


class Divergence:
    """The threshold whose coarse histogram is nearest to the fine one, in KL divergence."""

    def __init__(self, extent: Extent, bits: int) -> None:
        self._largest = float(extent.largest)
        self._levels = min(2**bits - 1, _BINS)
        self._counts = np.zeros(_BINS, np.int64)

    def update(self, values: np.ndarray) -> None:
        if self._largest > 1e-30:
            span = np.float64(-self._largest), np.float64(self._largest)
            self._counts += np.histogram(values, _BINS, span)[0]

    def threshold(self) -> float:
        if not self._counts.any():
            return 0
        half_widths = range(self._levels // 2, _BINS // 2 + 1)
        return (2 * min(half_widths, key=self._score) + 1) / _BINS * self._largest

    def _score(self, half_width: int) -> float:
        start, stop = _BINS // 2 - half_width, _BINS // 2 + half_width + 1
        window = self._counts[start:stop].astype(np.float64)
        fine = window.copy()
        fine[0] += self._counts[:start].sum()
        fine[-1] += self._counts[stop:].sum()
        window[0] = 0
        starts = np.arange(self._levels) * (len(window) // self._levels)
        occupied = np.add.reduceat(window > 0, starts, dtype=np.int64)
        means = np.add.reduceat(window, starts) / np.maximum(occupied, 1)
        coarse = np.repeat(means, np.diff(starts, append=len(window))) * (fine > 0)
        if not coarse.any():
            return np.inf
        p, q = _smoothed(fine), _smoothed(coarse)
        return float(p @ np.log(p / q)) if min(p.min(), q.min()) > 0 else np.inf


def _smoothed(counts: np.ndarray) -> np.ndarray:
    filled = np.count_nonzero(counts)
    taken = _SMOOTHING * (len(counts) - filled) / filled
    return np.where(counts > 0, counts - taken, _SMOOTHING) / counts.sum()
