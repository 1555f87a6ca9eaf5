"""Measuring the error of one array against another."""

import math

import numpy as np

# Stands for "no error" and, negated, for "nothing but error", so that every figure is finite.
BEST_DB = 200.0


class Tally:
    """Signal and noise energy, summed over samples."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, exact: np.ndarray, actual: np.ndarray) -> None:
        """Masks and other values that are not finite in `exact` are left out."""
        counted = np.abs(exact, dtype=np.float64) < 1e15
        wanted = exact[counted].astype(np.float64)
        self.signal += float(np.square(wanted).sum())
        self.noise += float(np.square(actual[counted] - wanted).sum())

    @property
    def sqnr_db(self) -> float:
        if not self.noise:
            return BEST_DB
        if not (self.signal and math.isfinite(self.noise)):
            return -BEST_DB
        return min(max(10 * math.log10(self.signal / self.noise), -BEST_DB), BEST_DB)
