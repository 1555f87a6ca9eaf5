"""Statistics of a tensor, gathered from a stream of samples in bounded memory.

Each observer is updated with one sample at a time, as rows whose columns are the channels.
"""

import math

import numpy as np

from gq.quantization.config import QConfig
from gq.quantization.noise import LARGEST_VALUE
from gq.quantization.tensors import Tensor

# How many of the most extreme samples of each channel describe its tail.
_TAIL = 8
# Fewer samples than this say too little about single channels.
ENOUGH_SAMPLES = 16
_LEAST_OBSERVATIONS = 64
_SAMPLED_ROWS = 512
_MOST_COLOURS = 4


class Statistics:
    """Everything that is observed of one tensor."""

    def __init__(self, tensor: Tensor, samples: int, batches: int, config: QConfig) -> None:
        shape = tensor.scale_shape if config.channel_scales else ()
        self.shape, self.channels = shape, int(np.prod(shape))
        self.extremes = Extremes(samples, batches, tensor.bounds[0] == 0)
        self.sample = RowSample(batches)
        self.levels = Levels() if self.channels <= _MOST_COLOURS else None

    def update(self, values: np.ndarray) -> None:
        """Take in one sample, whose channel axes come last."""
        rows = values.reshape(-1, self.channels)
        for observer in (self.extremes, self.sample, self.levels):
            if observer:
                observer.update(rows)

    @property
    def is_finite(self) -> bool:
        """False too for values so large that they are masks, and if none were seen."""
        return bool(self.extremes.count and (np.abs(self.extremes.peaks()) < LARGEST_VALUE).all())


class Extremes:
    """For each channel, the highest few maxima and the lowest few minima of whole samples."""

    def __init__(self, samples: int, batches: int, is_non_negative: bool) -> None:
        self.samples = samples
        self.count = 0  # of observations: samples or, if there are few, parts of them
        self.rows = 0
        self._parts = math.ceil(
            (samples if samples >= ENOUGH_SAMPLES else _LEAST_OBSERVATIONS) / batches
        )
        self._is_non_negative = is_non_negative
        self._peaks: list[np.ndarray] = []

    def update(self, rows: np.ndarray) -> None:
        self.rows += len(rows)
        for part in np.array_split(rows, min(self._parts, len(rows))):
            highest = _fold_rows(np.maximum, part)
            lowest = 0 * highest if self._is_non_negative else _fold_rows(np.minimum, part)
            peaks = np.stack([-lowest, highest])
            self._peaks.append(np.concatenate([peaks, peaks.max(1, keepdims=True)], 1))
            self.count += 1
        if len(self._peaks) > 4 * _TAIL:
            self._peaks = list(self._ranked())

    def peaks(self) -> np.ndarray:
        """`[rank, side, channel]`, most extreme first; side 0 holds the negated minima."""
        return self._ranked()[..., :-1].astype(np.float64)

    def overall_peaks(self) -> np.ndarray:
        """`[rank, side]`, over all channels."""
        return self._ranked()[..., -1].astype(np.float64)

    def _ranked(self) -> np.ndarray:
        return np.sort(self._peaks, axis=0)[: -_TAIL - 2 : -1].copy()


class RowSample:
    """A few hundred rows, drawn evenly from all samples."""

    def __init__(self, samples: int) -> None:
        self._quota = Quota(_SAMPLED_ROWS, samples)
        self._rows: list[np.ndarray] = []

    def update(self, rows: np.ndarray) -> None:
        if len(chosen := self._quota.draw(len(rows))):
            self._rows.append(rows[chosen])

    def rows(self) -> np.ndarray:
        return np.concatenate(self._rows)


class Levels:
    """The distinct values of each channel, while there are no more than an 8-bit image has."""

    def __init__(self) -> None:
        self.values: list[np.ndarray] | None = []

    def update(self, rows: np.ndarray) -> None:
        if self.values is None:
            return
        known = self.values or [column[:0] for column in rows.T]
        self.values = [np.union1d(seen, new) for seen, new in zip(known, rows.T, strict=True)]
        if max(map(len, self.values)) > 256:
            self.values = None


class Quota:
    """Spreads `total` random picks over `samples` samples."""

    def __init__(self, total: int, samples: int) -> None:
        self._share = total / samples
        self._credit = 1.0
        self._random = np.random.default_rng(0)

    def draw(self, available: int) -> np.ndarray:
        """The rows to take from the next sample, which has `available` of them."""
        self._credit += self._share
        count = int(self._credit)
        self._credit -= count
        if count >= available:
            return np.arange(available)
        return self._random.choice(available, count, replace=False, shuffle=False)


def _fold_rows(combine: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """`combine.reduce(rows, 0)`, with short rows put side by side so that vectors are full."""
    count, width = rows.shape
    side_by_side = math.gcd(count, 64) if width < 512 and count > 256 else 1
    wide = combine.reduce(rows.reshape(-1, side_by_side * width), 0)
    return combine.reduce(wide.reshape(side_by_side, width), 0)
