"""Each tile of the tensor-core product, and the other product kernels, at their own edges."""

import itertools

import numpy as np
import pytest

from gq import ops
from gq.backends.cuda.driver import A100, H100, T4
from gq.backends.cuda.kernels.gemm import TILES
from gq.backends.cuda.selection import candidates
from gq.ir import Tuple
from tests.cuda import layers
from tests.cuda.candidates import check, options, program_of
from tests.support import random_array, var

each_tile = pytest.mark.parametrize("tile", TILES, ids=lambda t: t.name)


def named(graph, name, device=H100):
    (option,) = (o for o in options(program_of(graph), name, device) if o.name == name)
    return option


def of_tile(graph, tile, device=H100):
    return named(graph, f"gemm_{tile.name}", device)


def requantized_dense(rng, rows, depth, units):
    return layers.requantize(rng, layers.dense(rng, rows, depth, units), depth)


@each_tile
def test_sizes_around_a_tile(rng, tile):
    rows = 1, tile.rows - 1, tile.rows, tile.rows + 1
    columns = tile.columns + 16, max(tile.columns - 16, 16), 2 * tile.columns, tile.columns
    past_the_ring = tile.depth * (tile.stages + 2) + 16
    depths = tile.depth, past_the_ring, tile.depth + 16, tile.depth * tile.stages
    for m, n, k in zip(rows, columns, depths, strict=True):
        check(of_tile(requantized_dense(rng, m, k, n), tile))


@each_tile
def test_convolution_has_no_bank_conflicts(rng, tile):
    x = layers.image(2, 64, 9, 7)
    option = of_tile(layers.conv(rng, x, 64, 3, filled=True, finish=x), tile)
    counters = check(option, count_traffic=True)
    assert counters.ldmatrix_wavefronts > 0
    assert counters.ldmatrix_conflicts == counters.copy_conflicts == counters.shared_conflicts == 0


def test_stores_fill_whole_sectors(rng):
    counters = check(
        named(requantized_dense(rng, 128, 64, 128), "gemm_128x128"), count_traffic=True
    )
    assert counters.bytes_written == 128 * 128 == 32 * counters.sectors_written


@pytest.mark.parametrize("device", [T4, A100], ids=lambda device: device.name)
@pytest.mark.parametrize("tile", [TILES[0], TILES[-1]], ids=["largest", "smallest"])
def test_earlier_chips(rng, device, tile):
    graph = layers.conv(rng, layers.image(1, 80, 12, 13, dtype="int8"), 48, 3, 2)
    counters = check(of_tile(graph, tile, device), device, count_traffic=True)
    assert counters.ldmatrix_conflicts == counters.shared_conflicts == 0


@pytest.mark.parametrize(("channels", "units"), [(24, 40), (20, 12), (6, 10), (7, 5)])
@pytest.mark.parametrize("name", ["gemm_64x64", "plain_dp4a"])
def test_narrow_channels(rng, name, channels, units):
    check(named(layers.conv(rng, layers.image(2, channels, 7, 6), units, 3, filled=True), name))


@pytest.mark.parametrize(("groups", "channels"), [(2, 96), (32, 128), (3, 12), (16, 16)])
def test_groups(rng, groups, channels):
    x = layers.image(2, channels, 6, 7)
    check(
        named(layers.conv(rng, x, channels, 3, groups=groups, filled=True, finish=x), "gemm_128x32")
    )


def test_patches_load_as_vectors(rng):
    option = named(
        layers.conv(rng, layers.image(2, 3, 48, 32), 32, 16, 16, padding=0), "gemm_64x64"
    )
    assert check(option, count_traffic=True).shared_wavefronts == 0


@pytest.mark.parametrize("name", ["gemm_16x32_split2", "gemm_16x32_split4", "gemm_64x64_split8"])
def test_split_depth_can_run_again(rng, name):
    check(named(requantized_dense(rng, 37, 2576, 80), name), runs=2)


@pytest.mark.parametrize(("width", "name"), [(64, "gemm_128x32"), (20, "gemm_64x64")])
def test_depth_major_operand(width, name):
    a, b = var("a", (2, 3, 50, 144), "uint8"), var("b", (2, 3, 144, width), "int8")
    option = named(ops.BatchMatmul()(a, ops.swap_last_axes(b)), name)
    assert check(option, count_traffic=True).shared_conflicts == 0


def test_epilogue_with_row_scales_and_two_outputs(rng):
    wide = layers.dequantize(rng, layers.dense(rng, 70, 96, 72), 96) * var("scale", (70, 1))
    wide = ops.Gelu(fast=True)(wide) + var("residual", (70, 72))
    check(named(Tuple([wide, layers.quantize(wide, 30, "int8", 3)]), "gemm_128x64"))


@pytest.mark.parametrize(("low", "high"), [(0, 255), (7, 255), (0, 6), (-128, 127), (-127, 100)])
def test_clipping_saturates(rng, low, high):
    dtype = "int8" if low < 0 else "uint8"
    clipped = ops.Clip(low, high)(layers.dense(rng, 20, 16, 32) >> 6).astype(dtype)
    check(named(clipped, "gemm_128x32"))


def test_a_cast_without_a_clip_wraps(rng):
    check(
        named(ops.Clip(-5, 300)(layers.dense(rng, 20, 16, 32) >> 6).astype("uint8"), "gemm_128x32")
    )


@pytest.mark.parametrize("name", ["float_gemm_64x64", "float_gemm_128x128", "plain_float"])
def test_float_products(rng, name):
    check(named(layers.dense(rng, 129, 132, 68, "float32"), name))
    weight, fill = random_array(rng, (9, 5, 3, 2), "float32"), random_array(rng, 5, "float32")
    x = layers.image(2, 5, 9, 8, dtype="float32")
    check(named(ops.Conv((2, 1), (1, 0, 2, 1), (1, 2))(x, weight, fill), name))


@pytest.mark.parametrize(("size", "stride"), list(itertools.product((3, 5), (1, 2))))
def test_depthwise(rng, size, stride):
    x = layers.image(2, 24, 9, 11, dtype="int8" if stride == 2 else "uint8")
    program = program_of(layers.conv(rng, x, 24, size, stride, groups=24, filled=True))
    for option in options(program, "depthwise") + options(program, "channel_filter"):
        check(option)


def test_candidates_are_ranked_and_end_with_the_plain_kernel(rng):
    (step,) = program_of(requantized_dense(rng, 4096, 1024, 1024)).steps
    *ranked, last = candidates(step, A100)
    assert last.name == "plain_dp4a"
    assert np.all(np.diff([option.seconds for option in ranked]) >= 0)
    assert ranked[0].name == "gemm_128x128"


def test_a_late_layer_at_batch_one_fills_the_card(rng):
    step = program_of(layers.conv(rng, layers.image(1, 512, 7, 7), 512, 3)).steps[0]
    assert candidates(step, H100)[0].name.startswith("gemm_16x")
