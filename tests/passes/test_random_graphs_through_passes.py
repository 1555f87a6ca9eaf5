import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gq
from gq import nn
from gq import transform as T
from gq.passes.pipelines import prepare, simplify
from gq.testing import TempOpAttr
from tests.passes.helpers import apply, batch_norm, conv, weights


def scale(seed):
    return gq.const(weights(4, 1, 1, seed=seed).data + (1.5 if seed % 2 else 0))


def halves_swapped(x):
    first, second = gq.split(x, 2, axis=1)
    return gq.concatenate([second, first], 1)


def channels_last(x, seed):
    y = gq.layout_transform(x, "NCHW", "NHWC")
    y = nn.conv2d(y, weights(1, 1, 4, 4, seed=seed), data_layout="NHWC", kernel_layout="HWIO")
    return gq.transpose(nn.bias_add(y, weights(4), 3), (0, 3, 1, 2))


# Each takes two nodes of shape (batch, 4, 4, 4) and a seed, and gives another.
STEPS = [
    lambda x, y, seed: conv(x, seed=seed, groups=2 ** (seed % 3)) * 0.3,
    lambda x, y, seed: conv(x, seed=seed) + conv(x, seed=seed + 1) - conv(x, seed=seed + 2),
    lambda x, y, seed: conv(nn.pad(x, ((0, 0), (0, 0), (2, 2), (1, 3))), seed=seed, strides=2),
    lambda x, y, seed: (
        nn.conv2d_transpose(nn.max_pool2d(x, 2, 2), weights(4, 4, 2, 2), 2) + scale(seed)
    ),
    lambda x, y, seed: channels_last(x, seed),
    lambda x, y, seed: nn.dense(x, weights(4, 4, seed=seed)),
    lambda x, y, seed: nn.bias_add(x, weights(4, seed=seed), seed % 3 + 1),
    lambda x, y, seed: batch_norm(x, seed % 3 + 1),
    lambda x, y, seed: nn.layer_norm(x + weights(4), weights(4), weights(4, seed=1)),
    lambda x, y, seed: x * scale(seed),
    lambda x, y, seed: scale(seed) + x,
    lambda x, y, seed: x - seed % 2,
    lambda x, y, seed: x + y,
    lambda x, y, seed: x * gq.tanh(y),
    lambda x, y, seed: nn.relu(x),
    lambda x, y, seed: nn.leaky_relu(nn.dropout(x)),
    lambda x, y, seed: gq.clip(x, -1 - seed, 2),
    lambda x, y, seed: x.astype("float64").astype("float32"),
    lambda x, y, seed: gq.transpose(x, (0, *np.random.default_rng(seed).permutation([1, 2, 3]))),
    lambda x, y, seed: gq.reshape_like(nn.batch_flatten(x), y),
    lambda x, y, seed: halves_swapped(x),
    lambda x, y, seed: nn.softmax(x, seed % 3 + 1),
    lambda x, y, seed: nn.avg_pool2d(x, 3, padding=1),
    lambda x, y, seed: y - nn.global_avg_pool2d(x),
    lambda x, y, seed: gq.annotation.stop_fusion(x),
]


@st.composite
def graphs(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    nodes = [gq.var("x", shape=("batch", 4, 4, 4))]
    for _ in range(draw(st.integers(3, 16))):
        x = nodes[-1] if rng.random() < 0.7 else nodes[rng.integers(len(nodes))]
        step = STEPS[rng.integers(len(STEPS))]
        nodes.append(step(x, nodes[rng.integers(len(nodes))], int(rng.integers(6))))
    return gq.Tuple([nodes[-1], nodes[rng.integers(len(nodes))]])


def altered(module):
    def hook(attrs, inputs, *_):
        return nn.conv2d(*inputs, **{**attrs, "data_layout": "NCHW2c"})

    with TempOpAttr("nn.conv2d", "FTVMAlterOpLayout", hook):
        return T.AlterOpLayout()(module)


def partitioned(module):
    passes = [T.AnnotateTarget(["a", "b"]), T.MergeCompilerRegions(), T.PartitionGraph()]
    with (
        TempOpAttr("add", "target.a", bool),
        TempOpAttr("nn.conv2d", "target.a", bool),
        TempOpAttr("multiply", "target.b", bool),
    ):
        return T.Sequential(passes)(module)


def optimized(module):
    with T.PassContext(opt_level=4):
        return gq.optimize(module)[0]


PASSES = {name: make() for name, make in T.Pass.standard.items()} | {
    "ConvertLayout": T.ConvertLayout({"nn.conv2d": ["NHWC", "default"]}),
    "MergeComposite": T.MergeComposite(gq.op.contrib.epilogue_patterns("a")),
    **{function.__name__: function for function in (altered, partitioned, optimized)},
    **{function.__name__: function for function in (simplify, prepare)},
}


@pytest.mark.parametrize("name", PASSES)
@settings(max_examples=15)
@given(graphs())
def test_a_pass_keeps_the_values_and_leaves_its_input_alone(name, graph):
    apply(graph, PASSES[name], tolerance=5e-3 if name in ("FastMath", "optimized") else 1e-4)


@settings(max_examples=40)
@given(graphs(), st.lists(st.sampled_from(list(PASSES)), min_size=2, max_size=6))
def test_passes_run_in_any_order(graph, names):
    apply(graph, *map(PASSES.get, names), tolerance=5e-3)


@given(graphs())
def test_fusing_can_be_undone(graph):
    module = gq.IRModule.from_expr(graph)
    gq.ir.assert_structural_equal(T.DefuseOps()(T.FuseOps()(module)), module)
