"""Measuring the error of one array against another."""

import math

import numpy as np

# Stands for "no error" and, negated, for "nothing but error", so that every figure is finite.
BEST_DB = 200.0
# Anything larger is taken for a mask, as infinities are.
LARGEST_VALUE = 1e15
_MOST_DB_OVER_TYPICAL = 6


class Tally:
    """Signal and noise energy, sample by sample."""

    def __init__(self) -> None:
        self._energies: list[tuple[float, float]] = []

    def add(self, exact: np.ndarray, actual: np.ndarray) -> None:
        """Masks and other values that are not finite in `exact` are left out."""
        counted = np.abs(exact, dtype=np.float64) < LARGEST_VALUE
        wanted = exact[counted].astype(np.float64)
        self._energies.append((np.square(wanted).sum(), np.square(actual[counted] - wanted).sum()))

    @property
    def sqnr_db(self) -> float:
        """Over all samples, unless a few large ones would hide the noise in a typical one."""
        if not self._energies:
            return BEST_DB
        typical = _decibels(*np.median(self._energies, 0))
        return min(_decibels(*np.sum(self._energies, 0)), typical + _MOST_DB_OVER_TYPICAL)


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return BEST_DB
    if not (signal and math.isfinite(noise)):
        return -BEST_DB
    return min(max(10 * (math.log10(signal) - math.log10(noise)), -BEST_DB), BEST_DB)
