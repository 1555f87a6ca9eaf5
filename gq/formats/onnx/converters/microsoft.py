"""The fused operators that onnxruntime's optimiser leaves in a model."""

import math

import numpy as np

from gq import ops
from gq.formats.onnx.converters.layers import convolution, gemm, matrix_product
from gq.formats.onnx.converters.movement import diagonal_offsets
from gq.formats.onnx.converters.normalization import inverse_rms
from gq.formats.onnx.converters.quantized import integer_matmul_to_float
from gq.formats.onnx.node import MICROSOFT, Node, converts, padded, scalar, supported
from gq.ir import Dim, Expr, dims

_PLAIN_ACTIVATIONS = {"Relu": ops.Relu(), "Sigmoid": ops.Sigmoid(), "Tanh": ops.Tanh()}
_NO_CACHE = "without a key cache or rotary embedding"


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def biased_gelu(node: Node, x: Expr, bias: Expr | None = None) -> Expr:
    return (ops.TanhGelu() if node.op_type == "FastGelu" else ops.Gelu())(_plus(x, bias))


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: Node, x: Expr) -> Expr:
    alpha = node.get("alpha", 1.702)
    return ops.Silu()(x) if alpha == 1 else x * ops.Sigmoid()(x * alpha)


@converts("FusedConv", domain=MICROSOFT)
def fused_convolution(
    node: Node, x: Expr, weight: Expr, bias: Expr | None = None, residual: Expr | None = None
) -> Expr:
    total = _plus(convolution(node, x, weight, bias), residual)
    return _activated(node, total, node.get("activation_params", ()))


@converts("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: Node, a: Expr, b: Expr, c: Expr | None = None) -> Expr:
    parameters = node.get("activation_alpha", 0.0), node.get("activation_beta", 0.0)
    return _activated(node, gemm(node, a, b, c), parameters)


def _activated(node: Node, x: Expr, parameters: tuple[float, ...]) -> Expr:
    match name := node.get("activation", ""):
        case "":
            return x
        case "Clip":
            return ops.Clip(*parameters)(x)
        case "HardSigmoid":
            return ops.HardSigmoid(*parameters)(x)
        case "LeakyRelu":
            return ops.PRelu()(x, scalar(parameters[0], x))
    supported(name in _PLAIN_ACTIVATIONS, f"the fused activation {name!r}")
    return _PLAIN_ACTIVATIONS[name](x)


@converts("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: Node, a: Expr, b: Expr) -> Expr:
    def arranged(x: Expr, side: str) -> Expr:
        if node.get(f"transBatch{side}", 0):
            x = ops.transpose(x, [*range(1, x.type.rank - 1), 0, -1])
        return ops.swap_last_axes(x) if node.get(f"trans{side}", 0) and x.type.rank > 1 else x

    product, alpha = matrix_product(arranged(a, "A"), arranged(b, "B")), node.get("alpha", 1.0)
    return product if alpha == 1 else product * scalar(alpha, product)


@converts("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    node: Node, x: Expr, skip: Expr, gamma: Expr, beta: Expr | None = None, bias: Expr | None = None
) -> list[Expr]:
    total = _plus(x, bias) + skip
    op = _last_axis_norm(node, total)
    mean = ops.Mean(op.axes)(total)
    factor = inverse_rms(total - mean, op.axes, op.epsilon)
    return [op(total, gamma, beta or scalar(0, x)), mean, factor, total]


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    node: Node, x: Expr, skip: Expr, gamma: Expr, bias: Expr | None = None
) -> list[Expr]:
    total = _plus(x, bias) + skip
    op = _last_axis_norm(node, total)
    factor = inverse_rms(total, op.axes, op.epsilon)
    return [total * factor * gamma, factor * 0, factor, total]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    node: Node,
    ids: Expr,
    segments: Expr | None,
    word_table: Expr,
    position_table: Expr,
    segment_table: Expr | None,
    gamma: Expr,
    beta: Expr,
    mask: Expr | None = None,
    positions: Expr | None = None,
) -> list[Expr]:
    look_up = ops.Gather(0)
    positions = positions or ops.Arange(ids.shape[1])()
    total = look_up(word_table, ids) + look_up(position_table, positions)
    if segments and segment_table:
        total = total + look_up(segment_table, segments)
    lengths = ops.reduce("sum", ops.Equal()(mask, 1).astype("int32") if mask else ids * 0, [1])
    return [_last_axis_norm(node, total)(total, gamma, beta), lengths, total]


def _last_axis_norm(node: Node, x: Expr) -> ops.LayerNorm:
    return ops.LayerNorm((x.type.rank - 1,), node.get("epsilon", 1e-12))


@converts("Attention", domain=MICROSOFT, note=_NO_CACHE)
def projected_attention(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    past: Expr | None = None,
    score_bias: Expr | None = None,
    past_length: Expr | None = None,
) -> Expr:
    supported(past is None and not node.get("do_rotary", 0), "a key cache or rotary embedding")
    widths = node.get("qkv_hidden_sizes", (weight.shape[1] // 3,) * 3)
    projections = [matrix_product(x, part) for part in _thirds(weight, widths)]
    return _attend(node, projections, bias, mask, score_bias)


@converts("QAttention", domain=MICROSOFT, note=_NO_CACHE)
def quantized_attention(node: Node, *operands: Expr) -> Expr:
    x, weight, bias, x_scale, w_scale, mask, x_zero, w_zero, past = padded(operands, 9)
    supported(past is None and not node.get("do_rotary", 0), "a key cache or rotary embedding")
    packed = integer_matmul_to_float(node, x, weight, x_scale, w_scale, x_zero, w_zero)
    return _attend(node, _thirds(packed, [weight.shape[1] // 3] * 3), bias, mask, None)


@converts("MultiHeadAttention", domain=MICROSOFT, note=f"{_NO_CACHE}, and not packed")
def multi_head_attention(
    node: Node,
    query: Expr,
    key: Expr | None = None,
    value: Expr | None = None,
    bias: Expr | None = None,
    mask: Expr | None = None,
    score_bias: Expr | None = None,
    *cache: Expr | None,
) -> Expr:
    operands = [x for x in (query, key, value) if x and x.type.rank == 3]
    supported(len(operands) == 3 and not any(cache), "packed operands or a key cache")
    return _attend(node, operands, bias, mask, score_bias)


def _attend(
    node: Node, operands: list[Expr], bias: Expr | None, mask: Expr | None, score_bias: Expr | None
) -> Expr:
    heads = node.get("num_heads")
    if bias is not None:
        operands = list(map(_plus, operands, _thirds(bias, [x.shape[2] for x in operands])))
    query, key, value = (
        ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))
        for x in operands
    )
    scale = node.get("scale", 0.0) or 1 / math.sqrt(dims.resolve(query.shape[3], {}))
    scores = _plus(ops.BatchMatmul()(query, key) * scalar(scale, query), score_bias)
    if mask is not None:
        penalty = scalar(node.get("mask_filter_value", -10000.0), scores)
        scores = scores + ops.Where()(_visible_keys(mask, scores), 0, penalty)
    if node.get("unidirectional", 0):
        is_later = diagonal_offsets(scores.shape[2:]) > 0
        scores = ops.Where()(is_later, np.finfo(scores.dtype).min, scores)
    mixed = ops.transpose(matrix_product(ops.Softmax(axis=3)(scores), value), (0, 2, 1, 3))
    return ops.reshape(mixed, (*mixed.shape[:2], operands[2].shape[2]))


def _visible_keys(mask: Expr, scores: Expr) -> Expr:
    """From a mask of ones and zeros, or from each sample's length."""
    batch, _, queries, keys = scores.shape
    supported(mask.type.rank < 4 and dims.may_equal(mask.shape[0], batch), "this form of mask")
    if mask.type.rank == 1:
        return ops.Arange(keys, mask.dtype)() < ops.reshape(mask, (batch, 1, 1, 1))
    return ops.reshape(mask, (batch, 1, queries if mask.type.rank == 3 else 1, keys)) > 0


def _thirds(packed: Expr, widths: list[Dim]) -> list[Expr]:
    starts = 0, widths[0], widths[0] + widths[1]
    return [ops.window(packed, -1, *span) for span in zip(starts, widths, strict=True)]


def _plus(x: Expr, other: Expr | None) -> Expr:
    return x if other is None else x + other
