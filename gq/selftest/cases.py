"""Small graphs that between them reach every kind of kernel. Sizes are ragged on purpose."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from gq import ops, workloads
from gq.ir import Constant, Expr, TensorType, Var
from gq.workloads import channels_last, convolve, image


def _input(*shape: int, dtype: str = "float32", name: str = "x") -> Var:
    return Var(name, TensorType(("batch", *shape), dtype))


def _floats(*shape: int) -> Constant:
    return Constant(np.random.default_rng(3).standard_normal(shape, np.float32))


def _quantized(x: Expr, factor: float, zero_point: int = 0) -> Expr:
    quantize = ops.Quantize("uint8", 0, 255, reciprocal=True)
    return quantize(x, np.float32(factor), np.int32(zero_point))


def _stem() -> Expr:
    features = convolve(_quantized(_input(3, 36, 40), 40, 120), 64, (7, 7), stride=2)
    return channels_last(_max_pool(features))


def _bottleneck() -> Expr:
    x = image(256, 9, 10)
    block = convolve(convolve(convolve(x, 64), 64, (3, 3)), 256, residual=x)
    return channels_last(convolve(block, 64))


def _inverted_residual() -> Expr:
    x = image(32, 11, 10)
    return channels_last(convolve(convolve(convolve(x, 96), 96, (3, 3), groups=96), 32, residual=x))


def _attention() -> Expr:
    q, k, v = (_input(3, 37, 64, dtype="int8", name=name) for name in "qkv")
    scores = ops.BatchMatmul()(q, k).astype("float32") * np.float32(5e-5)
    weights = _quantized(ops.Softmax(axis=3, fast=True)(scores), 255)
    context = ops.BatchMatmul()(weights, ops.swap_last_axes(v))
    return _quantized(context.astype("float32"), 1 / 255, 128)


def _extreme_sums() -> Expr:
    """The largest products, which a saturating instruction would get wrong."""
    x = _input(3, 4096, dtype="uint8") | 254
    weights = np.repeat(np.array([[-128], [127]] * 16, np.int8), 4096, axis=1)
    return ops.Dense()(x, Constant(weights))


def _max_pool(x: Expr) -> Expr:
    return ops.Pool("max", ops.Window((3, 3), (2, 2), (1, 1, 1, 1), (1, 1)))(x)


def _quantize_and_table() -> Expr:
    scale, zero_point = Constant(np.float32(0.02)), Constant(np.int32(3))
    quantized = ops.Quantize("int8", -128, 127)(_input(5, 67), scale, zero_point)
    return ops.Lookup()(quantized, _floats(256))


def _embedding() -> Expr:
    return ops.Gather(0)(_floats(256, 40), _input(9, dtype="uint8").astype("int32"))


def _transposed_join() -> Expr:
    x = _input(7, 19, dtype="int8")
    return ops.transpose(ops.concatenate([x, -x], 1), (0, 2, 1))


CASES: Mapping[str, Callable[[], Expr]] = {
    "conv2d 3x3": partial(workloads.conv2d, c=64, h=13, w=11, k=72, r=3),
    "conv2d 3x3, large": partial(workloads.conv2d, c=64, h=30, w=27, k=128, r=3),
    "conv2d strided": partial(workloads.conv2d, c=32, h=15, k=48, r=3, stride=2),
    "conv2d depthwise": partial(workloads.conv2d, c=48, h=13, k=48, r=3, groups=48),
    "conv2d grouped, dilated": partial(workloads.conv2d, c=6, h=9, k=10, r=3, groups=2, dilation=2),
    "dense": partial(workloads.dense, m=67, n=136, k=272),
    "dense, extreme sums": _extreme_sums,
    "batch_matmul": partial(workloads.batch_matmul, b=3, m=37, n=48, k=64),
    "stem + pool": _stem,
    "bottleneck": _bottleneck,
    "inverted residual": _inverted_residual,
    "attention": _attention,
    "float conv2d": lambda: ops.Conv(padding=(1, 1, 1, 1))(_input(5, 9, 9), _floats(20, 5, 3, 3)),
    "float batch_matmul": lambda: ops.BatchMatmul()(_input(9, 21), _input(11, 21, name="y")),
    "max pool": lambda: _max_pool(image(48, 13, 11)),
    "global average pool": lambda: ops.Mean((2, 3))(_input(40, 7, 7)),
    "global sum, channels last": lambda: ops.Reduce("sum", (1,))(_input(49, 72)),
    "peak of long rows": lambda: ops.Reduce("max", (2,))(abs(_input(3, 1500))),
    "quantize + table": _quantize_and_table,
    "gelu": lambda: ops.Gelu()(_input(333)),
    "softmax": lambda: ops.Softmax(axis=2)(_input(5, 77)),
    "layer norm": lambda: ops.LayerNorm((2,))(_input(5, 200), _floats(200), _floats(200)),
    "embedding": _embedding,
    "concatenate + transpose": _transposed_join,
}
