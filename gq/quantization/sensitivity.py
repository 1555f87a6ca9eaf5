"""The squared error that a choice of data scales leaves in the results of the layers that read it.

Rounding the data adds noise through the weights. Folding the scales into the weights moves their
largest value, and with it their step and their own rounding noise.
"""

import numpy as np

from gq.quantization.config import QConfig
from gq.quantization.tensors import Tensor
from gq.quantization.weights import float_weights

_SAMPLED_OUTPUTS = 64
_UNSEEN_VARIANCE = 0.3
# About how much of the weights' rounding noise is left after error feedback.
_LEFT_AFTER_FEEDBACK = 0.5
# The smallest share of the average channel's error that any channel is made to have.
_FLOORS = (0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5)
# How much of a channel's spread is moved from the data into the weights.
_SMOOTHINGS = (0.35, 0.5, 0.65, 0.8)


def rounded_share(rows: np.ndarray) -> np.ndarray:
    """The share of each channel's values that are not exactly zero."""
    return np.maximum((rows != 0).mean(0), 0.05)


class Sensitivity:
    """The error model of a tensor whose readers mix all its channels."""

    def __init__(self, tensor: Tensor, rows: np.ndarray, config: QConfig) -> None:
        kernels = [w.reshape(len(w), rows.shape[1], -1) for w in map(float_weights, tensor.readers)]
        gains = np.mean([np.einsum("oct,oct->c", w, w) / len(w) for w in kernels], 0, np.float64)
        self.gains = np.maximum(gains, 1e-12 * gains.mean() + 1e-60)
        self._rows = rows
        self._rounding_gains = self.gains * rounded_share(rows)
        some = [np.abs(w[:: -(-len(w) // _SAMPLED_OUTPUTS)]).max(-1) for w in kernels]
        self._largest_weights = np.concatenate(some).astype(np.float64)
        # A channel that was quiet on these samples may be as loud as any other on the next.
        variances = rows.var(0, dtype=np.float64)
        average = np.minimum((variances * self.gains).mean() / self.gains, variances.max())
        self._variances = variances + _UNSEEN_VARIANCE * average
        left = _LEFT_AFTER_FEEDBACK if config.compensate_rounding else 1
        taps = np.mean([w.shape[-1] for w in kernels])
        self._weight_noise = left * taps / (2 ** (config.nbit_weight - 1) - 1) ** 2

    @property
    def signal(self) -> float:
        """The energy that a typical row gives a result, which a few massive rows do not sway."""
        return float(np.median(np.square(self._rows - np.median(self._rows, 0)) @ self.gains))

    def error(self, scale: np.ndarray, mean_square_step: float = 1) -> float:
        """The error with these channel scales, in a unit that may change from row to row."""
        of_data = mean_square_step * (self._rounding_gains @ scale**2)
        largest = np.square((self._largest_weights * scale).max(1)).mean()
        of_weights = self._weight_noise * largest * (self._variances / scale**2).sum()
        return (of_data + of_weights) / 12

    def best_static(self, finest: np.ndarray) -> np.ndarray:
        """Widen the channels that matter least, which spares the weights their precision."""
        typical = np.sqrt((self.gains * finest**2).mean() / self.gains)
        floors = (np.minimum(share * typical, finest.max()) for share in _FLOORS)
        return min((np.maximum(finest, floor) for floor in floors), key=self.error)

    def best_per_row(
        self, widths: np.ndarray, centre: np.ndarray, steps: int
    ) -> tuple[np.ndarray, float]:
        """The channel scales, and their error, when each row's peak is `steps` from `centre`."""
        sizes = np.abs(self._rows - centre.astype(np.float32))
        spread = np.sqrt(widths * np.maximum(np.sqrt(self._variances), widths / 1000))

        def error(scale: np.ndarray) -> float:
            peaks = (sizes * (1 / scale).astype(np.float32)).max(1).astype(np.float64)
            return self.error(scale, np.square(peaks / steps).mean())

        smoothed = (spread**power / self.gains ** ((1 - power) / 2) for power in _SMOOTHINGS)
        scale = min((np.clip(s / np.median(s), 1e-9, 1e9) for s in smoothed), key=error)
        return scale, error(scale)
