"""Repeatable values for a network's parameters."""

import math
import re
from collections.abc import Callable

import numpy as np

from gq.errors import ConfigError
from gq.ir import Expr, Function, IRModule, Var
from gq.ir.arrays import NDArray
from gq.passes.binding import bind

_DATA = re.compile(r"data(_\d+)?")
_ONES = ("gamma", "var")
_ZEROS = ("bias", "beta", "mean")


def create_workload(
    net: Function | Expr,
    initializer: Callable[[str, np.ndarray], object] | None = None,
    seed: int = 0,
) -> tuple[IRModule, dict[str, NDArray]]:
    """The module of `net`, and a value for each of its inputs but `data`.

    Several inputs may be named so, and become `data`, `data_1` and so on.
    By default a name that ends in "weight" gets Xavier's uniform values, one in "gamma" or "var"
    ones, and one in "bias", "beta" or "mean" zeros. `initializer(name, zeros)` fills them instead.
    """
    module = _with_numbered_data(IRModule.from_expr(net))
    rng = np.random.default_rng(seed)
    params = {}
    for name, type in module.main.input_types.items():
        if not _DATA.fullmatch(name):
            params[name] = np.zeros(type.concrete_shape, type.dtype).view(NDArray)
            if initializer:
                initializer(name, params[name])
            else:
                params[name][...] = _default_value(name, type.concrete_shape, rng)
    return module, params


def _with_numbered_data(module: IRModule) -> IRModule:
    main = module.main
    repeats = enumerate([param for param in main.params if param.name == "data"][1:], 1)
    renamed = {param: Var(f"data_{index}", param.type) for index, param in repeats}
    params = [renamed.get(param, param) for param in main.params]
    return module.with_main(main.with_body(bind(main.body, renamed), params))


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
