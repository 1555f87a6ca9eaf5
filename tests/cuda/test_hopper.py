"""The wgmma product against the interpreter, on a card so small that blocks take many tiles."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gq import ops
from gq.backends.cuda.driver import A100, H100, cubin, nvrtc
from gq.backends.cuda.kernels import hopper
from gq.backends.cuda.selection import candidates
from tests.cuda import layers
from tests.cuda.candidates import check, launch_of, options, program_of
from tests.support import random_array, var

SMALL = replace(H100, multiprocessors=2)


def residual_conv(rng, channels, size):
    x = layers.image(3, channels, 13, 11)
    return layers.conv(rng, x, channels, size, finish=x)


def matmul(a, b, dtypes=("uint8", "int8")):
    return ops.BatchMatmul()(var("a", a, dtypes[0]), var("b", b, dtypes[1]))


def heads(name):
    return ops.transpose(var(name, (2, 70, 3, 32), "int8"), (0, 2, 1, 3))


def gelu(rng):
    sums = layers.dense(rng, 300, 128, 256)
    return layers.quantize(ops.Gelu()(layers.dequantize(rng, sums, 128)), 60)


def scaled_by_row(rng):
    sums = layers.dense(rng, 300, 400, 200)
    return layers.dequantize(rng, sums, 400) * var("s", (300, 1)) + var("r", (300, 200))


GRAPHS = {
    "3x3": lambda rng: residual_conv(rng, 64, 3),
    "deep 3x3": lambda rng: layers.conv(rng, layers.image(2, 160, 9, 10), 40, 3),
    "1x1": lambda rng: residual_conv(rng, 256, 1),
    "ragged 1x1": lambda rng: layers.conv(rng, layers.image(2, 144, 19, 17), 208),
    "strided": lambda rng: layers.conv(rng, layers.image(2, 32, 19, 27), 200, 3, 2),
    "grouped": lambda rng: layers.conv(rng, layers.image(2, 96, 9, 11), 72, 3, groups=2),
    "gelu": gelu,
    "scaled by row": scaled_by_row,
    "matmul": lambda rng: layers.requantize(rng, matmul((2, 150, 80), (2, 200, 80)), 80),
    "broadcast matmul": lambda rng: matmul((2, 150, 128), (1, 197, 128), ("int8", "int8")),
    "heads": lambda rng: ops.BatchMatmul()(heads("q"), heads("k")),
}


def wgmma_options(name):
    return options(program_of(GRAPHS[name](np.random.default_rng(0))), "wgmma", SMALL)


def assert_compiles_well(option):
    launch = launch_of(option, SMALL)
    compiled = nvrtc.compile_cubin(launch.source, 90)
    cubin.check_launch(compiled, launch, SMALL)
    used, code = cubin.resources(compiled), cubin.sass(compiled)
    assert used.spill_bytes == used.stack_bytes == 0, option.name
    # With fewer registers than its share, a warpgroup would wait for more for ever.
    assert used.registers == 65_536 // launch.block[0] // 8 * 8
    assert all(word in code for word in ("IGMMA", "UTMALDG", "USETMAXREG"))


@pytest.mark.parametrize("name", GRAPHS)
def test_each_kind_of_layer(name):
    found = wgmma_options(name)
    last_of_each_form = {option.name.split("_")[-1]: option for option in found}
    for option in dict.fromkeys([found[0], *last_of_each_form.values()]):
        check(option, SMALL)


def test_each_tile():
    found = {option.name: option for option in wgmma_options("ragged 1x1")}
    for tile in hopper.TILES:
        check(found[f"wgmma_{tile.rows}x{tile.columns}x{tile.teams}_packed"], SMALL)


def test_tiles_in_bands_where_the_weights_outgrow_the_cache(rng):
    device = replace(SMALL, l2_bytes=1024)
    program = program_of(layers.dense(rng, 370, 32, 150))
    check(options(program, "wgmma_64x64x3_packed", device)[0], device)


@settings(max_examples=12)
@given(
    size=st.sampled_from([(3, 3), (1, 3), (2, 1)]),
    strides=st.sampled_from([(1, 1), (1, 1), (2, 1), (2, 3)]),
    dilation=st.sampled_from([(1, 1), (2, 1), (2, 3)]),
    padding=st.tuples(*[st.integers(0, 3)] * 4),
    image=st.tuples(st.integers(7, 12), st.integers(7, 12)),
)
def test_any_geometry(size, strides, dilation, padding, image):
    weight = random_array(np.random.default_rng(0), (32, 48, *size), "int8")
    sums = ops.Conv(strides, padding, dilation)(layers.image(3, 48, *image), weight)
    found = options(program_of(sums), "wgmma_128x32x3", SMALL)
    assert any(option.name.endswith("patches") for option in found) == (strides == (1, 1))
    for option in found:
        check(option, SMALL)


def test_patches_read_each_pixel_about_once(rng):
    program = program_of(layers.conv(rng, layers.image(1, 64, 28, 28), 64, 3))
    once, each_tap = (
        check(options(program, f"wgmma_128x64x2_{form}", SMALL)[0], SMALL).bytes_read
        for form in ("patches", "resident")
    )
    assert once < each_tap / 3


@pytest.mark.parametrize(
    ("channels", "filled", "device"), [(64, True, H100), (24, False, H100), (64, False, A100)]
)
def test_what_tma_cannot_load_is_left_to_other_kernels(rng, channels, filled, device):
    conv = layers.conv(rng, layers.image(1, channels, 9, 9), 64, 3, filled=filled)
    names = [option.name for option in candidates(program_of(conv).steps[0], device)]
    assert names
    assert not any(name.startswith("wgmma") for name in names)


@pytest.mark.parametrize("name", ["3x3", "1x1", "matmul"])
def test_the_best_estimate_compiles_well(name):
    assert_compiles_well(wgmma_options(name)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_every_candidate(name):
    for option in wgmma_options(name):
        check(option, SMALL)
        assert_compiles_well(option)
