import math

import numpy as np
import pytest

import gq
from gq import nn

X = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32) * 3
ROW = np.array([0.5, -2.5, 2.5, 1, -7, 3], np.float32)
INTEGERS = np.array([7, -7, 0, 100, -128, 1], np.int32)
DIVISORS = np.array([[2], [-3]], np.int32)
IMAGE = np.random.default_rng(1).normal(size=(2, 4, 5, 7)).astype(np.float32)


def run(build, *arrays):
    inputs = [gq.var(f"x{i}", shape=a.shape, dtype=a.dtype) for i, a in enumerate(arrays)]
    return gq.create_executor().evaluate(gq.Function(inputs, build(*inputs)))(*arrays)


def check(build, expected, *arrays):
    actual = run(build, *arrays).numpy()
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "negative",
        "sign",
        "sqrt",
        "exp",
        "log",
        "log2",
        "tanh",
        "sin",
        "cos",
        "atan",
        "floor",
        "ceil",
        "trunc",
        "isnan",
        "copy",
    ],
)
def test_unary_operators_equal_numpy(name):
    x = abs(X) if name in ("sqrt", "log", "log2") else X
    check(getattr(gq, name), getattr(np, name)(x), x)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "subtract",
        "multiply",
        "floor_divide",
        "maximum",
        "minimum",
        "bitwise_and",
        "bitwise_or",
        "bitwise_xor",
        "equal",
        "not_equal",
        "less",
        "less_equal",
        "greater",
        "greater_equal",
        "logical_and",
        "logical_or",
        "logical_xor",
    ],
)
def test_binary_operators_broadcast_like_numpy(name):
    check(getattr(gq, name), getattr(np, name)(INTEGERS, DIVISORS), INTEGERS, DIVISORS)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "max", "min", "mean", "variance", "std", "argmax", "argmin"]
)
@pytest.mark.parametrize(
    ("options", "axis"),
    [({}, None), ({"axis": -1, "keepdims": True}, 2), ({"axis": [0, 2], "exclude": True}, 1)],
)
def test_reductions_equal_numpy(name, options, axis):
    expected = getattr(np, name.removesuffix("iance"))(X / 3, axis, keepdims="keepdims" in options)
    check(lambda x: getattr(gq, name)(x, **options), expected, X / 3)


CASES = [
    (gq.round, [1, -3, 3, 1, -7, 3], ROW),
    (gq.erf, [math.erf(x) for x in ROW], ROW),
    (gq.sigmoid, 1 / (1 + np.exp(-X)), X),
    (gq.rsqrt, abs(X) ** -0.5, abs(X)),
    (gq.power, abs(X / 3) ** ROW, abs(X / 3), ROW),
    (gq.divide, np.trunc(INTEGERS / DIVISORS), INTEGERS, DIVISORS),
    (gq.mod, np.fmod(INTEGERS, DIVISORS), INTEGERS, DIVISORS),
    (gq.floor_mod, INTEGERS % DIVISORS, INTEGERS, DIVISORS),
    (gq.bitwise_not, ~INTEGERS, INTEGERS),
    (gq.logical_not, INTEGERS == 0, INTEGERS),
    (lambda x: gq.left_shift(gq.right_shift(x, gq.const(2)), 3), INTEGERS >> 2 << 3, INTEGERS),
    (lambda x: (1 - x) * 2 / -x, (1 - X) * 2 / -X, X),
    (lambda x: gq.clip(x, -np.inf, 1), np.minimum(X, 1), X),
    (lambda x: gq.clip(x, a_min=-7.9, a_max=np.inf), np.maximum(INTEGERS, -7), INTEGERS),
    (lambda x: gq.cast(x, "int8"), X.astype(np.int8), X),
    (lambda x: gq.where(x, 1.0, -1.0), np.where(INTEGERS, 1, -1), INTEGERS),
    (lambda x: gq.all(x) | gq.any(x), True, INTEGERS),
    (lambda x: gq.variance(x, 1, unbiased=True), X.var(1, ddof=1), X),
    (lambda x: gq.add(*gq.mean_variance(x, 1)), X.mean(1) + X.var(1), X),
    (lambda x: gq.expand_dims(x, -1, 2), X[..., None, None], X),
    (lambda x: gq.squeeze(gq.expand_dims(x, 1)), X, X),
    (gq.reshape_like, X.reshape(6, 8), X, np.zeros((6, 8), np.int8)),
    (gq.transpose, X.reshape(2, 2, 2, 1, 3, 2).T, X.reshape(2, 2, 2, 1, 3, 2)),
    (lambda x: gq.concatenate(gq.Tuple([x, -x]), -1), np.concatenate([X, -X], -1), X),
    (lambda x: gq.stack([x, -x], 1), np.stack([X, -X], 1), X),
    (lambda x: gq.split(x, 3, -1)[1], X[..., 2:4], X),
    (lambda x: gq.TupleGetItem(gq.split(x, [1, 3], 1).astuple(), 2), X[:, 3:], X),
    (lambda x: gq.strided_slice(x, [0, 3], [9, None, 5], [1, -2]), X[:, 3::-2, :5], X),
    (
        lambda x: gq.strided_slice(x, [1, 1], [2, -1], axes=[2, 1], slice_mode="size"),
        X[:, 1:, 1:3],
        X,
    ),
    (gq.slice_like, X[:1, :3], X, X[:1, :3, 0]),
    (lambda x: gq.reverse(gq.repeat(x, 2, 1), 2), X.repeat(2, 1)[..., ::-1], X),
    (lambda x: gq.tile(x, (2, 1, 1, 3)), np.tile(X, (2, 1, 1, 3)), X),
    (lambda x, i: gq.take(x, i, 1), X.take(INTEGERS, 1, mode="clip"), X, INTEGERS),
    (lambda x, i: gq.take(x, i, mode="wrap"), X.take(INTEGERS, mode="wrap"), X, INTEGERS),
    (
        lambda x: gq.full_like(x, 2) + gq.ones((6,), "float32") * gq.arange(6),
        0 * X + 2 + range(6),
        X,
    ),
    (gq.shape_of, X.shape, X),
    (lambda x: gq.layout_transform(x, "NCW", "NCW2c"), X.reshape(2, 2, 2, 6).swapaxes(2, 3), X),
    (lambda x: nn.softmax(x, 1), softmax(X, 1), X),
    (nn.log_softmax, np.log(softmax(X, -1)), X),
    (lambda x: nn.leaky_relu(x, 0.25), np.maximum(X, X / 4), X),
    (lambda x, a: nn.prelu(x, a, 2), np.where(X < 0, X * ROW, X), X, ROW),
    (nn.hardswish, X * np.clip(X + 3, 0, 6) / 6, X),
    (nn.batch_flatten, X.reshape(2, 24), X),
    (nn.bias_add, X + ROW[:4, None], X, ROW[:4]),
    (nn.dense, X @ X[0].T, X, X[0]),
    (nn.matmul, X[1] @ X[0].T, X[1], X[0].T),
    (nn.batch_matmul, X @ X[0].T, X, X[:1]),
    (lambda a, b: nn.batch_matmul(a, b, "", True, False), X.mT @ X, X, X),
    (
        lambda x: nn.pad(x, [(1, 2), (-1, 1)], 7),
        np.pad(X[0, :, 1:], [(1, 2), (0, 1)], constant_values=7),
        X[0],
    ),
    (lambda x: nn.pad(x, [(2, 1)], pad_mode="reflect"), np.pad(ROW, (2, 1), "reflect"), ROW),
    (lambda x: nn.upsampling(x, 2, 3), IMAGE.repeat(2, 2).repeat(3, 3), IMAGE),
    (
        lambda x: nn.upsampling(x, 1, 2, method="bilinear", align_corners=True),
        np.interp(np.linspace(0, 5, 12), range(6), ROW).reshape(1, 1, 1, 12),
        ROW.reshape(1, 1, 1, 6),
    ),
    (nn.layer_norm, normalised(X, 2) * ROW + ROW, X, ROW, ROW),
    (
        lambda x, g: nn.instance_norm(x, g, g, center=False),
        normalised(X, 2) * ROW[:4, None],
        X,
        ROW[:4],
    ),
    (
        lambda x, g: nn.group_norm(x, g, g, 2, scale=False),
        normalised(X.reshape(2, 2, 12), 2).reshape(X.shape) + ROW[:4, None],
        X,
        ROW[:4],
    ),
    (
        lambda x, g: nn.batch_norm(x, g, g, g, g * g, -1)[0],
        (X - ROW) / (ROW**2 + 1e-5) ** 0.5 * ROW + ROW,
        X,
        ROW,
    ),
    (lambda x: nn.l2_normalize(x, 1e-3, [1]), X / np.linalg.norm(X, axis=1, keepdims=True), X),
    (lambda x: nn.max_pool1d(x, 2, 2), X.reshape(2, 4, 3, 2).max(-1), X),
    (
        lambda x: nn.avg_pool1d(x, 4, 4, ceil_mode=True),
        np.stack([X[..., :4].mean(2), X[..., 4:].mean(2)], 2),
        X,
    ),
    (
        lambda x: nn.avg_pool1d(x, 8, padding=1, count_include_pad=True),
        X.sum(2, keepdims=True) / 8,
        X,
    ),
    (
        lambda x: nn.avg_pool3d(x, (4, 5, 7)),
        IMAGE[None].mean((2, 3, 4), keepdims=True),
        IMAGE[None],
    ),
    (lambda x: nn.global_avg_pool2d(x, "NHWC"), IMAGE.mean((1, 2), keepdims=True), IMAGE),
    (nn.global_max_pool2d, IMAGE.max((2, 3), keepdims=True), IMAGE),
    (
        lambda x: nn.adaptive_avg_pool2d(x, (5, 2)),
        np.stack([IMAGE[..., :4].mean(3), IMAGE[..., 3:].mean(3)], 3),
        IMAGE,
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_operators_equal_numpy(case):
    check(*case)


def test_hardswish_keeps_float16():
    x = X.astype(np.float16)
    actual = run(lambda x: x * (gq.clip(x + 3, 0, 6) / 6), x)
    np.testing.assert_array_equal(actual.numpy(), x * (np.clip(x + 3, 0, 6) / 6), strict=True)


@pytest.mark.parametrize(
    ("codes", "shape"),
    [
        ((4, 0, 2), (4, 3, 2)),
        ((-1, 0), (8, 3)),
        ((2, -2, 1), (2, 3, 4, 1)),
        ((-3, 4), (6, 4)),
        ((0, 0, -4, -1, 2), (2, 3, 2, 2)),
        (-1, (24,)),
    ],
)
def test_reshape_codes(codes, shape):
    assert gq.reshape(gq.var("x", shape=(2, 3, 4)), codes).shape == shape


def direct_convolution(x, w, stride, groups):
    """Without padding, over any number of axes."""
    spatial = tuple(range(2, x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], spatial)
    windows = windows[
        (..., *[slice(None, None, stride)] * len(spatial), *[slice(None)] * len(spatial))
    ]
    summed = ([1, *range(x.ndim, windows.ndim)], range(1, w.ndim))
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.moveaxis(np.tensordot(a, b, summed), -1, 1) for a, b in pairs], 1)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_and_its_transpose_are_adjoint(rng, rank, groups):
    x, w = (
        rng.random(shape, np.float32)
        for shape in [(2, 4, *[5] * rank), (6, 4 // groups, *[3] * rank)]
    )
    options = {"strides": 2, "padding": 1, "groups": groups}
    y = direct_convolution(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * rank), w, 2, groups)
    check(lambda *args: getattr(nn, f"conv{rank}d")(*args, **options), y, x, w)
    z = rng.random(y.shape, np.float32)
    back = run(lambda *args: getattr(nn, f"conv{rank}d_transpose")(*args, **options), z, w)
    np.testing.assert_allclose(np.vdot(back, x), np.vdot(y, z), rtol=1e-5)


def test_a_depthwise_weight_may_have_a_multiplier_axis(rng):
    w = rng.random((4, 2, 3, 3), np.float32)
    expected = direct_convolution(IMAGE, w.reshape(8, 1, 3, 3), 1, 4)
    check(lambda x, w: nn.conv2d(x, w, groups=4, channels=8), expected, IMAGE, w)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda x, w: nn.conv2d(x, w, channels=6, kernel_size=(3, 1), groups=2), (6, 2, 3, 1)),
        (lambda x, w: nn.conv2d(x, w, 1, 0, 1, 1, 6, 3, "NHWC", "HWIO"), (3, 3, 8, 6)),
        (lambda x, w: nn.conv2d_transpose(x, w, channels=6, kernel_size=2, groups=2), (4, 3, 2, 2)),
        (lambda x, w: nn.dense(x, w, units=5), (5, 8)),
        (lambda x, w: nn.bias_add(x, w, axis=2), (7,)),
        (lambda x, w: nn.batch_norm(x, w, w, w, w)[0], (4,)),
    ],
)
def test_undeclared_weights_get_their_shapes(build, shape):
    w = gq.var("w")
    result = build(gq.var("x", shape=(gq.Any(), 4, 7, 8), dtype="float16"), w)
    assert w.checked_type == gq.TensorType(shape, "float16") and str(result.shape[0]) == "x_0"


def test_integer_layers_sum_in_int32_and_a_weight_may_declare_its_dtype_alone():
    w = gq.var("w", dtype="int8")
    assert nn.dense(gq.var("x", shape=(1, 3), dtype="uint8"), w, 2).dtype == "int32"
    assert w.type == gq.TensorType((2, 3), "int8")


def test_constants_are_copies_and_default_to_32_bits():
    array = np.zeros(2)
    constant = gq.const(array)
    array[0] = 1
    assert (constant.dtype, gq.const(1).dtype, constant.data[0]) == ("float32", "int32", 0)
    with pytest.raises(gq.GraphError, match="does not fit in int32"):
        gq.const(2**40)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("add", lambda x: x + gq.var("y", shape=(3,))),
        ("multiply", lambda x: gq.multiply(x, gq.const(1))),
        ("nn.conv2d", lambda x: nn.conv2d(x, gq.var("w", shape=(8, 3, 3, 3)))),
        ("nn.conv2d", lambda x: nn.conv2d(x, gq.var("w", shape=(8, 4, 3, 3)), channels=5)),
        ("nn.conv2d", lambda x: nn.conv2d(x, gq.var("w", shape=(8, 4, 3, 3)), kernel_size=1)),
        ("nn.conv2d", lambda x: nn.conv2d(x, gq.var("w", shape=(8, 4, 3, 3)), padding=(1, 1, 1))),
        ("nn.conv2d", lambda x: nn.conv2d(x, gq.var("w", shape=(4,)), groups=4)),
        ("nn.conv2d", lambda x: nn.conv2d(x, gq.var("w"), channels=8)),
        ("nn.conv1d", lambda x: nn.conv1d(x, gq.var("w"), channels=8, kernel_size=1)),
        ("nn.conv2d_transpose", lambda x: nn.conv2d_transpose(x, gq.var("w", shape=(3, 3, 1, 1)))),
        ("nn.conv2d_transpose", lambda x: nn.conv2d_transpose(x, gq.var("w", shape=(4,)))),
        ("nn.dense", lambda x: nn.dense(x, gq.var("w", shape=(2, 2)))),
        ("nn.dense", lambda x: nn.dense(x, gq.var("w"))),
        ("nn.bias_add", lambda x: nn.bias_add(x, gq.var("b", shape=(1,)))),
        ("nn.batch_norm", lambda x: nn.batch_norm(x, *[gq.var("g", shape=(5,))] * 4)),
        ("nn.max_pool2d", lambda x: nn.max_pool2d(x, 9)),
        ("nn.softmax", lambda x: nn.softmax(x, 4)),
        ("reshape", lambda x: gq.reshape(x, (-1, 9))),
        ("squeeze", lambda x: gq.squeeze(x, 1)),
        ("split", lambda x: gq.split(x, 3, 1)),
        ("concatenate", lambda x: gq.concatenate([x, gq.transpose(x)], 0)),
        ("left_shift", lambda x: gq.left_shift(x, x)),
        ("qnn.requantize", lambda x: gq.qnn.requantize(x, 1.0, 0, 1.0, 0)),
    ],
)
def test_an_ill_typed_graph_fails_where_it_is_built(name, build):
    with pytest.raises(gq.GraphError) as failure:
        build(gq.var("x", shape=(2, 4, 5, 7)))
    assert str(failure.value).startswith(f"{name}(Tensor[(2, 4, 5, 7), float32]")
