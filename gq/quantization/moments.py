"""The mean and covariance of what a layer's weights multiply."""

import math
from dataclasses import dataclass

import numpy as np

from gq import ops
from gq.ir import Call, dims
from gq.quantization.observers import Quota

# Covariances are kept for blocks of neighbouring channels, each with all its taps.
_LARGEST_BLOCK = 768
_SAMPLED_PATCHES = 6000
_PATCHES_A_PRODUCT = 192


@dataclass(frozen=True)
class Blocking:
    """How a layer's sums are cut into blocks of `taps * width` products."""

    window: ops.Window | None
    groups: int
    blocks: int  # in each group
    width: int  # channels in each block

    @classmethod
    def of(cls, layer: Call) -> "Blocking":
        shape = layer.args[1].shape
        window = layer.op.window(shape) if isinstance(layer.op, ops.Conv) else None
        channels, taps = dims.resolve(shape[1], {}), math.prod(window.size) if window else 1
        widest = min(channels, max(_LARGEST_BLOCK // taps, 1))
        width = next(width for width in range(widest, 0, -1) if channels % width == 0)
        return cls(window, getattr(layer.op, "groups", 1), channels // width, width)

    def split(self, weights: np.ndarray) -> np.ndarray:
        """Weights `[output, channel, ...]` as `[block, product, output of the block's group]`."""
        outputs = len(weights) // self.groups
        parts = weights.reshape(self.groups, outputs, self.blocks, self.width, -1)
        return parts.transpose(0, 2, 4, 3, 1).reshape(self.groups * self.blocks, -1, outputs)

    def join(self, blocks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The inverse of `split`."""
        parts = blocks.reshape(self.groups, self.blocks, -1, self.width, blocks.shape[-1])
        return parts.transpose(0, 4, 1, 3, 2).reshape(shape)

    def per_product(self, channel_values: np.ndarray, length: int) -> np.ndarray:
        """One value a channel as `[block, product]`."""
        return np.tile(channel_values.reshape(-1, self.width), length // self.width)


class Moments:
    """First and second moments of random patches of channels-last samples."""

    def __init__(
        self, blocking: Blocking, samples: int, sizes: dict[str, int], with_covariance: bool
    ) -> None:
        self.blocking, self.count = blocking, 0
        self.sizes = sizes  # of the named dimensions in the current sample
        self._with_covariance = with_covariance
        self._quota = Quota(_SAMPLED_PATCHES, samples)
        self._waiting: list[np.ndarray] = []
        # Sums are taken about the first patches' mean, so that float32 loses little.
        zero: np.ndarray = np.zeros((), np.float32)
        self._origin = self._sum = self._products = zero

    def update(self, data: np.ndarray) -> None:
        if self.blocking.window:
            patches = self._patches(data, self.blocking.window)
        else:
            rows = data.reshape(-1, 1, data.shape[-1])
            patches = rows[self._quota.draw(len(rows))]
        if len(patches):
            self._waiting.append(patches)
        if sum(map(len, self._waiting)) >= _PATCHES_A_PRODUCT:
            self._flush()

    @property
    def is_finite(self) -> bool:
        """False too if no patch was seen."""
        self._flush()
        return bool(
            self.count and np.isfinite(self._sum).all() and np.isfinite(self._products).all()
        )

    def mean(self) -> np.ndarray:
        """`[block, product]`."""
        self._flush()
        return (self._origin + self._sum / self.count)[:, 0]

    def covariance(self) -> np.ndarray:
        """`[block, product, product]`."""
        self._flush()
        drift = self._sum / self.count
        return self._products / self.count - drift.mT * drift

    def _flush(self) -> None:
        if not self._waiting:
            return
        patches, self._waiting = np.concatenate(self._waiting), []
        count, taps, _ = patches.shape
        parts = patches.reshape(count, taps, -1, self.blocking.width).transpose(2, 0, 1, 3)
        blocks = np.ascontiguousarray(parts).reshape(len(parts), count, -1)
        if not self.count:
            self._origin = blocks.mean(1, keepdims=True)
        blocks -= self._origin
        self._sum = self._sum + blocks.sum(1, keepdims=True)
        if self._with_covariance:
            products = blocks.mT @ blocks
            self._products = np.add(products, self._products, out=products)
        self.count += count

    def _patches(self, images: np.ndarray, window: ops.Window) -> np.ndarray:
        """`[patch, tap, channel]`, with zeros for padding."""
        batch, *spatial, channels = images.shape
        before = [dims.resolve(size, self.sizes) for size in window.before]
        positions = [dims.resolve(size, self.sizes) for size in window.output_shape(spatial)]
        chosen = self._quota.draw(batch * math.prod(positions))
        sample, *starts = np.unravel_index(chosen, (batch, *positions))
        taps = np.indices(window.size).reshape(len(spatial), -1)
        pixel, is_inside = sample[:, None], np.True_
        for axis, size in enumerate(spatial):
            first = starts[axis][:, None] * window.strides[axis] - before[axis]
            along = first + taps[axis] * window.dilation[axis]
            pixel, is_inside = pixel * size + along, is_inside & (along >= 0) & (along < size)
        patches = images.reshape(-1, channels).take(pixel, 0, mode="clip")
        patches[~is_inside] = 0
        return patches
