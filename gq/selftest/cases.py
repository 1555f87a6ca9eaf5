"""Small graphs that between them reach every kind of kernel. Sizes are ragged on purpose."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from gq import ops, workloads
from gq.ir import Constant, Expr, TensorType, Var


def _input(*shape: int, dtype: str = "float32", name: str = "x") -> Var:
    return Var(name, TensorType(("batch", *shape), dtype))


def _floats(*shape: int) -> Constant:
    return Constant(np.random.default_rng(3).standard_normal(shape, np.float32))


def _residual() -> Expr:
    main = workloads.conv2d(c=64, h=9, k=64, r=1)
    skip = _input(9, 9, 64, dtype="uint8", name="skip")
    offset, shift, first, second = (Constant(np.int32(n)) for n in (-9000, 8, 150, 170))
    return ops.Requantize("uint8", 0, 255)(offset, shift, main, first, skip, second)


def _extreme_sums() -> Expr:
    """The largest products, which a saturating instruction would get wrong."""
    x = _input(3, 4096, dtype="uint8") | 254
    weights = np.repeat(np.array([[-128], [127]] * 16, np.int8), 4096, axis=1)
    return ops.Dense()(x, Constant(weights))


def _max_pool() -> Expr:
    window = ops.Window((3, 3), (2, 2), (1, 1, 1, 1), (1, 1))
    return ops.Pool("max", window)(_input(48, 13, 11, dtype="uint8"))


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
    "conv2d 1x1 + residual": _residual,
    "conv2d strided": partial(workloads.conv2d, c=32, h=15, k=48, r=3, stride=2),
    "conv2d stem": partial(workloads.conv2d, c=3, h=33, k=64, r=7, stride=2),
    "conv2d depthwise": partial(workloads.conv2d, c=48, h=13, k=48, r=3, groups=48),
    "conv2d grouped, dilated": partial(workloads.conv2d, c=6, h=9, k=10, r=3, groups=2, dilation=2),
    "dense": partial(workloads.dense, m=67, n=136, k=272),
    "dense, extreme sums": _extreme_sums,
    "batch_matmul": partial(workloads.batch_matmul, b=3, m=37, n=48, k=64),
    "float conv2d": lambda: ops.Conv(padding=(1, 1, 1, 1))(_input(5, 9, 9), _floats(20, 5, 3, 3)),
    "float batch_matmul": lambda: ops.BatchMatmul()(_input(9, 21), _input(11, 21, name="y")),
    "max pool": _max_pool,
    "global average pool": lambda: ops.Mean((2, 3))(_input(40, 7, 7)),
    "quantize + table": _quantize_and_table,
    "gelu": lambda: ops.Gelu()(_input(333)),
    "softmax": lambda: ops.Softmax(axis=2)(_input(5, 77)),
    "layer norm": lambda: ops.LayerNorm((2,))(_input(5, 200), _floats(200), _floats(200)),
    "embedding": _embedding,
    "concatenate + transpose": _transposed_join,
}
