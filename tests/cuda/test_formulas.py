"""The generated map and row kernels, in each of their forms."""

import numpy as np
import pytest

from gq import ops
from gq.backends.cuda.backend import CudaBackend
from gq.backends.cuda.codegen.text import divisor
from gq.backends.cuda.driver import A100, H100
from gq.backends.cuda.driver.emulator import EmulatorDriver
from gq.ir import Literal, Tuple
from gq.ops.functions import ROUNDER
from tests.cuda import layers
from tests.cuda.candidates import check, launch_of, options, program_of
from tests.support import assert_matches_reference, random_array, var

AWKWARD = np.array([np.nan, -0.0, 0.0, np.inf, -np.inf, 1e-45, -3.5, 2.5], np.float32)


def only(graph, name):
    (option,) = options(program_of(graph), "")
    assert option.name == name
    return option


def check_rows(graph):
    program = program_of(graph)
    assert len(program.steps) == 1
    for option in options(program, "rows"):
        check(option)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 56, 197, 65_537, 2**30 + 1, 2**31 - 1])
def test_divisor_is_exact(rng, value):
    _, multiplier, shift = map(int, divisor(value))
    edges = [0, value - 1, value, 2**31 - 1, (2**31 - 1) // value * value - 1]
    for n in edges + rng.integers(0, 2**31, 100).tolist():
        assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // value


def test_a_map_moves_whole_sectors():
    counters = check(only(layers.quantize(var("x", (40, 96)), 20), "map"), count_traffic=True)
    assert counters.bytes_written == 40 * 96 == 32 * counters.sectors_written


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 40), ("uint8", 64), ("float32", 3)])
def test_transposing_reads_and_writes_mostly_whole_sectors(dtype, channels):
    graph = ops.transpose(var("x", (2, channels, 8, 12), dtype), (0, 2, 3, 1))
    counters = check(only(graph, "map_transposing"), count_traffic=True)
    assert counters.bytes_written >= 10 * counters.sectors_written
    assert counters.bytes_read >= 16 * counters.sectors_read


@pytest.mark.parametrize("length", [2, 31, 128, 130, 257, 1024, 1027])
def test_softmax_in_registers_and_streamed(length):
    check_rows(layers.quantize(ops.Softmax(axis=1)(var("x", (19, length))), 255))


@pytest.mark.parametrize("length", [257, 768, 3072, 8191])
def test_a_block_shares_a_long_row(length):
    check(only(Tuple(layers.per_row(var("x", (3, length)))), "rows_long"))


@pytest.mark.parametrize("length", [96, 100, 768])
def test_residual_layer_norm_and_quantize_in_one_pass(rng, length):
    total = var("x", (7, length)) + var("y", (7, length))
    normal = ops.LayerNorm((1,))(total, *random_array(rng, (2, length), "float32"))
    check_rows(Tuple([total, *layers.per_row(normal)]))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("uint8", (2, 136, 7, 7)), ("uint8", (1, 6, 17, 17)), ("int8", (1, 32, 47, 47)),
     ("float32", (3, 20, 9, 9))],
)  # fmt: skip
def test_global_pool(dtype, shape):
    x = layers.image(*shape, dtype=dtype)
    check(
        only(
            ops.Reduce("sum", (2, 3))(x if dtype == "float32" else x.astype("int32")), "rows_across"
        )
    )


def test_softmax_across_rows():
    check(only(ops.Softmax(axis=1)(var("x", (2, 45, 36))), "rows_across"))


@pytest.mark.parametrize("bound", [0.0, -0.0, np.nan, 2.5])
def test_hardware_min_and_max_keep_nans_and_signed_zeros(bound):
    x, limit = var("x", (8,)), np.float32(bound)
    results = [
        op(*pair) for op in (ops.Maximum(), ops.Minimum()) for pair in [(x, limit), (limit, x)]
    ]
    clamped = ops.Minimum()(ops.Maximum()(np.float32(-1), x), limit)
    assert_matches_reference(Tuple([*results, clamped]), "emulator", x=AWKWARD)


@pytest.mark.parametrize("length", [64, 600])
def test_a_fold_keeps_the_first_of_two_zeros(rng, length):
    x = var("x", (50, length))
    zeros = rng.choice(np.array([0.0, -0.0, -1.0, np.nan], np.float32), x.shape)
    assert_matches_reference(ops.Reduce("max", (1,))(x) * abs(x), "emulator", x=zeros)


@pytest.mark.parametrize("device", [H100, A100])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("uint8", 0, 255), ("uint8", 0, 97), ("uint8", 3, 255), ("int8", -127, 127),
     ("int8", -128, 127), ("int8", 0, 127), ("int8", -8, 7)],
)  # fmt: skip
def test_packed_rounding_keeps_ties_bounds_and_nan(device, dtype, low, high):
    values = np.concatenate([AWKWARD, np.arange(-260, 260, 0.5), [3e9, -3e9]]).astype(np.float32)
    x = var("x", values.shape)
    clipped = ops.Minimum()(ops.Maximum()(Literal(np.float32(low)), x), Literal(np.float32(high)))
    graph = ops.Reinterpret("int32")(clipped + Literal(np.float32(ROUNDER))).astype(dtype)
    plan = CudaBackend(EmulatorDriver(device)).plan(program_of(graph))
    assert "::rounded" in plan.launches[0].source
    expected = np.rint(np.clip(np.nan_to_num(values, nan=low), low, high))
    np.testing.assert_array_equal(plan.run([values])[0], expected)


def test_quantizing_uses_hardware_min_and_max():
    text = launch_of(only(layers.quantize(var("x", (64,)), 20, zero_point=9), "map")).source.text
    assert "fmaxf" in text
    assert "fminf" in text
