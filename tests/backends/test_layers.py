"""Convolutions, products, pools and reductions on each device, at awkward sizes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gq import ops
from gq.ir import Constant, Tuple
from tests.support import assert_matches_reference, random_array, var

seeds = st.integers(0, 2**32 - 1)
WEIGHT_DTYPE = {"uint8": "int8", "int8": "int8", "float32": "float32"}


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def windows(draw):
    size, dilation = draw(pairs(1, 4)), draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (2, 3)]))
    window = ops.Window(size, draw(pairs(1, 3)), draw(pairs(0, 2)) + draw(pairs(0, 2)), dilation)
    return window, tuple(reach + draw(st.integers(0, 9)) for reach in window.reach)


@pytest.mark.parametrize("dtype", WEIGHT_DTYPE)
@given(
    geometry=windows(),
    channels=st.sampled_from(
        [
            (1, 3, 16),
            (1, 16, 32),
            (1, 24, 40),
            (1, 7, 5),
            (1, 64, 70),
            (3, 4, 5),
            (32, 1, 1),
            (5, 1, 2),
        ]
    ),
    batch=st.integers(1, 3),
    filled=st.booleans(),
    seed=seeds,
)
def test_convolution(device, dtype, geometry, channels, batch, filled, seed):
    rng = np.random.default_rng(seed)
    (window, image), (groups, inputs, outputs) = geometry, channels
    x = var("x", (batch, groups * inputs, *image), dtype)
    weight = random_array(rng, (groups * outputs, inputs, *window.size), WEIGHT_DTYPE[dtype])
    fill = [random_array(rng, groups * inputs, dtype)] if filled else []
    conv = ops.Conv(window.strides, window.padding, window.dilation, groups)
    assert_matches_reference(conv(x, weight, *fill), device)


@pytest.mark.parametrize("dtype", WEIGHT_DTYPE)
@given(
    leading=st.sampled_from([(), (1,), (7,), (2, 33), (2, 3, 5), (130,)]),
    inputs=st.sampled_from([1, 3, 16, 60, 129, 512]),
    units=st.sampled_from([1, 2, 16, 67, 128]),
    seed=seeds,
)
def test_dense(device, dtype, leading, inputs, units, seed):
    weight = random_array(np.random.default_rng(seed), (units, inputs), WEIGHT_DTYPE[dtype])
    assert_matches_reference(ops.Dense()(var("x", (*leading, inputs), dtype), weight), device)


@pytest.mark.parametrize("dtype", WEIGHT_DTYPE)
@given(
    batches=st.sampled_from([((), ()), ((3,), (3,)), ((2, 3), (1, 3)), ((2, 1, 2), (3, 2))]),
    sizes=st.tuples(*[st.sampled_from([1, 5, 16, 64, 67])] * 3),
    transposed=st.booleans(),
)
def test_batch_matmul(device, dtype, batches, sizes, transposed):
    m, n, k = sizes
    a = var("a", (*batches[0], m, k), dtype)
    b = var("b", (*batches[1], *((k, n) if transposed else (n, k))), WEIGHT_DTYPE[dtype])
    product = ops.BatchMatmul()(a, ops.swap_last_axes(b) if transposed else b)
    assert_matches_reference(product, device)


@pytest.mark.parametrize(
    ("a", "b"),
    [("uint8", "uint8"), ("int16", "int8"), ("float64", "float64"), ("float16", "float16")],
)
def test_matrix_layers_of_other_dtypes_and_with_weights_as_inputs(device, a, b):
    conv = ops.Conv((2, 1), (1, 0, 0, 1), groups=2)(
        var("x", (2, 4, 5, 5), a), var("w", (6, 2, 2, 2), b)
    )
    assert_matches_reference(ops.Dense()(conv.astype(a), var("v", (3, 5), b)), device)


@pytest.mark.parametrize(
    ("reducer", "dtype"),
    [("max", "uint8"), ("sum", "int8"), ("sum", "float32"), ("max", "float32")],
)
@given(geometry=windows(), channels=st.sampled_from([1, 5, 16, 72]))
def test_pool(device, reducer, dtype, geometry, channels):
    window, image = geometry
    assert_matches_reference(
        ops.Pool(reducer, window)(var("x", (2, channels, *image), dtype)), device
    )


@pytest.mark.parametrize(
    ("reducer", "dtype"),
    [("sum", "float32"), ("max", "float32"), ("sum", "int32"), ("min", "uint8")],
)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((5, 1), (1,)),
        ((3, 33), (1,)),
        ((2, 2500), (1,)),
        ((2, 70, 19), (1,)),
        ((3, 4, 5, 6), (0, 2)),
    ],
)
def test_reduction(device, reducer, dtype, shape, axes):
    assert_matches_reference(ops.Reduce(reducer, axes)(var("x", shape, dtype)), device)


def requantized(sums, rng, *residual):
    channels = sums.shape[1]
    offset, multiplier = rng.integers(2**32, 2**38, channels), rng.integers(2**20, 2**22, channels)
    per_channel = [ops.along_axis(Constant(v), 1, sums.type.rank) for v in (offset, multiplier)]
    terms = [term for x in residual for term in (x, np.int32(2**30))]
    requantize = ops.Requantize("uint8", 0, 255)
    return requantize(per_channel[0], np.int32(32), sums, per_channel[1], *terms)


def test_residual_network(device, rng):
    def conv(x, channels, size, stride=1, groups=1):
        weight = random_array(rng, (channels, x.shape[1] // groups, size, size), "int8")
        return ops.Conv((stride, stride), (size // 2,) * 4, groups=groups)(x, weight)

    scale = np.full((3, 1, 1), 40, "float32")
    x = ops.Quantize("uint8", 0, 255, True)(var("x", (2, 3, 37, 41)), scale, np.int32(120))
    x = requantized(conv(x, 64, 7, 2), rng)
    x = ops.Pool("max", ops.Window((3, 3), (2, 2), (1,) * 4, (1, 1)))(x)
    for groups in (1, 32):
        inner = requantized(conv(requantized(conv(x, 32, 1), rng), 32, 3, groups=groups), rng)
        x = requantized(conv(inner, 64, 1), rng, x)
    pooled = requantized(ops.Reduce("sum", (2, 3))(x.astype("int32")), rng)
    logits = ops.Dense()(ops.reshape(pooled, (2, 64)), random_array(rng, (10, 64), "int8"))
    assert_matches_reference(Tuple([logits.astype("float32") * 0.5, x]), device)


@pytest.mark.parametrize("tokens", [1, 37, 64])
def test_transformer_block(device, rng, tokens):
    def per_row(x):
        reach = ops.Reduce("max", (x.type.rank - 1,))(abs(x)) + 1e-9
        return ops.Quantize("int8", -127, 127, True)(x, 127 / reach, np.int32(0)), reach / 127

    def dense(x, units):
        q, scale = per_row(x)
        sums = ops.Dense()(q, random_array(rng, (units, x.shape[-1]), "int8"))
        return sums.astype("float32") * scale * (random_array(rng, units, "float32") / 600)

    def heads(x):
        q = ops.Quantize("int8", -127, 127, True)(x, np.float32(30), np.int32(0))
        return ops.transpose(ops.reshape(q, (2, tokens, 3, 32)), (0, 2, 1, 3))

    x = var("x", (2, tokens, 96))
    normal = ops.LayerNorm((2,))(x, *random_array(rng, (2, 96), "float32"))
    query, key, value = (heads(dense(normal, 96)) for _ in range(3))
    scores = ops.BatchMatmul()(query, key).astype("float32") * np.float32(2e-4)
    scores = ops.Where()(var("mask", (2, 1, 1, tokens), "bool"), scores, -1e30)
    weights = ops.Quantize("uint8", 0, 255, True)(
        ops.Softmax(axis=3)(scores), np.float32(255), np.int32(0)
    )
    context = ops.BatchMatmul()(weights, ops.swap_last_axes(value)).astype("float32") * 1e-4
    x = x + dense(ops.reshape(ops.transpose(context, (0, 2, 1, 3)), x.shape), 96)
    assert_matches_reference(x + dense(ops.Gelu(fast=True)(dense(x, 200)), 96), device)
