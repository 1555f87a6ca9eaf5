import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gq import ops
from gq.ir import IRModule
from gq.runtime.lowering import lower
from gq.runtime.memory import plan_arena
from gq.runtime.views import Buffer, View
from tests.support import assert_matches_reference, random_array, var


def steps_of(graph, **sizes):
    return lower(IRModule.from_expr(graph).main, sizes).steps


def kinds(graph):
    assert_matches_reference(graph, "interpreter")
    return [type(step).__name__.removesuffix("Step") for step in steps_of(graph)]


def narrow(x):
    return ops.Clip(-128, 127)(x >> 9).astype("int8")


@pytest.mark.parametrize("shortcut_first", [False, True])
def test_a_residual_block_stores_only_bytes(rng, shortcut_first):
    def conv(x):
        return ops.Conv()(x, random_array(rng, (8, 8, 1, 1), "int8"))

    x = ops.transpose(var("x", (1, 4, 4, 8), "int8"), (0, 3, 1, 2))
    terms = [conv(narrow(conv(x))), narrow(conv(x)).astype("int32") << 9]
    total = ops.Add()(*(terms[::-1] if shortcut_first else terms))
    graph = ops.transpose(narrow(total), (0, 2, 3, 1))
    assert kinds(graph) == ["Conv"] * 3
    assert {view.dtype for step in steps_of(graph) for view in step.outputs} == {"int8"}


def test_work_after_a_change_of_layout_joins_the_convolution(rng):
    conv = ops.Conv(padding=(1,) * 4, data_layout="NHWC", kernel_layout="OHWI")
    x = var("x", (2, 5, 5, 4))
    y = conv(x, random_array(rng, (4, 3, 3, 4), "float32")) + random_array(rng, 4, "float32")
    assert kinds(ops.Relu()(ops.Silu()(y) + x)) == ["Conv"]


def test_splitting_and_merging_heads_copies_nothing():
    def heads(name):
        return ops.transpose(ops.reshape(var(name, (2, 5, 12), "int8"), (2, 5, 3, 4)), (0, 2, 1, 3))

    weights = ops.Softmax(axis=3)(ops.BatchMatmul()(heads("q"), heads("k")).astype("float32"))
    context = ops.BatchMatmul()((weights * 255).astype("uint8"), ops.swap_last_axes(heads("v")))
    merged = ops.reshape(ops.transpose(context, (0, 2, 1, 3)), (2, 5, 12))
    assert kinds(narrow(merged)) == ["Matmul", "Row", "Matmul"]


def test_a_barrier_ends_a_kernel():
    assert kinds(ops.StopFusion()(var("x", (3,)) + 1) * 2) == ["Map", "Map"]


def test_formulas_do_not_depend_on_sizes_or_scales():
    def formulas(scale, length):
        graph = ops.Mean((1,))(var("x", (2, "n")) * np.float32(scale))
        return [step.formula for step in steps_of(graph, n=length)]

    assert formulas(0.5, 7) == formulas(3, 100)


@settings(max_examples=500)
@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
def test_a_view_reshapes_exactly_when_numpy_needs_no_copy(data, shape):
    view = View.allocate("int64", shape).transpose(data.draw(st.permutations(range(len(shape)))))
    storage = np.arange(view.size)
    target = data.draw(st.permutations([*shape[2:], int(np.prod(shape[:2])), 1]))
    expected = view.over(storage).reshape(target)
    reshaped = view.reshape(target)
    assert (reshaped is not None) == np.shares_memory(expected, storage)
    if reshaped:
        np.testing.assert_array_equal(reshaped.over(storage), expected)


def test_live_buffers_never_overlap_and_dead_ones_are_reused(rng):
    buffers = [Buffer("int8", int(size)) for size in rng.integers(1, 4000, 200)]
    launches = [buffers[max(index - 2, 0) : index + 1] for index in range(len(buffers))]
    offsets, total = plan_arena(launches)
    for launch in launches:
        spans = sorted((offsets[buffer], offsets[buffer] + buffer.nbytes) for buffer in launch)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
    assert total <= 5 * 4096


def test_reductions_of_one_tensor_share_a_kernel():
    x = var("x", (3, 40))
    assert kinds(x / (ops.Reduce("max", (1,))(abs(x)) - ops.Reduce("min", (1,))(x))) == ["Row"]


def test_only_the_token_that_is_read_is_computed(rng):
    x = var("x", (2, "tokens", 8), "int8")
    hidden = narrow(ops.Dense()(x, random_array(rng, (8, 8), "int8"))).astype("float32")
    first = ops.slice_axis(ops.Softmax(axis=2)(hidden), 1, 0, 1)
    assert sum(step.macs for step in steps_of(first, tokens=50)) == 2 * 8 * 8
    assert_matches_reference(first, "interpreter", x=random_array(rng, (2, 50, 8), "int8"))


@pytest.mark.parametrize("nested", [False, True])
def test_growing_concatenations_copy_each_part_once(rng, nested):
    joined = x = ops.StopFusion()(-var("x", (2, 4, 3, 3), "int8"))
    parts = [x]
    for _ in range(8):
        weights = random_array(rng, (4, joined.shape[1], 1, 1), "int8")
        parts.append(narrow(ops.Conv()(ops.Relu()(joined), weights)))
        joined = ops.concatenate([joined, parts[-1]] if nested else parts, 1)
    copies = [step for step in steps_of(joined) if len(step.formula.instructions) == 1]
    assert len(copies) == len(parts)
    assert_matches_reference(joined, "interpreter")


@pytest.mark.parametrize(
    "upsample",
    [
        lambda x: ops.Resize(3, 12, "floor", "asymmetric")(ops.Resize(2, 10, "floor")(x)),
        lambda x: ops.Resize(3, 12, "linear")(ops.Resize(2, 10, "linear")(x)),
        lambda x: ops.Resize(2, 9, "linear", "align_corners")(x),
        lambda x: ops.ConvTranspose((2, 2))(x, np.ones((8, 8, 2, 2), np.float32)),
    ],
)
def test_upsampling_stays_channels_last(upsample):
    x = ops.transpose(var("x", (2, 5, 6, 8)), (0, 3, 1, 2))
    image = upsample(x)
    joined = ops.concatenate([image, -image], 1)
    graph = ops.transpose(ops.Conv()(joined, np.ones((4, 16, 1, 1), np.float32)), (0, 2, 3, 1))
    assert_matches_reference(graph, "interpreter")
    for step in steps_of(graph):
        assert all(view.strides[-1] in (0, 1) for view in step.inputs + step.outputs)
