"""Resampling along one axis. Whole factors need only views, and other sizes gather."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gq.ir import Constant, Dim, Expr, Kind, Op, TensorType, dims, require
from gq.ops.base import evaluate_expansion
from gq.ops.copies import pad_from_itself, repeat_along
from gq.ops.movement import Gather, along_axis, broadcast_to, reshape, transpose, window

_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADIUS = {"linear": 1, "cubic": 2}
TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
)


@dataclass(frozen=True)
class Resize(Op):
    """`size` samples along `axis`, placed and weighted as by ONNX's Resize.

    `mode` is "linear", "cubic", or how to round to the nearest element. A `scale` of 0 stands for
    the ratio of the sizes.
    """

    axis: int
    size: Dim
    mode: str
    transform: str = "half_pixel"
    scale: float = 0.0
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    name, kind = "image.resize", Kind.JOIN

    @property
    def is_nearest(self) -> bool:
        return self.mode in _NEAREST

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and self.scale >= 0, "it needs an axis and a scale")
        require(self.transform in TRANSFORMS, f"there is no transform {self.transform!r}")
        interpolates = self.mode in _RADIUS and x.is_float
        require(self.is_nearest or interpolates, f"there is no mode {self.mode!r} for {x.dtype}")
        return TensorType(self._with(x.shape, self.size), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return evaluate_expansion(self, x)

    def expand(self, x: Expr) -> Expr | None:
        length = x.shape[self.axis]
        if not isinstance(length, int) or not isinstance(self.size, int):
            return None  # until a plan gives them sizes
        if length == 0 or self.size == 0:
            return broadcast_to(Constant(np.zeros((), x.dtype)), self._with(x.shape, self.size))
        if self.is_nearest:
            return self._nearest(x, length)
        first, weights = self._taps(length)
        return self._by_phases(x, length, first, weights) or self._gathered(x, first, weights)

    def repeats(self, length: int) -> bool:
        """True if it only repeats each of `length` elements a whole number of times."""
        count = dims.resolve(self.size, {}) // length
        repeated = np.arange(length).repeat(count)
        return self.is_nearest and np.array_equal(self._nearest_positions(length), repeated)

    def _nearest(self, x: Expr, length: int) -> Expr:
        if self.repeats(length):
            return repeat_along(x, self.axis, self.size // length)
        positions = self._nearest_positions(length)
        steps = set(np.diff(positions).tolist()) or {1}
        if len(steps) == 1 and 0 not in steps:
            return window(x, self.axis, int(positions[0]), self.size, *steps)
        return self._taken(x, positions)

    def _nearest_positions(self, length: int) -> np.ndarray:
        # In float32, a coordinate near a tie falls on the side that other runtimes choose.
        rounded = _NEAREST[self.mode](self._coordinates(length, np.float32))
        return rounded.clip(0, length - 1).astype(np.int32)

    def _coordinates(self, length: int, real: type[np.floating]) -> np.ndarray:
        size = dims.resolve(self.size, {})
        index, scale = np.arange(size, dtype=real), real(self.scale or size / length)
        centred = (index + 0.5) / scale - 0.5
        match self.transform:
            case "asymmetric":
                return index / scale
            case "align_corners":
                return index * (length - 1) / max(size - 1, 1)
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "half_pixel_symmetric":
                return centred + (length - size / scale) / 2
            case "pytorch_half_pixel" if size == 1:
                return index
        return centred

    def _taps(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's first source element, and the weights of that one and those after it."""
        centres = self._coordinates(length, np.float64)
        squeeze = min(self.scale or len(centres) / length, 1) if self.antialias else 1
        radius = math.ceil(_RADIUS[self.mode] / squeeze)
        first = np.floor(centres).astype(np.int32) - radius + 1
        sources = first + np.arange(2 * radius)[:, None]
        weights = self._weight(np.abs(sources - centres) * squeeze)
        if self.exclude_outside:
            weights *= (sources >= 0) & (sources < length)
        return first, weights / weights.sum(0)

    def _weight(self, distance: np.ndarray) -> np.ndarray:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        near = (distance - 1) * ((self.cubic_a + 2) * distance**2 - distance - 1)
        far = self.cubic_a * (distance - 1) * (distance - 2) ** 2
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))

    def _by_phases(
        self, x: Expr, length: int, first: np.ndarray, weights: np.ndarray
    ) -> Expr | None:
        """A sum of shifted views, if every element's samples lie alike around it."""
        factor, rest = divmod(len(first), length)
        if rest or self.exclude_outside or self.transform == "align_corners":
            return None
        if self.scale not in (0, factor) or length == 1:
            return None
        low, taps, rank = -int(first[0]), len(weights), x.type.rank
        table = np.zeros((int(first[factor - 1]) + low + taps, factor), x.dtype)
        for phase in range(factor):
            table[first[phase] + low :, phase][:taps] = weights[:, phase]
        before, after = (self._with((0,) * rank, n) for n in (low, len(table) - 1 - low))
        padded = pad_from_itself(x, before, after, "edge")
        spaced = self._with(x.shape, length, 1)
        head, *tail = (
            reshape(window(padded, self.axis, shift, length), spaced)
            * along_axis(Constant(row), self.axis + 1, rank + 1)
            for shift, row in enumerate(table)
        )
        return reshape(sum(tail, head), self._with(x.shape, self.size))

    def _gathered(self, x: Expr, first: np.ndarray, weights: np.ndarray) -> Expr:
        last = dims.resolve(x.shape[self.axis], {}) - 1
        head, *tail = (
            self._taken(x, (first + tap).clip(0, last))
            * along_axis(Constant(row.astype(x.dtype)), self.axis, x.type.rank)
            for tap, row in enumerate(weights)
        )
        return sum(tail, head)

    def _taken(self, x: Expr, positions: np.ndarray) -> Expr:
        """Images are stored channels-last, and a gather in that order reads whole pixels."""
        if x.type.rank != 4 or self.axis < 2:
            return Gather(self.axis)(x, positions)
        pixels = Gather(self.axis - 1)(transpose(x, (0, 2, 3, 1)), positions)
        return transpose(pixels, (0, 3, 1, 2))

    def _with(self, shape: tuple[Dim, ...], *sizes: Dim) -> tuple[Dim, ...]:
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])
