import numpy as np
import pytest

import gq
from gq import nn
from gq import transform as T
from gq.ir import calls
from gq.runtime.lowering import lower
from tests.passes.helpers import apply, batch_norm, conv, counts, image, weights
from tests.support import assert_matches_reference


def kernels(module):
    return [call for call in calls(module.main.body) if isinstance(call.op, gq.Function)]


def chain(x, length):
    for _ in range(length):
        x = x + 1
    return x


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda x: nn.relu(conv(x) + weights(4, 1, 1)), 1),
        (lambda x: nn.relu(gq.annotation.stop_fusion(conv(x) + 1)), 2),
        (lambda x: conv(nn.relu(conv(x))), 2),
        (lambda x: gq.exp(y := conv(x)) + nn.relu(y), 1),
        (lambda x: gq.exp(gq.transpose(gq.reshape(x + 1, (4, -1)))), 1),
        (lambda x: gq.sum(gq.reshape(gq.exp(x), (4, -1)), 1, keepdims=True), 1),
        (lambda x: chain(x, 300), 2),
        (lambda x: gq.Tuple([x + 1, x]), 1),
    ],
)
def test_fuse_then_defuse_is_the_original(build, count):
    module = gq.IRModule.from_expr(build(image()))
    fused = apply(module, T.FuseOps())
    assert len(kernels(fused)) == count
    gq.ir.assert_structural_equal(T.FuseOps()(fused), fused)
    gq.ir.assert_structural_equal(T.DefuseOps()(fused), module)


def test_level_0_leaves_one_operator_in_each_kernel():
    graph = nn.relu(conv(image()) + 1)
    assert len(kernels(apply(graph, T.FuseOps(0)))) == 3
    with T.PassContext(opt_level=0):
        assert len(kernels(apply(graph, T.FuseOps()))) == 3


def test_after_canonicalize_cast_the_stored_tensor_is_the_narrow_one():
    x, w = gq.var("x", shape=(2, 4), dtype="int8"), gq.const(np.ones((4, 4)), "int8")
    wide = nn.dense(x, w).astype("int8").astype("int32")
    y, z = (gq.var(name, shape=(3, 2, 4), dtype="int8") for name in "yz")
    graph = gq.Tuple([nn.dense(y, w) + wide, nn.dense(z, w) + wide])

    def stored_as_int32(module):
        args = (arg for call in kernels(module) for arg in call.args)
        return any(arg.dtype == "int32" for arg in args)

    assert stored_as_int32(apply(graph, T.FuseOps()))
    assert not stored_as_int32(apply(graph, T.CanonicalizeCast(), T.FuseOps()))


@pytest.mark.parametrize("level", range(5))
def test_optimize_gives_a_fused_module_with_its_parameters_inside(level):
    module, params = gq.testing.synthetic.get_workload((1, 3, 6, 4))
    with T.PassContext(opt_level=level):
        optimized, left = gq.optimize(module, "llvm", params)
    assert left == {} and list(optimized.main.input_types) == ["data"]
    assert kernels(optimized) == calls(optimized.main.body)
    data = np.random.default_rng(0).random((1, 3, 6, 4), np.float32)
    expected = gq.create_executor(mod=module).evaluate()(data, **params)
    np.testing.assert_allclose(gq.build(optimized, "reference")(data), expected, atol=1e-3)


def test_optimize_folds_batch_norm_into_one_kernel():
    with T.PassContext(opt_level=3):
        optimized, _ = gq.optimize(nn.relu(batch_norm(nn.bias_add(conv(image()), weights(4)))))
    assert len(kernels(optimized)) == 1 and "multiply" not in counts(optimized)


def gelu(x):
    erf = gq.erf((x * 0.5**0.5).astype("float32")).astype(x.dtype)
    return x * (erf * 0.5 + 0.5)


ACTIVATIONS = {
    "": lambda x: x,
    "_relu": nn.relu,
    "_sigmoid": gq.sigmoid,
    "_silu": lambda x: x * gq.sigmoid(x),
    "_hardswish": lambda x: x * (gq.clip(x + 3, 0, 6) / 6),
    "_gelu": gelu,
}
JOINS = {
    "": lambda x, _: x,
    "_residual_add": lambda x, residual: residual + x,
    "_residual_multiply": lambda x, residual: x * residual,
    "_residual_add_relu": lambda x, residual: nn.relu(x + residual),
    "_residual_multiply_relu": lambda x, residual: nn.relu(x * residual),
}
DENSE_FORMS = [("dense", activation, "") for activation in ("", "_relu", "_gelu")]
CONV_FORMS = [("conv2d", a, join) for a in ACTIVATIONS if a != "_gelu" for join in JOINS]


def layer_with_epilogue(layer, activation, join, dtype):
    x = gq.var("x", shape=(2, 5, 5, 16), dtype=dtype)
    shape = (16, 16) if layer == "dense" else (16, 3, 3, 16)
    w = gq.const(weights(*shape).data * (100 if dtype == "int8" else 1), dtype)
    layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
    y = nn.dense(x, w) if layer == "dense" else nn.conv2d(x, w, padding=1, **layouts)
    y = nn.bias_add(y, gq.const(np.arange(16), y.dtype), axis=-1)
    if dtype == "int8":
        y = y.astype("float32") * gq.const(1e-4)
    return JOINS[join](ACTIVATIONS[activation](y), gq.var("residual", shape=y.shape, dtype=y.dtype))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("form", DENSE_FORMS + CONV_FORMS, ids="".join)
def test_each_dense_and_conv_pattern_is_one_step(form, dtype):
    graph = layer_with_epilogue(*form, dtype)
    module = gq.build(graph, "reference").module
    assert len(lower(module.main, {}).steps) == 1
    assert_matches_reference(module, "interpreter")


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("form", [DENSE_FORMS[-1], CONV_FORMS[-2]], ids="".join)
def test_the_longest_patterns_are_one_launch(form, device):
    graph = layer_with_epilogue(*form, "int8")
    assert len(gq.build(graph, device).launches()) == 1
    assert_matches_reference(graph, device)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_longest_pattern_of_the_ready_table_wins(dtype):
    merge = T.MergeComposite(gq.op.contrib.epilogue_patterns("lib"))
    for layer, activation, join in DENSE_FORMS + CONV_FORMS:
        (call,) = calls(merge(layer_with_epilogue(layer, activation, join, dtype)).main.body)
        assert call.op.attrs["Composite"] == f"lib.{layer}_bias{activation}{join}"
    assert not kernels(merge(conv(image(), groups=4)))
