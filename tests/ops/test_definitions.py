"""The references against independent spellings, since every backend would share their mistakes."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gq import ops
from gq.ir import Constant, calls, evaluate
from gq.passes.expansion import expand_to_primitives
from tests.support import random_array, sums_near_ties, var

erf = np.vectorize(math.erf)
FUNCTIONS = {
    ops.Exp: np.exp,
    ops.Erf: erf,
    ops.Tanh: np.tanh,
    ops.Sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    ops.Silu: lambda x: x / (1 + np.exp(-x)),
    ops.Gelu: lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
}


@pytest.mark.parametrize(("fast", "tolerance"), [(False, 1e-6), (True, 4e-4)])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_function_accuracy(op, fast, tolerance):
    x = np.linspace(-80, 80, 20_001, dtype="float32")
    exact = FUNCTIONS[op](x.astype("float64"))
    np.testing.assert_allclose(evaluate(op(fast)(x)), exact, rtol=tolerance, atol=tolerance)


def test_mul_add_rounds_once(rng):
    a, b, c = sums_near_ties(rng)
    result = evaluate(ops.MulAdd()(a, b, c))
    assert (result != (a.astype("float64") * b + c).astype("float32")).any()
    neighbours = np.nextafter(result, np.float32([[-np.inf], [np.inf]]))
    for row in np.vstack([a, b, c, result, neighbours]).T.tolist():
        x, y, z, chosen, *others = map(Fraction, row)
        assert all(abs(x * y + z - chosen) <= abs(x * y + z - other) for other in others)


@np.errstate(all="ignore")
def test_log_and_exp_at_their_edges():
    x = np.array([-1, 0, 1e-44, 1e-10, 0.7, 1, 1.5, 3e38, np.inf, np.nan], "float32")
    np.testing.assert_allclose(evaluate(ops.Log()(x)), np.log(x), rtol=3e-7)
    x = np.array([-np.inf, -3e38, 100, np.nan], "float32")
    np.testing.assert_array_equal(evaluate(ops.Exp()(x)), [0, 0, np.inf, np.nan])


def test_quantize_rounds_half_to_even_before_the_zero_point():
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -np.inf, np.nan], "float32")
    operands = x, np.float32(1), np.int32(3)
    assert evaluate(ops.Quantize("uint8", 0, 255)(*operands)).tolist() == [3, 5, 5, 3, 1, 255, 0, 0]
    away = ops.Quantize("int8", -127, 127, ties_away=True)
    assert evaluate(away(*operands)).tolist() == [4, 5, 6, 2, 1, 127, -127, -127]


@settings(max_examples=300)
@given(
    sums=st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=8),
    multipliers=st.tuples(*[st.integers(0, 31).flatmap(lambda n: st.integers(0, 2**n - 1))] * 2),
    offset=st.integers(-(2**45), 2**45),
    shift=st.integers(0, 60),
)
def test_lowered_requantize_equals_python_integers(sums, multipliers, offset, shift):
    x, residual = var("x", (len(sums),), "int32"), var("r", (), "uint8")
    c, s, m0, m1 = map(np.int64, (offset, shift, *multipliers))
    lowered = expand_to_primitives(
        ops.Requantize("int32", -(2**30), 2**30)(c, s, x, m0, residual, m1)
    )
    totals = [(offset + value * multipliers[0] + 255 * multipliers[1]) >> shift for value in sums]
    actual = evaluate(lowered, {x: np.array(sums, "int32"), residual: np.array(255, "uint8")})
    assert actual.tolist() == [min(max(total, -(2**30)), 2**30) for total in totals]


@pytest.mark.parametrize(("multiplier", "shift"), [(1, 9), (2**30, 41), (2**20, 28)])
def test_usual_requantize_needs_no_64_bit_shift(multiplier, shift):
    operands = np.int64(5), np.int64(shift), var("x", (4,), "int32"), np.int64(multiplier)
    lowered = expand_to_primitives(ops.Requantize("int8", -128, 127)(*operands))
    assert all(call.dtype != "int64" for call in calls(lowered))


@given(rank=st.integers(1, 3), groups=st.integers(1, 2), seed=st.integers(0, 2**32))
def test_convolution_and_its_transpose_against_loops(rank, groups, seed):
    rng = np.random.default_rng(seed)
    size, strides, dilation = (tuple(rng.integers(1, n, rank).tolist()) for n in (4, 4, 3))
    padding = tuple(rng.integers(0, 3, 2 * rank).tolist())
    x = random_array(rng, (2, 2 * groups, *rng.integers(5, 7, rank)), "int8")
    weight = random_array(rng, (3 * groups, 2, *size), "int8")
    actual = evaluate(ops.Conv(strides, padding, dilation, groups)(x, weight))
    padded = np.pad(x, [(0, 0), (0, 0), *zip(padding[:rank], padding[rank:], strict=True)])
    expected = np.zeros_like(actual)
    for channel, *place in itertools.product(*map(range, actual.shape[1:])):
        axes = zip(place, strides, size, dilation, strict=True)
        taps = [slice(i * step, i * step + (n - 1) * gap + 1, gap) for i, step, n, gap in axes]
        seen = padded[:, channel // 3 * 2 : channel // 3 * 2 + 2, *taps].astype("int32")
        expected[:, channel, *place] = (seen * weight[channel]).reshape(2, -1).sum(1)
    np.testing.assert_array_equal(actual, expected)

    # The transpose is the adjoint: <conv(x), y> = <x, transpose(y)>.
    y = random_array(rng, actual.shape, "int8")
    axes = zip(padded.shape[2:], size, dilation, strides, strict=True)
    extra = tuple((whole - (n - 1) * gap - 1) % step for whole, n, gap, step in axes)
    back = evaluate(ops.ConvTranspose(strides, padding, dilation, extra, groups)(y, weight))
    assert (actual.astype("int64") * y).sum() == (back.astype("int64") * x).sum()


def test_blocked_layout():
    x = np.arange(2 * 8 * 3 * 5).reshape(2, 8, 3, 5)
    blocked = ops.relayout(Constant(x), "NCHW", "NCHW4c")
    np.testing.assert_array_equal(evaluate(blocked), np.moveaxis(x.reshape(2, 2, 4, 3, 5), 2, 4))
    np.testing.assert_array_equal(
        evaluate(ops.relayout(blocked, "NCHW4c", "NHWC")), np.moveaxis(x, 1, 3)
    )


@settings(max_examples=300)
@given(part=st.slices(9), length=st.integers(0, 7), symbolic=st.booleans())
def test_slices_follow_python(part, length, symbolic):
    x = var("x", ("n" if symbolic else length,), "int64")
    node = ops.slice_axis(x, 0, part.start, part.stop, part.step or 1)
    actual = evaluate(node, {x: np.arange(length)}, {"n": length})
    assert actual.tolist() == list(range(length))[part]
