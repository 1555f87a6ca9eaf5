"""Turning what a caller passes into the arrays that a plan takes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gq.errors import InputError


def check_names(given: Mapping[str, Any], expected: Collection[str]) -> None:
    missing = [f"input {name!r} is missing" for name in expected if name not in given]
    unknown = [f"there is no input {name!r}" for name in given if name not in expected]
    if missing or unknown:
        raise InputError(f"{'; '.join(missing + unknown)}: the model takes {list(expected)}")


def conform(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """A C-contiguous array of `dtype`. Floats may round; any other change of value is refused."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if array.dtype != dtype:
        _check_conversion(name, array, dtype, typed=hasattr(value, "dtype"))
    with np.errstate(over="ignore"):
        return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def conform_on_device(name: str, array: Any, dtype: np.dtype) -> Any:
    """`conform` for a CuPy array, which stays where it is."""
    if array.dtype != dtype:
        _check_conversion(name, array, dtype, typed=True)
    return array.astype(dtype, order="C", copy=False)


def _check_conversion(name: str, array: Any, dtype: np.dtype, typed: bool) -> None:
    kinds = ("fb" if typed else "fbiu") if dtype.kind == "f" else "biu"
    if array.dtype.kind not in kinds and array.size:
        # Integers for a float input are most often pixels that were never normalised.
        raise InputError(
            f"input {name!r} is {array.dtype}, but the model takes {dtype}; prepare it as in "
            f"training, then convert it with astype({dtype.name!r})"
        )
    if dtype.kind != "f" and (array.astype(dtype) != array).any():
        raise InputError(f"input {name!r} holds values that do not fit the model's {dtype}")
