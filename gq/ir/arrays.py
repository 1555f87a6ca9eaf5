"""The arrays of constants and of executors' results."""

from typing import Any

import numpy as np


class NDArray(np.ndarray):
    """A NumPy array that also answers TVM's `.numpy()`. Arithmetic on it gives plain arrays."""

    def numpy(self) -> np.ndarray:
        return np.array(self)

    asnumpy = numpy

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)
