"""Repeatable values for a network's parameters."""

import math
from collections.abc import Callable

import numpy as np

from gq.errors import ConfigError
from gq.ir import Expr, Function, IRModule
from gq.nd import NDArray

_ONES = ("gamma", "var")
_ZEROS = ("bias", "beta", "mean")


def create_workload(
    net: Function | Expr,
    initializer: Callable[[str, np.ndarray], object] | None = None,
    seed: int = 0,
) -> tuple[IRModule, dict[str, NDArray]]:
    """The module of `net`, and a value for each of its inputs but `data`.

    By default a name that ends in "weight" gets Xavier's uniform values, one in "gamma" or "var"
    ones, and one in "bias", "beta" or "mean" zeros. `initializer(name, zeros)` fills them instead.
    """
    module = IRModule.from_expr(net)
    rng = np.random.default_rng(seed)
    params = {}
    for name, type in module.main.input_types.items():
        if name != "data":
            params[name] = np.zeros(type.concrete_shape, type.dtype).view(NDArray)
            if initializer:
                initializer(name, params[name])
            else:
                params[name][...] = _default_value(name, type.concrete_shape, rng)
    return module, params


def _default_value(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray | int:
    if name.endswith(_ONES + _ZEROS):
        return int(name.endswith(_ONES))
    if not name.endswith("weight") or len(shape) < 2:
        raise ConfigError(
            f"{name!r} has no default value: name the input 'data', a matrix '...weight', "
            f"or a vector with one of the endings {', '.join(_ONES + _ZEROS)}"
        )
    reach = math.sqrt(6 / ((shape[0] + shape[1]) * math.prod(shape[2:])))
    return rng.uniform(-reach, reach, shape)
