"""Making and storing arrays under TVM's names."""

from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, DTypeLike

from gq.errors import FormatError
from gq.ir.arrays import NDArray


def array(arr: ArrayLike, device: str | None = None) -> NDArray:
    """A copy of `arr`. It stays on the host, whatever `device` says: an engine moves its inputs."""
    return np.array(arr).view(NDArray)


def empty(shape: Sequence[int], dtype: DTypeLike = "float32", device: str | None = None) -> NDArray:
    return np.empty(shape, dtype).view(NDArray)


def save_param_dict(params: Mapping[str, ArrayLike]) -> bytes:
    """Named arrays as the bytes of a safetensors file."""
    return safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in params.items()})


def load_param_dict(param_bytes: bytes) -> dict[str, NDArray]:
    try:
        return {name: array(x) for name, x in safetensors.numpy.load(bytes(param_bytes)).items()}
    except safetensors.SafetensorError as error:
        raise FormatError(f"these bytes are not from gq.save_param_dict: {error}") from None
