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


def conform(name: str, value: Any, dtype: np.dtype) -> Any:
    """A C-contiguous array of `dtype`. Floats may round; any other change of value is refused.

    A CuPy array stays on its card.
    """
    if type(value) is np.ndarray and value.dtype is dtype and value.flags.carray:
        return value
    on_card = hasattr(value, "__cuda_array_interface__")
    try:
        array = value if on_card else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if array.dtype != dtype:
        _check_conversion(name, array, dtype, typed=hasattr(value, "dtype"))
    with np.errstate(over="ignore"):
        array = array.astype(dtype, order="C", copy=False)
    return array if on_card or array.flags.aligned else array.copy()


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
