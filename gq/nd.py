"""Arrays as Relay's executors returned them."""

import numpy as np
from numpy.typing import ArrayLike


class NDArray(np.ndarray):
    """A NumPy array that also answers `.numpy()`."""

    def numpy(self) -> np.ndarray:
        return np.array(self)

    asnumpy = numpy


def array(arr: ArrayLike, device: str | None = None) -> NDArray:
    """A copy of `arr`. It stays on the host, whatever `device` says: an engine moves its inputs."""
    return np.array(arr).view(NDArray)
