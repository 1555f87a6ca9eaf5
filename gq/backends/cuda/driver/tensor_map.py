"""Descriptions of 4-D byte tensors for Hopper's tensor memory accelerator (TMA).

Axes are listed innermost first, as the hardware takes them. What lies outside a tensor reads as
zero.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gq.backends.cuda.driver.protocol import Buffer

TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class Tiles:
    """A transfer moves a box of this shape."""

    box: tuple[int, ...]


@dataclass(frozen=True)
class Windows:
    """A transfer gathers one filter tap of `pixels` successive windows of a CWHN tensor (im2col).

    Along W and H, windows start from `lower`, go by `steps` and end before the size plus `upper`.
    """

    channels: int
    pixels: int
    lower: tuple[int, int]
    upper: tuple[int, int]
    steps: tuple[int, int]


@dataclass(frozen=True)
class TensorMap:
    """A kernel parameter of type `const __grid_constant__ ptx::TensorMap`."""

    buffer: "Buffer"
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of every axis but the first
    swizzle: int  # the bytes in a row of the shared-memory pattern, and of a transfer
    transfer: Tiles | Windows

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        axes = zip(self.shape, (1, *self.strides), strict=True)
        return 1 + sum((size - 1) * stride for size, stride in axes)

    def violation(self) -> str | None:
        """The first rule, of the driver's encoders or of the emulator, that this map breaks."""
        rules = self._tensor_rules() | self._transfer_rules()
        return next((rule for rule, holds in rules.items() if not holds), None)

    def _tensor_rules(self) -> dict[str, bool]:
        return {
            "there are four axes": len(self.shape) == 4,
            "sizes are 1 to 2^32 - 1": all(0 < size < 2**32 for size in self.shape),
            "the base is aligned to 16 bytes": self.buffer.address % 16 == 0,
            "strides are multiples of 16 below 2^40": all(
                stride % 16 == 0 and stride < 2**40 for stride in self.strides
            ),
            "rows do not overlap": all(stride >= self.shape[0] for stride in self.strides[:1]),
            "the tensor lies inside its buffer": self.span <= self.buffer.nbytes,
            "the swizzle is 32, 64 or 128": self.swizzle in (32, 64, 128),
        }

    def _transfer_rules(self) -> dict[str, bool]:
        transfer = self.transfer
        row = transfer.box[0] if isinstance(transfer, Tiles) else transfer.channels
        rules = {"rows are as wide as the swizzle": row == self.swizzle}
        if isinstance(transfer, Tiles):
            return rules | {
                "the box has the tensor's rank": len(transfer.box) == len(self.shape),
                "box sides are 1 to 256": all(0 < side <= 256 for side in transfer.box),
            }
        spans = zip(self.shape[1:3], transfer.lower, transfer.upper, strict=False)
        return rules | {
            "a transfer has 1 to 1024 pixels": 0 < transfer.pixels <= 1024,
            "corners are -128 to 127": all(
                -128 <= corner <= 127 for corner in transfer.lower + transfer.upper
            ),
            "there is a window": all(size + upper > lower for size, lower, upper in spans),
            "steps are 1 to 8": all(0 < step <= 8 for step in transfer.steps),
        }
