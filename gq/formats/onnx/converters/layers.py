"""Convolutions, matrix products and pools."""

from gq import ops
from gq.formats.onnx.node import Node, converts, scalar
from gq.ir import Call, Constant, Expr, Kind, Shape, TensorType, dims, require


def sliding_window(node: Node, spatial: Shape, size: tuple[int, ...]) -> ops.Window:
    """The node's window, with `auto_pad` turned into explicit padding."""
    rank = len(size)
    strides, dilation = (node.get(name, ()) or (1,) * rank for name in ("strides", "dilations"))
    bare = ops.Window(size, strides, (0,) * 2 * rank, dilation)
    mode = node.get("auto_pad", "NOTSET")
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        padding = ops.same_padding(spatial, bare.reach, strides)
        padding = padding if mode == "SAME_UPPER" else padding[rank:] + padding[:rank]
    else:
        padding = bare.padding if mode == "VALID" else node.get("pads", ()) or bare.padding
    return ops.Window(size, strides, padding, dilation)


def convolution_op(node: Node, x: Expr, weight: Expr) -> ops.Conv:
    window = sliding_window(node, x.shape[2:], TensorType(weight.shape[2:]).concrete_shape)
    return ops.Conv(window.strides, window.padding, window.dilation, node.get("group", 1))


@converts("Conv")
def convolution(node: Node, x: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    return _with_channel_bias(convolution_op(node, x, weight)(x, weight), bias)


@converts("ConvTranspose")
def transposed_convolution(node: Node, x: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    spatial = x.shape[2:]
    window = sliding_window(node, spatial, TensorType(weight.shape[2:]).concrete_shape)
    extra: Shape = node.get("output_padding", (0,) * len(spatial))
    mode, padding = node.get("auto_pad", "NOTSET"), window.padding
    target = node.get("output_shape", ())[-len(spatial) :]
    if mode.startswith("SAME") and not target:
        target = [size * stride for size, stride in zip(spatial, window.strides, strict=True)]
    if target:
        axes = zip(spatial, window.strides, window.reach, extra, target, strict=True)
        excess = [(n - 1) * step + reach + more - goal for n, step, reach, more, goal in axes]
        totals = [dims.maximum(total, 0) for total in excess]
        extra = tuple(
            e + kept - total for e, kept, total in zip(extra, totals, excess, strict=True)
        )
        less, more = (t // 2 for t in totals), (t - t // 2 for t in totals)
        padding = (*less, *more) if mode == "SAME_UPPER" else (*more, *less)
    op = ops.ConvTranspose(window.strides, padding, window.dilation, extra, node.get("group", 1))
    return _with_channel_bias(op(x, weight), bias)


def _with_channel_bias(x: Expr, bias: Expr | None) -> Expr:
    return x + ops.along_axis(bias, 1, x.type.rank) if bias else x


@converts("Gemm")
def gemm(node: Node, a: Expr, b: Expr, c: Expr | None = None) -> Expr:
    require(b.type.rank == 2, "its second operand must be a matrix")
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    a = ops.swap_last_axes(a) if node.get("transA", 0) and a.type.rank > 1 else a
    b = ops.swap_last_axes(b) if node.get("transB", 0) else b
    if alpha != 1 and isinstance(node.folder.fold(b), Constant) and b.type.is_float:
        b, alpha = node.folder.fold(b * alpha), 1
    product = matrix_product(a, b).astype(a.dtype)
    product = product if alpha == 1 else product * scalar(alpha, a)
    if c is None or beta == 0:
        return product
    c = ops.reshape(c, c.shape[1:]) if c.type.rank == 2 and c.shape[0] == 1 else c
    return product + (c if beta == 1 else c * scalar(beta, c))


@converts("MatMul")
def matmul(node: Node, a: Expr, b: Expr) -> Expr:
    return matrix_product(a, b).astype(a.dtype)


def matrix_product(a: Expr, b: Expr) -> Expr:
    """NumPy's `a @ b`."""
    if b.type.rank == 1:
        return ops.reshape(matrix_product(a, ops.reshape(b, (*b.shape, 1))), a.shape[:-1])
    if a.type.rank == 1:
        rows = matrix_product(ops.reshape(a, (1, *a.shape)), b)
        return ops.reshape(rows, b.shape[:-2] + b.shape[-1:])
    b = ops.swap_last_axes(b)
    if not is_weight(b) or any(size != 1 for size in b.shape[:-2]):
        return ops.BatchMatmul()(a, b)
    a = ops.reshape(a, (1,) * (b.type.rank - a.type.rank) + a.shape)
    return ops.Dense()(a, ops.reshape(b, b.shape[-2:]))


def is_weight(node: Expr) -> bool:
    """True for a constant, which may be stored as integers or under a view."""
    while isinstance(node, Call) and (
        node.op.kind is Kind.VIEW or isinstance(node.op, ops.Dequantize)
    ):
        node = node.args[0]
    return isinstance(node, Constant)


@converts("MaxPool", note="without the indices")
def max_pool(node: Node, x: Expr) -> Expr:
    return ops.Pool("max", _pool_window(node, x))(x)


@converts("AveragePool")
def average_pool(node: Node, x: Expr) -> Expr:
    window = _pool_window(node, x)
    if not node.get("count_include_pad", 0):
        return ops.AvgPool(window, (0,) * len(window.padding))(x)
    stated = sliding_window(node, x.shape[2:], window.size).padding
    counted = tuple(map(dims.minimum, stated, window.padding))
    return ops.AvgPool(window, counted)(x)


@converts("LpPool")
def norm_pool(node: Node, x: Expr) -> Expr:
    order = node.get("p", 2)
    return root(ops.Pool("sum", _pool_window(node, x))(magnitude_power(x, order)), order)


def _pool_window(node: Node, x: Expr) -> ops.Window:
    window = sliding_window(node, x.shape[2:], node.get("kernel_shape"))
    return ops.with_ceil_mode(window, x.shape[2:]) if node.get("ceil_mode", 0) else window


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Expr) -> Expr:
    reducer = "max" if node.op_type == "GlobalMaxPool" else "mean"
    return ops.reduce(reducer, x, range(2, x.type.rank), keepdims=True)


@converts("GlobalLpPool")
def global_norm_pool(node: Node, x: Expr) -> Expr:
    order = node.get("p", 2)
    return root(ops.reduce("sum", magnitude_power(x, order), range(2, x.type.rank), True), order)


def magnitude_power(x: Expr, order: int) -> Expr:
    return abs(x) if order == 1 else x * x if order == 2 else ops.Power()(abs(x), order)


def root(x: Expr, order: int) -> Expr:
    return x if order == 1 else ops.Sqrt()(x) if order == 2 else ops.Power()(x, 1 / order)
