import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gq
from gq import nn, qnn
from gq.ops import same_padding
from tests.frontend.test_builders import direct_convolution, run
from tests.support import assert_matches_reference, random_array


def fixed_multiply(value, ratio, rounding):
    """In unbounded integers."""
    fraction, exponent = math.frexp(ratio)
    exact = Fraction(value * math.floor(fraction * 2**31 + 0.5)) * Fraction(2) ** (exponent - 31)
    if rounding == "TONEAREST" and exact < 0:
        return -math.floor(Fraction(1, 2) - exact)
    return math.floor(exact + Fraction(1, 2))


def scales(lowest, highest):
    fractions = st.one_of(st.just(1.0), st.floats(0.5, 1, width=32))
    return st.builds(math.ldexp, fractions, st.integers(lowest, highest))


@settings(max_examples=150)
@given(
    scales(-20, 15),
    scales(-15, 25),
    st.integers(-128, 255),
    st.integers(0, 127),
    st.sampled_from(["UPWARD", "TONEAREST"]),
    st.sampled_from(["int8", "uint8", "int16", "int32"]),
)
def test_requantize_is_exact_for_any_scales(scale, new_scale, zero, new_zero, rounding, dtype):
    x = np.array([*range(zero - 9, zero + 9), -(2**31), 2**31 - 1, 12345, -54321], np.int32)
    options = {"rounding": rounding, "out_dtype": dtype}
    actual = run(lambda x: qnn.requantize(x, scale, zero, new_scale, new_zero, **options), x)
    limits = np.iinfo(dtype)
    exact = (fixed_multiply(int(q) - zero, scale / new_scale, rounding) + new_zero for q in x)
    assert actual.tolist() == [min(max(value, limits.min), limits.max) for value in exact]


@pytest.mark.parametrize(("rounding", "expected"), [("UPWARD", [1, 0]), ("TONEAREST", [1, -1])])
def test_requantize_ties_along_an_axis(rounding, expected):
    x = np.array([[8, -8], [2, -2]], np.int32)
    actual = run(lambda x: qnn.requantize(x, [1, 4], 0, 16, 0, axis=0, rounding=rounding), x)
    assert actual.tolist() == [expected, expected]


def test_a_zero_output_scale_is_an_error():
    with pytest.raises(gq.GraphError, match="output scale is zero"):
        qnn.requantize(gq.var("x", shape=(1,), dtype="int32"), 1, 0, 0, 0)


def test_quantize_rounds_halves_away_and_dequantize_returns():
    x = np.array([[1.25, -1.25, 100], [2.5, -2.5, -100]], np.float32)
    parameters = gq.const([0.5, 1]), gq.const(10)
    q = run(lambda x: qnn.op.quantize(x, *parameters, axis=0, out_dtype="uint8"), x)
    assert q.tolist() == [[13, 7, 210], [13, 7, 0]]
    back = run(lambda q: qnn.op.dequantize(q, *parameters, axis=0), q)
    assert back.tolist() == [[1.5, -1.5, 100], [3, -3, -10]]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("groups", [1, 4])
def test_conv2d_pads_with_the_zero_point(rng, dtype, groups):
    x, w = (
        random_array(rng, shape, dtype) // 4 for shape in [(1, 4, 6, 7), (4, 4 // groups, 3, 3)]
    )
    top, left, bottom, right = padding = same_padding((6, 7), (3, 3), (2, 2))
    assert padding == (0, 1, 1, 1)
    centred = np.pad(x.astype(int) - 5, [(0, 0), (0, 0), (top, bottom), (left, right)])
    expected = direct_convolution(
        centred, w.astype(int) - np.arange(4).reshape(4, 1, 1, 1), 2, groups
    )

    def build(x, w):
        geometry = {"strides": 2, "padding": padding, "groups": groups}
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        return qnn.conv2d(x, w, 5, np.arange(4), 1.0, 1.0, (3, 3), 4, **geometry, **layouts)

    actual = run(build, x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0))
    np.testing.assert_array_equal(actual.transpose(0, 3, 1, 2), expected)


def test_dense_and_batch_matmul(rng):
    x, w = random_array(rng, (2, 3, 5), "uint8"), random_array(rng, (4, 5), "int8")
    expected = (x.astype(int) - 3) @ (w.astype(int) + 2).T
    assert (run(lambda x, w: qnn.dense(x, w, 3, -2, 1, 1, 4), x, w) == expected).all()
    assert (run(lambda x, w: qnn.batch_matmul(x, w, 3, -2, 1, 1), x, w[None]) == expected).all()


@pytest.mark.parametrize(
    ("build", "function"), [(qnn.add, np.add), (qnn.subtract, np.subtract), (qnn.mul, np.multiply)]
)
def test_arithmetic_is_within_a_step_of_the_real_result(rng, build, function):
    a, b = random_array(rng, (2, 2, 50), "uint8")
    actual = run(lambda a, b: build(a, b, 0.03, 100, 0.02, 120, 0.04, 90), a, b)
    expected = np.clip(function((a - 100.0) * 0.03, (b - 120.0) * 0.02) / 0.04 + 90, 0, 255)
    assert actual.dtype == np.uint8 and abs(actual - expected).max() <= 1


def test_concatenate_brings_each_part_to_the_output_scale():
    a = np.array([4, 200], np.uint8)
    actual = run(lambda a: qnn.concatenate((a, a), (1, 2), (0, 2), 1, 0, axis=0), a)
    assert actual.tolist() == [4, 200, 4, 255]


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("rounding", ["UPWARD", "TONEAREST"])
def test_a_qnn_layer_is_one_launch_of_an_int8_kernel(rng, device, rounding):
    x = gq.var("x", shape=(1, 6, 6, 16), dtype="uint8")
    w = gq.const(random_array(rng, (3, 3, 16, 16), "uint8"))
    y = qnn.conv2d(x, w, 9, 128, 1, 1, padding=1, data_layout="NHWC", kernel_layout="HWIO")
    y = nn.bias_add(y, gq.const(np.arange(16)), axis=3)
    y = qnn.requantize(y, rng.random(16), 0, 512, 7, rounding=rounding, out_dtype="uint8")
    graph = gq.clip(y, 7, 255)
    (launch,) = gq.build(graph, device).launches()
    assert launch.steps[0].weights.dtype == "int8"
    assert_matches_reference(graph, device)
    assert not any("qnn" in name for name in gq.testing.count_ops(gq.transform.Legalize()(graph)))


@pytest.mark.parametrize(
    ("values", "narrow", "shift"),
    [
        ([1000, -1000, -7], [125, -125, 0], 3),
        ([128], [127], 0),
        ([0, 0], [0, 0], 0),
        ([2**21 + 1], [64], 15),
        ([-(2**31), 2**31 - 1], [-128, 127], 24),
    ],
)
def test_the_run_time_shift_quantizer(values, narrow, shift):
    y, largest, lowest, actual = run(qnn.shift_quantize, np.array(values, np.int32))
    assert (y.dtype, y.tolist(), actual) == (np.int8, narrow, shift)
    assert (largest, lowest) == (min(max(map(abs, values)), 2**31 - 1), min(values))


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_the_shift_quantizer_runs_on_kernels(device):
    assert_matches_reference(qnn.shift_quantize(gq.var("x", shape=(3, 50), dtype="int32")), device)
