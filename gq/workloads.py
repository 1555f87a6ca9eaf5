"""Single int8 layers with random weights, for benchmarks and self-tests.

Each has a named batch on axis 0 and ends in a per-channel requantize, as in a real model.
"""

import inspect
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from gq import ops
from gq.errors import ConfigError, GraphError
from gq.formats.limits import check_type
from gq.ir import Call, Constant, Expr, Function, IRModule, TensorType, Var, dims

_SHIFT = 32
_SPREAD_OF_A_PRODUCT = 147 * 73  # of uniform uint8 times uniform int8


def conv2d(
    *,
    c: int,
    h: int,
    k: int,
    r: int,
    w: int | None = None,
    s: int | None = None,
    stride: int = 1,
    pad: int | None = None,
    dilation: int = 1,
    groups: int = 1,
) -> Expr:
    """`c` channels of `h` x `w` to `k`, by `r` x `s` filters, with 'same' padding by default.

    Input and output are channels-last, as inside a model, so that no transpose is timed with it.
    """
    return channels_last(
        convolve(image(c, h, w or h), k, (r, s or r), stride, pad, dilation, groups)
    )


def dense(*, n: int, k: int, m: int = 1) -> Expr:
    """`m` rows a sample, each of `k` inputs and `n` outputs."""
    x = Var("x", TensorType(("batch", m, k), "uint8"))
    return _requantized(ops.Dense()(x, _weights(n, k)).named("dense"), axis=-1)


def batch_matmul(*, m: int, n: int, k: int, b: int = 1) -> Expr:
    """`b` products a sample, each of `m` x `k` and `k` x `n`."""
    left = Var("a", TensorType(("batch", b, m, k), "uint8"))
    right = Var("b", TensorType(("batch", b, n, k), "int8"))
    return _requantized(ops.BatchMatmul()(left, right).named("batch_matmul"), axis=-1)


LAYERS: Mapping[str, Callable[..., Expr]] = {
    "conv2d": conv2d,
    "dense": dense,
    "batch_matmul": batch_matmul,
}


def image(channels: int, height: int, width: int) -> Expr:
    """An NCHW view of a uint8 input that is stored channels-last."""
    stored = Var("x", TensorType(("batch", height, width, channels), "uint8"))
    return ops.transpose(stored, (0, 3, 1, 2))


def channels_last(x: Expr) -> Expr:
    return ops.transpose(x, (0, 2, 3, 1))


def convolve(
    x: Expr,
    channels: int,
    window: tuple[int, int] = (1, 1),
    stride: int = 1,
    pad: int | None = None,
    dilation: int = 1,
    groups: int = 1,
    residual: Expr | None = None,
) -> Expr:
    """A convolution of 8-bit NCHW `x`, requantized to uint8."""
    padding = tuple((size - 1) * dilation // 2 if pad is None else pad for size in window)
    conv = ops.Conv((stride, stride), padding * 2, (dilation, dilation), groups)
    weights = _weights(channels, dims.resolve(x.shape[1], {}) // groups, *window)
    return _requantized(conv(x, weights).named("conv2d"), axis=1, residual=residual)


def parse_layer(text: str) -> IRModule:
    """The layer that a text such as "dense:m=128,n=3072,k=768" describes."""
    kind, _, settings = text.partition(":")
    builder = LAYERS[kind]
    parameters = inspect.signature(builder).parameters.values()
    usage = " ".join(f"{p.name}=N" if p.default is p.empty else f"[{p.name}=N]" for p in parameters)
    if not re.fullmatch(r"(pad=0|\w+=[1-9]\d*)(,(pad=0|\w+=[1-9]\d*))*", settings):
        raise ConfigError(f"give {kind}'s sizes after a colon, with commas between: {usage}")
    sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", settings)}
    try:
        return IRModule.from_expr(builder(**sizes))
    except GraphError:
        raise
    except TypeError:
        raise ConfigError(f"{kind} takes {usage}, not {', '.join(sizes)}") from None


def random_inputs(function: Function, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Seeded inputs. Wide integers are ones, which suit both masks and token numbers."""
    rng = np.random.default_rng(0)
    inputs: dict[str, np.ndarray] = {}
    for name, type in function.input_types.items():
        shape = type.resolve(sizes).concrete_shape
        if type.is_float:
            inputs[name] = rng.standard_normal(shape, np.float32).astype(type.dtype)
        elif type.is_integer and type.itemsize == 1:
            inputs[name] = rng.integers(0, 256, shape, np.uint8).view(type.dtype)
        else:
            inputs[name] = np.ones(shape, type.dtype)
    return inputs


def _weights(*shape: int) -> Constant:
    check_type(Var("weights", TensorType(shape, "int8")))
    return Constant(np.random.default_rng(1).integers(-127, 128, shape, np.int8))


def _requantized(sums: Call, axis: int, residual: Expr | None = None) -> Expr:
    """Scaled so that most outputs lie inside the range, where a wrong sum would show."""
    assert isinstance(sums.op, ops.MatrixOp)
    length = dims.resolve(sums.op.reduction_length(*sums.args), {})
    channels = dims.resolve(sums.shape[axis], {})
    rng = np.random.default_rng(2)
    gain = 2**_SHIFT * 48 / (_SPREAD_OF_A_PRODUCT * math.sqrt(length))
    multiplier = (gain * rng.uniform(0.5, 1, channels)).astype(np.int32)
    offset = rng.integers(96 << _SHIFT, 160 << _SHIFT, channels)
    c, m = (ops.along_axis(Constant(v), axis, sums.type.rank) for v in (offset, multiplier))
    terms = [sums, m] if residual is None else [sums, m, residual, Constant(np.int32(1 << 29))]
    return ops.Requantize("uint8", 0, 255)(c, Constant(np.int32(_SHIFT)), *terms)
