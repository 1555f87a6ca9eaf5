"""Writing matrix layers, pools, reductions and normalisations."""

import math

import numpy as np

from gq import ops
from gq.formats.onnx.exporter.table import on_floats, wide, writes
from gq.formats.onnx.exporter.writer import Writer
from gq.ir import Call, Constant, Expr, Shape


def _is_fixed(sizes: Shape) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _channels_first(op: ops.Conv | ops.ConvTranspose, *_: Expr) -> bool:
    return not op.data_layout and not op.kernel_layout


@writes(ops.Conv, when=_channels_first)
def convolution(out: Writer, op: ops.Conv, x: Expr, weight: Expr) -> str:
    window = op.window(weight.shape)
    data, pads = out.name(x), window.padding
    if not _is_fixed(pads):
        data, pads = _padded(out, data, window, np.zeros((), x.dtype))
    return out.add("Conv", data, weight, group=op.groups, **_geometry(window, pads))


@writes(
    ops.ConvTranspose,
    when=lambda op, x, weight: (
        _channels_first(op)
        and x.type.is_float
        and _is_fixed(op.padding + op.output_padding)
        and all(map(int.__lt__, op.output_padding, op.strides))
    ),
)
def transposed_convolution(out: Writer, op: ops.ConvTranspose, x: Expr, weight: Expr) -> str:
    geometry = {"strides": op.strides, "dilations": op.dilation, "pads": op.padding}
    return out.add(
        "ConvTranspose", x, weight, group=op.groups, output_padding=op.output_padding, **geometry
    )


@writes(ops.Dense, ops.BatchMatmul)
def matrix_product(out: Writer, op: ops.MatrixOp, a: Expr, b: Expr) -> str:
    product = out.add("MatMul", a, _transposed(out, b))
    return out.cast(product, a.dtype, op.out_dtype or a.dtype)


def _transposed(out: Writer, b: Expr) -> str:
    """`b` with its last axes swapped. Weights are stored that way, where runtimes look for them."""
    match b:
        case Constant(values):
            return out.name(values.mT)
        case Call(ops.Dequantize(), (Constant(q), Constant(scale), Constant(zero))) if (
            q.ndim == 2 and not zero.ndim and scale.shape in ((), (len(q), 1)) and q.itemsize == 1
        ):
            scale = scale.reshape(scale.shape[:1])
            zeros = np.full(scale.shape, zero, q.dtype)
            return out.add("DequantizeLinear", q.T, scale, zeros, axis=1)
    rank = b.type.rank
    return out.add("Transpose", b, perm=[*range(rank - 2), rank - 1, rank - 2])


@writes(ops.Pool, when=lambda op, x: not op.layout)
def pool(out: Writer, op: ops.Pool, x: Expr) -> str:
    window, is_sum = op.window, op.reducer == "sum"
    is_native = x.dtype in ("float32", "int8", "uint8") and not is_sum
    working = x.dtype if is_native else "float32" if is_sum or x.type.itemsize < 4 else "float64"
    data, pads = out.cast(x, x.dtype, working), window.padding
    if is_sum or not _suits_a_pool(window):
        data, pads = _padded(out, data, window, ops.reduction.identity(op.reducer, working))
    result = out.add("AveragePool" if is_sum else "MaxPool", data, **_geometry(window, pads))
    if is_sum:
        result = out.add("Mul", result, np.float32(math.prod(window.size)))
        result = result if x.type.is_float else out.add("Round", result)
    return out.cast(result, working, op.infer(x.type).dtype)


@writes(
    ops.AvgPool,
    when=lambda op, x: (
        x.type.is_float
        and not op.layout
        and _suits_a_pool(op.window)
        and (op.counted_padding == op.window.padding or not any(op.counted_padding))
    ),
)
def average_pool(out: Writer, op: ops.AvgPool, x: Expr) -> str:
    geometry = _geometry(op.window, op.window.padding)
    return out.add("AveragePool", x, count_include_pad=any(op.counted_padding), **geometry)


def _suits_a_pool(window: ops.Window) -> bool:
    """onnxruntime takes only padding that is narrower than the window."""
    widths = zip(window.padding, window.size * 2, strict=True)
    return all(isinstance(width, int) and width < size for width, size in widths)


def _padded(out: Writer, x: str, window: ops.Window, fill: np.ndarray) -> tuple[str, Shape]:
    if any(window.padding):
        x = out.add("Pad", x, out.sizes((0, 0, *window.before, 0, 0, *window.after)), fill)
    return x, (0,) * len(window.padding)


def _geometry(window: ops.Window, pads: Shape) -> dict[str, Shape]:
    geometry = {"kernel_shape": window.size, "strides": window.strides, "pads": pads}
    # onnxruntime fuses an AveragePool between roundings into an operator that has no dilations.
    return geometry if set(window.dilation) == {1} else geometry | {"dilations": window.dilation}


@writes(ops.Reduce)
def reduce(out: Writer, op: ops.Reduce, x: Expr) -> str:
    operands = out.cast(x, x.dtype, wide(x.dtype)), out.sizes(op.axes)
    result = out.add(f"Reduce{op.reducer.title()}", *operands, noop_with_empty_axes=1)
    if x.dtype == "bool":
        return out.add("Greater", result, np.int32(0))
    return out.cast(result, wide(x.dtype), x.dtype)


@writes(ops.Mean, when=lambda op, x: x.type.is_float and op.axes)
def mean(out: Writer, op: ops.Mean, x: Expr) -> str:
    return out.add("ReduceMean", x, out.sizes(op.axes))


@writes(ops.Scan, when=lambda op, x: op.reducer == "sum")
def running_sum(out: Writer, op: ops.Scan, x: Expr) -> str:
    operands = out.cast(x, x.dtype, wide(x.dtype)), np.int64(op.axis)
    return out.cast(out.add("CumSum", *operands, exclusive=op.exclusive), wide(x.dtype), x.dtype)


@writes(ops.Softmax, when=on_floats)
def softmax(out: Writer, op: ops.Softmax, x: Expr) -> str:
    return out.add("Softmax", x, axis=op.axis)


def _normalises_rows(op: ops.LayerNorm, x: Expr, *factors: Expr) -> bool:
    rows = x.shape[op.axes[0] :] if op.axes else ()
    is_trailing = op.axes == tuple(range(x.type.rank - len(rows), x.type.rank))
    return bool(rows) and is_trailing and all(f.shape in ((), rows) for f in factors)


@writes(ops.LayerNorm, when=_normalises_rows)
def layer_norm(out: Writer, op: ops.LayerNorm, x: Expr, *factors: Expr) -> str:
    rows = out.sizes(x.shape[op.axes[0] :])
    gamma, beta = (f if f.shape else out.add("Expand", f, rows) for f in factors)
    return out.add("LayerNormalization", x, gamma, beta, axis=op.axes[0], epsilon=op.epsilon)
