"""What the real compiler makes of every kernel variant. Nothing here needs a GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

from gq import ops
from gq.backends.cuda.driver import A100, H100, T4, Source, cubin, nvrtc
from gq.ir import Tuple
from tests.cuda import layers
from tests.cuda.candidates import launch_of, options, program_of
from tests.support import random_array, var

CONSUMER = replace(A100, shared_bytes_per_block=101_376, shared_bytes_per_multiprocessor=102_400)
DEVICES = {75: T4, 80: A100, 90: H100, 100: replace(H100, arch=100)} | {
    arch: replace(CONSUMER, arch=arch) for arch in (86, 89, 120)
}
TENSOR_CORE_FAMILIES = (
    "gemm",
    "mapped",
    "stem",
    "convert",
    "chain",
    "inverted",
    "expand",
    "attention",
)


def residual_conv(rng):
    x = layers.image(1, 128, 7, 7)
    return layers.conv(rng, x, 128, 3, filled=True, finish=x)


def bottleneck(rng):
    return layers.conv(rng, layers.bottleneck(rng, layers.image(1, 256, 9, 9), 64, 256), 64)


def layer_norm(rng):
    gamma, beta = random_array(rng, (2, 768), "float32")
    return Tuple(layers.per_row(ops.LayerNorm((1,))(var("x", (9, 768)), gamma, beta)))


def every_dtype(rng):
    x = var("x", (5, 8), "float64")
    whole = x.astype("int64") / var("y", (5, 8), "int64")
    narrow = (whole.astype("uint16") << 3).astype("float32").astype("float16")
    return Tuple([ops.Sqrt()(abs(x)) < ops.Floor()(x), ops.Reduce("min", (1,))(whole), narrow])


# A graph, the candidates of it to compile, and the one of those that the default run takes.
CASES = {
    "conv": (residual_conv, "gemm", "gemm_128x128"),
    "split": (lambda rng: layers.dense(rng, 40, 2048, 64), "gemm", "gemm_16x32_split4"),
    "narrow": (lambda rng: layers.conv(rng, layers.image(1, 7, 9, 9), 5, 9), "gemm", "gemm_64x64"),
    "gelu": (
        lambda rng: ops.Gelu(True)(layers.dequantize(rng, layers.dense(rng, 99, 512, 256), 512)),
        *("gemm", "gemm_128x64"),
    ),
    "matmul": (lambda _: layers.attention(1, 2, 128, 64), "gemm", "gemm_32x64"),
    "plain": (residual_conv, "plain", "plain_dp4a"),
    "float": (lambda rng: layers.dense(rng, 70, 64, 64, "float32"), "", "float_gemm_128x128"),
    "depthwise": (
        lambda rng: layers.conv(rng, layers.image(1, 32, 9, 9), 32, 3, groups=32),
        *(("depthwise", "channel"), "depthwise_4x4"),
    ),
    "stem": (
        lambda rng: layers.stem(rng, (1, 3, 64, 64)),
        *(("stem", "convert", "pool", "map"), "convert_stem_pool_7x8"),
    ),
    "chain": (bottleneck, "chain3", "chain3_128x64"),
    "mapped": (
        lambda rng: layers.excite_and_project(rng, layers.image(2, 672, 7, 7), 192),
        *("mapped", "mapped_128x32"),
    ),
    "inverted": (
        lambda rng: layers.inverted_residual(rng, layers.image(1, 32, 14, 14), 192, 32),
        *(("inverted", "expand"), "inverted_8x16"),
    ),
    "attention": (
        lambda _: layers.attention(1, 2, 197, 64, masked=True),
        *(("attention", "rows"), "attention_32"),
    ),
    "long rows": (lambda _: Tuple(layers.per_row(var("x", (9, 3072)))), "rows", "rows_long"),
    "layer norm": (layer_norm, "rows", "rows_16_threads"),
    "global pool": (
        lambda _: ops.Reduce("sum", (2, 3))(layers.image(2, 64, 50, 50).astype("int32")),
        *("rows", "rows_across"),
    ),
    "dtypes": (every_dtype, "", "map"),
}  # fmt: skip


def compile_and_inspect(option, device):
    launch = launch_of(option, device)
    compiled = nvrtc.compile_cubin(launch.source, device.arch)
    cubin.check_launch(compiled, launch, device)
    used = cubin.resources(compiled)
    assert (used.spill_bytes, used.stack_bytes) == (0, 0), option.name
    if option.name.startswith(TENSOR_CORE_FAMILIES):
        assert "IMMA" in cubin.sass(compiled), option.name
    return compiled


def case_options(case, device):
    make, prefix, _ = CASES[case]
    return options(program_of(make(np.random.default_rng(0))), prefix, device)


def usual(case, device):
    return next(option for option in case_options(case, device) if option.name == CASES[case][2])


@pytest.mark.parametrize("case", CASES)
def test_each_family_compiles_for_hopper(case):
    compile_and_inspect(usual(case, H100), H100)


@pytest.mark.parametrize("arch", [arch for arch in nvrtc.ARCHITECTURES if arch != 90])
def test_the_product_compiles_for_each_chip(arch):
    compile_and_inspect(usual("conv", DEVICES[arch]), DEVICES[arch])


@pytest.mark.slow
@pytest.mark.parametrize("arch", nvrtc.ARCHITECTURES)
@pytest.mark.parametrize("case", CASES)
def test_every_variant_compiles_for_each_chip(case, arch):
    for option in case_options(case, DEVICES[arch]):
        compile_and_inspect(option, DEVICES[arch])


def test_a_cap_on_registers_holds_unless_it_would_spill():
    source = launch_of(usual("conv", H100), H100).source

    def resources(blocks):
        text = source.text.replace("bounds__(128, 1)", f"bounds__(128, {blocks})")
        return cubin.resources(nvrtc.compile_cubin(replace(source, text=text), 90))

    assert resources(8) == resources(1)
    assert resources(1).registers > 65_536 // (8 * 128)
    lean = usual("stem", H100)
    assert cubin.resources(compile_and_inspect(lean, H100)).registers <= 168


def test_resources_are_known_where_nvrtc_has_a_cache_of_its_own(monkeypatch, tmp_path):
    """That cache needs a driver. Its answers come with no report from ptxas."""
    library = nvrtc._nvrtc()
    compile_program = library.nvrtcCompileProgram

    def as_if_cached(program, count, options):
        kept = [o for o in options if b"--no-cache" in options or b"ptxas" not in o]
        return compile_program(program, len(kept), kept)

    monkeypatch.setattr(library, "nvrtcCompileProgram", as_if_cached)
    monkeypatch.setenv("GQ_CACHE_DIR", str(tmp_path))
    source = Source('extern "C" __global__ void clear(int* x) { *x = 0; }', "clear")
    assert cubin.resources(nvrtc.compile_cubin(source, 90)).registers > 0


def test_a_requantize_costs_under_three_instructions_an_output(rng):
    graph = layers.requantize(rng, layers.dense(rng, 512, 256, 256), 256)
    (option,) = options(program_of(graph), "gemm_128x128")[:1]
    text = cubin.sass(compile_and_inspect(option, H100))
    epilogue = re.findall(r"/\*[0-9a-f]{4}\*/\s+(?!NOP)\S.*;", text[text.rindex("IMMA") :])
    assert len(epilogue) < 3 * 128
    assert "STG.E.128" in text
