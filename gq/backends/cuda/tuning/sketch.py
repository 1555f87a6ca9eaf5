"""A candidate's launch, made without a device and without packing its weights."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import cast

import numpy as np

from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.driver import Buffer, Device, Driver, Launch
from gq.backends.cuda.memory import Constants, Memory
from gq.ir import Constant

_ANY_SIZE = 1 << 40


@dataclass(frozen=True)
class _NoDriver:
    device: Device

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(0, nbytes, None)

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        pass

    def fill(self, buffer: Buffer, byte: int) -> None:
        pass


class _NoWeights(Constants):
    def packed(self, weights: Constant, key: Hashable, pack: Callable[[], np.ndarray]) -> Buffer:
        return self.driver.allocate(_ANY_SIZE)


def sketch(option: Candidate, device: Device) -> Launch:
    """Its source, extents and argument sizes are real; its addresses are not."""
    driver = cast(Driver, _NoDriver(device))
    tensors = {buffer: driver.allocate(buffer.nbytes) for buffer in option.buffers}
    return option.build(Memory(_NoWeights(driver), tensors))
