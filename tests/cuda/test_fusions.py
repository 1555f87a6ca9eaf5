"""Kernels that span several steps, and the choice between them and separate launches."""

from dataclasses import replace

import pytest

from gq import ops
from gq.backends.cuda.backend import CudaBackend
from gq.backends.cuda.driver import A100, H100, T4
from gq.backends.cuda.driver.emulator import EmulatorDriver
from gq.backends.cuda.selection import fuse_everything, fusions, schedule
from gq.ir import IRModule, Tuple
from gq.runtime.interpreter import run_program
from gq.runtime.lowering import lower
from tests.cuda import layers
from tests.cuda.candidates import check, launch_of, options, program_of
from tests.support import assert_same_bits, random_array, var


def check_all(graph, prefix, device=H100, runs=1):
    for option in options(program_of(graph), prefix, device):
        counters = check(option, device, count_traffic=True, runs=runs)
        assert counters.ldmatrix_conflicts == 0, option.name


def fused_names(graph):
    return {group[0].name.split("_")[0] for group in fusions(program_of(graph), H100)}


def simplest(group):
    """The judge that takes the plain kernel, and no fusion."""
    return group[-1] if len(group[0].steps) == 1 else None


def resnet50(rng, batch):
    x = layers.stem(rng, (batch, 3, 224, 224))
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            x = layers.bottleneck(rng, x, 64 << stage, 256 << stage, 1 + (stage > 0 == block))
    pooled = layers.requantize(rng, ops.Reduce("sum", (2, 3))(x.astype("int32")), 49)
    return ops.Dense()(ops.reshape(pooled, (batch, 2048)), random_array(rng, (1000, 2048), "int8"))


def test_conversion_stem_and_pool(rng):
    check_all(layers.stem(rng, (2, 3, 45, 70)), "convert_stem_pool")


def test_stem_with_more_tiles_than_blocks(rng):
    small = replace(A100, multiprocessors=1)
    check_all(layers.stem(rng, (3, 3, 33, 67), 40), "convert_stem_pool_3", small)
    check_all(layers.stem(rng, (3, 3, 33, 67), 24, 3, pooled=False), "convert_stem_8", small)


def test_stem_pools_signed_values(rng):
    sums = ops.Conv((1, 2), (0, 1, 2, 0))(
        layers.image(1, 4, 13, 20), random_array(rng, (16, 4, 2, 5), "int8")
    )
    pool = ops.Pool("max", ops.Window((2, 3), (2, 1), (1, 1, 0, 1), (1, 1)))
    check_all(pool(layers.requantize(rng, sums, 40, dtype="int8")), "stem_pool_3")


def test_stem_alone(rng):
    check_all(layers.conv(rng, layers.image(2, 1, 30, 21), 70, 5, filled=True), "stem_8", T4)


def test_bottleneck_with_the_next_layer(rng):
    x = layers.bottleneck(rng, layers.image(2, 144, 9, 8), 80, 144)
    check_all(Tuple([layers.conv(rng, x, 48), x]), "chain3")


def test_chain_of_narrow_layers(rng):
    inner = layers.conv(rng, layers.image(1, 12, 9, 9), 10, 3, 2, finish=ops.Silu(fast=True))
    check_all(layers.conv(rng, inner, 7), "chain2", T4)


@pytest.mark.parametrize(("channels", "units"), [(528, 40), (20, 16)])
def test_a_formula_on_the_way_into_a_product(rng, channels, units):
    check_all(layers.excite_and_project(rng, layers.image(3, channels, 5, 9), units), "mapped")


def test_inverted_residual(rng):
    check_all(
        layers.inverted_residual(rng, layers.image(2, 24, 9, 17), 144, 24), "inverted", runs=2
    )


def test_strided_inverted_residual(rng):
    x = layers.image(1, 40, 13, 19, dtype="int8")
    check_all(layers.inverted_residual(rng, x, 36, 70, stride=2), "inverted_4x8", T4)


def test_expansion_and_depthwise_alone(rng):
    graph = layers.inverted_residual(rng, layers.image(2, 16, 9, 10), 80, 8, 5, 1, ops.Silu(True))
    check_all(graph, "expand_depthwise")


@pytest.mark.parametrize(
    ("tokens", "width", "masked"),
    [(197, 64, False), (64, 64, True), (5, 24, True), (70, 80, False)],
)
def test_attention(tokens, width, masked):
    check_all(layers.attention(2, 2, tokens, width, masked), "attention")


def test_attention_with_a_scale_for_each_query():
    q, k, v = (var(name, (2, 3, 41, 32), "int8") for name in "qkv")
    weights, scale = layers.per_row(
        ops.Softmax(axis=3)(ops.BatchMatmul()(q, k).astype("float32") * 1e-4)
    )
    check_all(
        ops.BatchMatmul()(weights, ops.swap_last_axes(v)).astype("float32") * scale, "attention"
    )


def test_a_tensor_that_must_be_stored_is_not_hidden(rng):
    wide = layers.conv(rng, layers.image(1, 16, 8, 8), 32)
    assert fused_names(layers.conv(rng, wide, 32, 3, groups=32)) == {"expand"}
    assert not fused_names(Tuple([layers.conv(rng, wide, 32, 3, groups=32), wide]))


def test_no_fusion_makes_an_earlier_reader_wait(rng):
    first = layers.conv(rng, layers.image(1, 16, 8, 8), 16, 3)
    between = layers.conv(rng, first, 16, 3)
    assert not fused_names(layers.conv(rng, first, 16, finish=between))


def test_a_judge_can_reject_fusions(rng):
    program = program_of(layers.stem(rng, (1, 3, 64, 64)))
    apart = schedule(program, H100, simplest)
    assert [option.steps for option in apart] == [(step,) for step in program.steps]
    assert len(schedule(program, H100)) < len(apart)


def test_resnet50_needs_at_most_30_launches(rng):
    program = program_of(resnet50(rng, 8))
    fused = schedule(program, H100, fuse_everything)
    assert len(fused) <= 30
    assert sorted(map(id, program.steps)) == sorted(id(s) for option in fused for s in option.steps)


def test_a_fully_fused_network(rng):
    x = layers.bottleneck(rng, layers.stem(rng, (2, 3, 40, 40)), 32, 64)
    x = layers.inverted_residual(rng, layers.bottleneck(rng, x, 32, 96, 2), 64, 96)
    program = program_of(x)
    inputs = [random_array(rng, view.shape, view.dtype) for view in program.inputs]
    plan = CudaBackend(EmulatorDriver(), fuse_everything).plan(program)
    assert len(plan.launches) < len(program.steps) * 2 / 3
    assert_same_bits(plan.run(inputs)[0], run_program(program, inputs)[0])


def test_a_new_size_reuses_kernels_and_weights(rng):
    x = ops.transpose(var("x", ("batch", "height", 9, 64), "uint8"), (0, 3, 1, 2))
    main = IRModule.from_expr(layers.bottleneck(rng, x, 32, 64)).main
    programs = [lower(main, {"batch": n, "height": 2 * n + 5}) for n in (1, 3)]
    first, second = ({launch_of(o).source for o in options(p, "gemm_64x64")} for p in programs)
    assert first == second

    driver, uploads = EmulatorDriver(), []
    backend = CudaBackend(driver, simplest)
    plans = [backend.plan(programs[0])]
    driver.upload = lambda buffer, array: uploads.append(array.nbytes)
    plans.append(backend.plan(programs[1]))
    assert max(uploads, default=0) < 1024
