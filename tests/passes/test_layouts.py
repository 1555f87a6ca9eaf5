import numpy as np
import pytest

import gq
from gq import nn
from gq import transform as T
from gq.ir import calls
from gq.testing import TempOpAttr
from tests.passes.helpers import apply, batch_norm, conv, counts, image, weights


def transforms(module):
    found = (c.op for c in calls(module.main.body) if c.op.name == "layout_transform")
    return [(op.src_layout, op.dst_layout) for op in found]


def nhwc(x, seed=0):
    w = weights(3, 3, 4, 4, seed=seed)
    return nn.conv2d(x, w, padding=1, data_layout="NHWC", kernel_layout="HWIO")


@pytest.mark.parametrize(
    "rest",
    [
        lambda y, x: nn.relu(y + weights(4)),
        lambda y, x: nn.relu(nhwc(batch_norm(nn.bias_add(y, weights(4), 3), 3), 1) + x) * 2,
        lambda y, x: nn.max_pool2d(gq.concatenate([y, x], 3), 2, layout="NHWC"),
        lambda y, x: y * nn.global_avg_pool2d(y, "NHWC"),
        lambda y, x: nn.softmax(nn.pad(y, ((0, 0), (1, 2), (0, 3), (0, 0)))),
    ],
)
def test_convert_layout_moves_data_at_the_borders_only(rest):
    x = gq.var("x", shape=(1, 5, 6, 4))
    convert = T.ConvertLayout({"nn.conv2d": ["NCHW", "default"]})
    result = apply(rest(nhwc(x), x), convert, T.FoldConstant())
    assert transforms(result) == [("NHWC", "NCHW"), ("NCHW", "NHWC")]


def test_convert_layout_picks_the_kernel_layout_of_depthwise_and_qnn_layers():
    q = gq.qnn.quantize(conv(image(), groups=4), 0.1, 3)
    graph = gq.qnn.conv2d(q, gq.const(np.ones((2, 4, 1, 1)), "int8"), 3, 0, 0.1, 1.0)
    desired = dict.fromkeys(["nn.conv2d", "qnn.conv2d"], ("NHWC", "default"))
    layers = (
        c for c in calls(apply(graph, T.ConvertLayout(desired)).main.body) if "conv" in c.op.name
    )
    assert [layer.attrs.kernel_layout for layer in layers] == ["HWOI", "HWIO"]


def blocked(attrs, inputs, tinfos, out_type):
    return nn.conv2d(*inputs, **{**attrs, "data_layout": "NCHW4c", "kernel_layout": "OIHW2i"})


@pytest.mark.parametrize(
    "rest",
    [
        lambda y: nn.relu(y + weights(8, 1, 1)) * 2,
        lambda y: conv(nn.max_pool2d(nn.bias_add(y, weights(8)), 2), 8),
        lambda y: batch_norm(y) * weights(6),
        lambda y: y / gq.sum(gq.abs(y), 1, keepdims=True),
        lambda y: gq.mean(y, (2, 3)),
    ],
)
def test_alter_op_layout_takes_neighbours_into_a_blocked_layout(rest):
    graph = rest(conv(image(8), 8))
    with TempOpAttr("nn.conv2d", "FTVMAlterOpLayout", blocked):
        result = apply(graph, T.AlterOpLayout(), T.FoldConstant())
    entry, (source, target) = transforms(result)
    assert entry == ("NCHW", "NCHW4c") and (source, target) == ("NCHW4c", "NCHW")
    assert gq.structural_equal(T.AlterOpLayout()(graph).main.body, graph)


def test_legalize_replaces_the_hooked_operator_once():
    def as_groups(attrs, inputs, types):
        parts = zip(
            gq.split(inputs[0], attrs.groups, 1), gq.split(inputs[1], attrs.groups), strict=True
        )
        options = {**attrs, "groups": 1, "channels": types[-1].shape[1] // attrs.groups}
        return gq.concatenate([nn.conv2d(x, w, **options) for x, w in parts], 1)

    with TempOpAttr("nn.conv2d", "FTVMLegalize", as_groups):
        assert counts(apply(conv(image(), groups=2), T.Legalize()))["nn.conv2d"] == 2


def test_a_hook_must_keep_the_type():
    hook = TempOpAttr("exp", "FTVMLegalize", lambda attrs, inputs, types: gq.sum(*inputs))
    with hook, pytest.raises(gq.PassError, match="a hook turned <exp"):
        T.Legalize()(gq.exp(image()))


def test_the_old_hook_is_back_after_temp_op_attr():
    relu = gq.op.get("nn.relu")
    with TempOpAttr("nn.relu", "key", "outer"):
        with TempOpAttr("nn.relu", "key", "inner"):
            assert relu.get_attr("key") == "inner"
        assert relu.get_attr("key") == "outer"
    assert relu.get_attr("key") is None
