"""Quantized layers with random weights, whose outputs spread over their 8-bit range."""

import math

import numpy as np

from gq import ops
from gq.ir import Constant
from tests.support import random_array, var


def per_channel(values, like):
    axis = 1 if like.type.rank == 4 else like.type.rank - 1
    return ops.along_axis(Constant(values), axis, like.type.rank)


def requantize(rng, sums, depth, residual=None, dtype="uint8"):
    channels = sums.shape[1 if sums.type.rank == 4 else -1]
    typical = 2**32 / (200 * math.sqrt(depth))
    multiplier = per_channel((typical * rng.uniform(0.5, 1, channels)).astype(np.int64), sums)
    offset = per_channel(rng.integers(0, 2**38, channels), sums)
    extra = [] if residual is None else [residual, np.int32(2**30)]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return ops.Requantize(dtype, low, high)(offset, np.int32(32), sums, multiplier, *extra)


def quantize(x, factor, dtype="uint8", zero_point=0):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return ops.Quantize(dtype, low, high, True)(x, np.float32(factor), np.int32(zero_point))


def dequantize(rng, sums, depth):
    channels = sums.shape[1 if sums.type.rank == 4 else -1]
    scale = (rng.uniform(0.5, 1, channels) / (5000 * math.sqrt(depth))).astype(np.float32)
    bias = random_array(rng, channels, "float32")
    return sums.astype("float32") * per_channel(scale, sums) + per_channel(bias, sums)


def conv(rng, x, channels, size=1, stride=1, *, groups=1, filled=False, padding=None, finish=None):
    """`finish` is None for a requantize, a tensor for one with a residual, or an activation."""
    weight = random_array(rng, (channels, x.shape[1] // groups, size, size), "int8")
    fill = [random_array(rng, x.shape[1], x.dtype)] if filled else []
    pads = (size // 2 if padding is None else padding,) * 4
    sums = ops.Conv((stride, stride), pads, groups=groups)(x, weight, *fill)
    if isinstance(finish, ops.Composite):
        return quantize(finish(dequantize(rng, sums, weight[0].size)), 60, zero_point=20)
    return requantize(rng, sums, weight[0].size, finish)


def image(*shape, dtype="uint8"):
    """An NCHW tensor that is already stored channels-last."""
    batch, channels, height, width = shape
    return ops.transpose(var("x", (batch, height, width, channels), dtype), (0, 3, 1, 2))


def dense(rng, rows, depth, units, dtype="int8"):
    weight = random_array(rng, (units, depth), "float32" if dtype == "float32" else "int8")
    return ops.Dense()(var("x", (rows, depth), dtype), weight)


def per_row(x):
    """Eight bits, and the scale of each row."""
    reach = ops.Reduce("max", (x.type.rank - 1,))(abs(x)) + 1e-9
    return ops.Quantize("int8", -127, 127, True)(x, 127 / reach, np.int32(0)), reach / 127


def stem(rng, shape, channels=64, size=7, pooled=True):
    pixels = quantize(var("x", shape), 40, zero_point=120)
    x = conv(rng, pixels, channels, size, 2, filled=True)
    return ops.Pool("max", ops.Window((3, 3), (2, 2), (1,) * 4, (1, 1)))(x) if pooled else x


def bottleneck(rng, x, width, channels, stride=1):
    inner = conv(rng, conv(rng, x, width), width, 3, stride)
    same = stride == 1 and x.shape[1] == channels
    return conv(rng, inner, channels, finish=x if same else conv(rng, x, channels, 1, stride))


def inverted_residual(rng, x, width, channels, size=3, stride=1, activation=None):
    wide = conv(rng, x, width, finish=activation)
    wide = conv(rng, wide, width, size, stride, groups=width, filled=True, finish=activation)
    same = stride == 1 and x.shape[1] == channels
    return conv(rng, wide, channels, finish=x if same else None)


def excite_and_project(rng, x, channels):
    """The end of a squeeze-and-excitation block: a gate for each image and channel, then 1x1."""
    gated = x.astype("float32") * var("gate", (*x.shape[:2], 1, 1))
    return conv(rng, quantize(gated, 0.4, zero_point=100), channels)


def attention(batch, heads, tokens, width, masked=False):
    """From one tensor that holds queries, keys and values, to the merged heads in 8 bits."""
    merged = var("x", (batch, tokens, 3 * heads * width), "int8")

    def part(index):
        start = index * heads * width
        own = ops.slice_axis(merged, 2, start, start + heads * width)
        return ops.transpose(ops.reshape(own, (batch, tokens, heads, width)), (0, 2, 1, 3))

    scores = ops.BatchMatmul()(part(0), part(1)).astype("float32") * np.float32(5e-5)
    if masked:
        scores = scores + var("mask", (batch, 1, 1, tokens))
    weights = quantize(ops.Softmax(axis=3, fast=True)(scores), 255)
    context = ops.BatchMatmul()(weights, ops.swap_last_axes(part(2))).astype("float32")
    joined = ops.transpose(quantize(context, 1 / 255, "int8"), (0, 2, 1, 3))
    return ops.reshape(joined, (batch, tokens, heads * width))
