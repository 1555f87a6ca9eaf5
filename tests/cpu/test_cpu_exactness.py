"""Every product on every instruction set, at the values where a shortcut would go wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gq
from gq import ops, workloads
from gq.backends.cpu import isa as instruction_sets
from gq.backends.cpu import winograd
from gq.backends.cpu.winograd import EXACT_BELOW, largest_sum
from gq.ir import Constant
from tests.support import assert_matches_reference, random_array, sums_near_ties, var

seeds = st.integers(0, 2**32 - 1)
SAME = ops.Conv(padding=(1, 1, 1, 1))
LONGEST_SUM = 2**31 // (255 * 128)


def extremes(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.choice(np.array([limits.min, limits.max], dtype), shape)


@pytest.fixture
def always_winograd(monkeypatch):
    monkeypatch.setattr(winograd, "_direct_cost", lambda *_: np.inf)


def kernels(graph, **inputs):
    return " ".join(launch.kernel for launch in gq.build(graph, device="cpu").launches(inputs))


def check_conv(conv, image, *constants):
    """The image is stored channels-last, as inside a model. Returns the kernels' names."""
    stored = np.ascontiguousarray(image.transpose(0, 2, 3, 1))
    x = ops.transpose(var("x", stored.shape, stored.dtype), (0, 3, 1, 2))
    graph = workloads.channels_last(conv(x, *constants))
    assert_matches_reference(graph, "cpu", x=stored)
    return kernels(graph, x=stored)


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("int8", -128), ("int8", 127)])
def test_the_longest_sums_of_the_largest_products(isa, dtype, value):
    x = np.full((7, LONGEST_SUM), value, dtype)
    weights = np.repeat(np.array([[-128], [127]] * 9, np.int8), LONGEST_SUM, axis=1)
    a, b = var("x", x.shape, dtype), var("b", weights.shape, "int8")
    assert_matches_reference(ops.Dense()(a, weights), "cpu", x=x)
    assert_matches_reference(ops.BatchMatmul()(a, b), "cpu", x=x, b=weights)


@settings(max_examples=8)
@given(seed=seeds, dtype=st.sampled_from(["uint8", "int8"]), length=st.integers(200, 330))
def test_weight_pairs_that_would_saturate_are_made_up_for(isa, seed, dtype, length):
    rng = np.random.default_rng(seed)
    weights = rng.integers(-64, 65, (19, length), np.int8)
    for pair in ([127, 127], [-128, -128], [127, 2], [127, 1], [-128, -1], [-128, 0], [65, 64]):
        start = 2 * rng.integers(length // 2)
        weights[rng.integers(19), start : start + 2] = pair
    x = extremes(rng, (13, length), dtype)
    x[0] = np.iinfo(dtype).max
    graph = ops.Dense()(var("x", x.shape, dtype), weights)
    assert_matches_reference(graph, "cpu", x=x)
    product = instruction_sets.choose().byte_product
    assert product is None or product.name in kernels(graph, x=x)


@settings(max_examples=12)
@given(
    seed=seeds,
    dtype=st.sampled_from(["uint8", "int8"]),
    channels=st.sampled_from([(1, 2), (64, 32), (128, 70), (67, 5)]),
    image=st.sampled_from([(1, 1, 1), (1, 8, 8), (3, 6, 11), (1, 2, 247), (1, 61, 3)]),
    padding=st.sampled_from([(1, 1, 1, 1), (0, 2, 2, 0)]),
)
def test_winograd_on_extreme_values(isa, always_winograd, seed, dtype, channels, image, padding):
    rng, (inputs, outputs), (batch, *size) = np.random.default_rng(seed), channels, image
    x = extremes(rng, (batch, inputs, *size), dtype)
    weights, fill = extremes(rng, (outputs, inputs, 3, 3), "int8"), random_array(rng, inputs, dtype)
    assert "winograd" in check_conv(ops.Conv(padding=padding), x, weights, fill)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("beyond", [0, 1])
def test_winograd_is_used_up_to_its_bound_and_no_further(isa, sign, beyond):
    total = (EXACT_BELOW - 1) // 255 + beyond
    taps = np.diff(np.linspace(0, total, 128 * 9 + 1).round()) * sign
    weights = np.tile(taps.astype(np.int8).reshape(1, 128, 3, 3), (32, 1, 1, 1))
    assert largest_sum(weights, "uint8") == 255 * total
    used = check_conv(SAME, np.full((1, 128, 16, 16), 255, np.uint8), weights)
    assert ("winograd" in used) == (not beyond)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("channels", "groups", "size", "stride", "gap"),
    [(80, 80, 3, 1, 1), (16, 16, 5, 2, 1), (70, 70, 7, 1, 2), (24, 6, 3, 2, 1), (3, 1, 7, 2, 1)],
)
def test_windows_on_extreme_values(isa, rng, dtype, channels, groups, size, stride, gap):
    x = extremes(rng, (2, channels, 13, 141), dtype)
    weights = extremes(rng, (channels, channels // groups, size, size), "int8")
    conv = ops.Conv((stride, stride), (size // 2,) * 4, (gap, gap), groups)
    check_conv(conv, x, weights, random_array(rng, channels, dtype))


@pytest.mark.parametrize("channels", [24, 64])
def test_requantizing_with_a_residual(isa, channels):
    x = workloads.image(channels, 15, 14)
    graph = workloads.channels_last(workloads.convolve(x, channels, residual=x))
    assert_matches_reference(
        graph, "cpu", **workloads.random_inputs(gq.IRModule.from_expr(graph).main, {"batch": 2})
    )


def test_narrowing_to_bytes(isa, rng):
    edges = [np.nan, np.inf, -np.inf, 3e9, -3e9, 0.5, 1.5, -0.5, -2.5, 126.5, 127.5, 254.5, 255.5]
    floats = rng.permutation(np.append(np.tile(edges, 20), rng.normal(0, 200, 211)))
    integers = random_array(rng, floats.shape, "int32") >> rng.integers(0, 32, len(floats), "int32")
    x, n = var("x", floats.shape), var("n", floats.shape, "int32")
    one, zero = Constant(np.float32(1)), Constant(np.int32(0))
    results = [n.astype("uint8"), ops.Lookup()(n.astype("int8"), random_array(rng, 256, "int8"))]
    for dtype, low, high in [("uint8", 0, 255), ("int8", -127, 127), ("uint8", 3, 200)]:
        results += [
            ops.Quantize(dtype, low, high)(x, one, zero),
            ops.Clip(low, high)(n).astype(dtype),
        ]
    assert_matches_reference(gq.ir.Tuple(results), "cpu", x=floats.astype("float32"), n=integers)


def test_folds_along_and_across_rows(isa):
    x = var("x", (3, 45, 77))
    results = [ops.Softmax(axis=2, fast=True)(x), ops.Mean((1,))(x)]
    assert_matches_reference(gq.ir.Tuple(results), "cpu")


def test_a_float_group_does_not_see_its_neighbours_nan(isa, rng):
    x = rng.standard_normal((1, 8, 5, 5), np.float32)
    x[:, 0] = np.nan
    weights = rng.standard_normal((8, 2, 3, 3), np.float32)
    result = gq.build(ops.Conv(groups=4)(var("x", x.shape), weights), device="cpu")(x)
    np.testing.assert_allclose(result, ops.Conv(groups=4).reference(x, weights), atol=1e-4)


def test_mul_add_rounds_once_without_the_instruction(rng, monkeypatch):
    monkeypatch.setenv("GQ_CPU_ISA", "portable")
    edges = [0, -0.0, 1e-45, -1, 3e38, np.inf, np.nan]
    operands = np.hstack([sums_near_ties(rng), rng.choice(np.float32(edges), (3, 200))])
    inputs = dict(zip("abc", operands, strict=True))
    graph = ops.MulAdd()(*(var(name, x.shape) for name, x in inputs.items()))
    assert_matches_reference(graph, "cpu", **inputs)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_transposing_ragged_squares(isa, dtype):
    x, y = var("x", (2, 19, 3, 37), dtype), var("y", (2, 37, 3, 19), dtype)
    graph = ops.transpose(x, (0, 3, 2, 1)) - y
    assert (
        kernels(graph, x=np.zeros(x.shape, dtype), y=np.zeros(y.shape, dtype)) == "map_transposing"
    )
    assert_matches_reference(graph, "cpu")
