"""Which samples are fitted to, and which are checked on."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gq.formats.datasets import Batch, Dataset
from gq.quantization.config import QConfig
from gq.quantization.observers import ENOUGH_SAMPLES

log = logging.getLogger("gq.quantization")

_FEWEST_TO_HOLD_OUT = 48
_ONE_HELD_OUT_IN = 12
_MOST_CHECKED = 16
# A sample is a freak if its peak is this many times that of all but a few others.
_FREAK_FACTOR = 10
_MOST_FREAKS = 3


@dataclass(frozen=True)
class Samples:
    """Some of a dataset's samples, one at a time, so that the user's batching changes nothing."""

    dataset: Dataset
    chosen: frozenset[int]

    def __iter__(self) -> Iterator[Batch]:
        return self.dataset.batches(1, self.chosen)

    def survey(self) -> tuple[int, dict[str, int]]:
        """The number of batches, and the largest size of each named dimension."""
        count, sizes = 0, dict[str, int]()
        for batch in self:
            count += 1
            sizes = {name: max(size, sizes.get(name, 0)) for name, size in batch.sizes.items()}
        return count, sizes

    def split(self, may_hold_out: bool) -> tuple["Samples", "Samples"]:
        """Those to fit to, and a few to check on, which are held out if there are enough."""
        order = sorted(self.chosen)
        holds_out = may_hold_out and len(order) >= _FEWEST_TO_HOLD_OUT
        count = min(len(order) // _ONE_HELD_OUT_IN if holds_out else len(order), _MOST_CHECKED)
        checked = frozenset(order[(2 * i + 1) * len(order) // (2 * count)] for i in range(count))
        fitted = Samples(self.dataset, self.chosen - checked) if holds_out else self
        return fitted, Samples(self.dataset, checked)


def usable_samples(dataset: Dataset, config: QConfig) -> Samples:
    """All samples but the odd one so large that its range would leave the others no precision."""
    everything = Samples(dataset, frozenset(range(len(dataset))))
    most = min(len(dataset) // ENOUGH_SAMPLES, _MOST_FREAKS)
    if not most or config.calibrate_mode != "mse":
        return everything
    freaks: set[int] = set()
    for name, peaks in _input_peaks(everything).items():
        usual = np.sort(peaks)[-most - 1]
        for index in np.flatnonzero(peaks > _FREAK_FACTOR * usual) if usual else ():
            freaks.add(int(index))
            message = "sample %d of input %r reaches %.3g, far past the others' %.3g; it is ignored"
            log.warning(message, index, name, peaks[index], usual)
    return Samples(dataset, everything.chosen - freaks)


def _input_peaks(samples: Samples) -> dict[str, np.ndarray]:
    """The largest magnitude in each sample of each float input."""
    peaks: dict[str, list[float]] = {}
    for batch in samples:
        for name, array in batch.arrays.items():
            if array.dtype.kind == "f":
                rows = array[: batch.count] if batch.count + batch.filler > 1 else array[None]
                peaks.setdefault(name, []).extend(np.abs(row).max(initial=0) for row in rows)
    return {name: np.array(values, np.float64) for name, values in peaks.items()}
