import numpy as np
import pytest

import gq
from gq import nn
from gq import transform as T
from gq.ir import calls
from gq.passes.pipelines import prepare, simplify
from tests.passes.helpers import apply, batch_norm, conv, counts, image, weights

POSITIVE = gq.const(np.arange(1.0, 5).reshape(4, 1, 1))
MIXED = gq.const(np.array([1.0, -2, 3, 4]).reshape(4, 1, 1))


def test_infer_type():
    module = T.InferType()(gq.IRModule.from_expr(gq.clip(gq.var("x", shape=(10, 4)), 1, 4)))
    tensor = gq.TensorType((10, 4), "float32")
    assert module["main"].checked_type == gq.FuncType([tensor], tensor)


def test_bound_inputs_leave_the_signature_and_the_rest_keep_their_order():
    a, b, c = (gq.var(name, shape=(2,)) for name in "abc")
    function, value = gq.Function([c, b, a], a + b * c), np.ones(2)
    bound = gq.bind_params_by_name(function, {"b": value, "unknown": 1})
    value[:] = 5
    assert bound.params == gq.bind(function, {b: gq.const([1.0, 1])}).params == (c, a)
    assert bound.body.args[1].args[0].data.tolist() == [1, 1]
    twin = gq.var("a", shape=(2,))
    with pytest.raises(gq.InputError, match="several inputs are named 'a'"):
        gq.bind_params_by_name(gq.Function([a, twin], a + twin), {"a": value})
    with pytest.raises(gq.InputError, match=r"'b' is a Tensor\[\(2\)"):
        gq.bind_params_by_name(function, {"b": np.ones(3)})


def test_simplify_inference_leaves_no_norm_or_dropout():
    x = nn.dropout(batch_norm(image()))
    x = nn.layer_norm(x, weights(6), weights(6))
    x = nn.instance_norm(nn.group_norm(x, weights(4), weights(4), 2), weights(4), weights(4))
    result = apply(nn.l2_normalize(x, 1e-3, [1]), T.SimplifyInference())
    assert not [name for name in counts(result) if name.startswith("nn.")]


def test_fold_constant_leaves_qnn_operators_unless_asked():
    folded = apply(image() + gq.sqrt(POSITIVE + POSITIVE) * 2, T.FoldConstant())
    assert counts(folded) == {"add": 1}
    graph = image() + gq.qnn.dequantize(gq.const(3, "int8"), 0.5, 1)
    assert "qnn.dequantize" in counts(apply(graph, T.FoldConstant()))
    assert counts(apply(graph, T.FoldConstant(fold_qnn=True))) == {"add": 1}


def transposed(x):
    return nn.conv2d_transpose(x, weights(4, 2, 3, 3), strides=2, groups=2)


def channels_last(x):
    return nn.conv2d(x, weights(3, 3, 6, 5), data_layout="NHWC", kernel_layout="HWIO")


@pytest.mark.parametrize(
    ("build", "multiplies"),
    [
        (lambda x: batch_norm(conv(x)), 0),
        (lambda x: batch_norm(nn.bias_add(conv(x, groups=2), weights(4))), 0),
        (lambda x: batch_norm(transposed(x)), 0),
        (lambda x: batch_norm(channels_last(x), axis=3), 0),
        (lambda x: weights(5) * nn.dense(x, weights(5, 6)) / 3, 0),
        (lambda x: (conv(x) + nn.relu(conv(x, seed=1))) * POSITIVE, 0),
        (lambda x: nn.relu(conv(x)) * MIXED, 1),
        (lambda x: (conv(x) + x) * POSITIVE, 1),
        (lambda x: conv(x) * weights(6), 1),
        (lambda x: gq.Tuple([y := conv(x), y * POSITIVE]), 1),
        (lambda x: conv(nn.relu(x * POSITIVE + MIXED)), 0),
        (lambda x: conv(x * MIXED, groups=2) + conv(x * POSITIVE, groups=4), 0),
        (lambda x: conv(y := nn.bias_add(x * MIXED, weights(4))) + conv(y, seed=1), 0),
        (lambda x: transposed(x * MIXED), 0),
        (lambda x: nn.dense(x * weights(6), weights(5, 6)), 0),
        (lambda x: conv(nn.relu(x * MIXED)), 1),
        (lambda x: conv(y := x * POSITIVE) + y, 1),
        (lambda x: conv(x * (POSITIVE - 1) + MIXED), 1),
    ],
)
def test_fold_scale_axis(build, multiplies):
    found = counts(apply(build(image()), T.SimplifyInference(), T.FoldScaleAxis()))
    assert found["multiply"] + found["divide"] == multiplies


def test_canonicalize_ops():
    assert "nn.bias_add" not in counts(apply(nn.bias_add(image(), weights(4)), T.CanonicalizeOps()))


def quantized():
    return gq.ops.Quantize("int8", -100, 100)(image(), gq.const(0.01), gq.const(0))


def narrow():
    return gq.var("q", shape=(9,), dtype="int8")


@pytest.mark.parametrize(
    ("graph", "left"),
    [
        (nn.relu(conv(image()) + POSITIVE + MIXED), {"nn.conv2d": 1, "add": 1, "nn.relu": 1}),
        (MIXED * (image() * 2) * 1 + 0, {"multiply": 1}),
        (image() - MIXED + MIXED, {}),
        (gq.Tuple([y := image() + MIXED, y + MIXED]), {"add": 2}),
        (gq.reshape(gq.reshape(image(), (4, -1)), (-1,)), {"reshape": 1}),
        (gq.layout_transform(gq.transpose(image(), (0, 2, 3, 1)), "NHWC", "NCHW"), {}),
        (narrow().astype("int32").astype("float32"), {"cast": 1}),
        (narrow().astype("float32").astype("uint8"), {"cast": 2}),
        (image().astype("float16").astype("float32"), {"cast": 2}),
        (gq.clip(narrow().astype("int32"), -128, 127).astype("int8"), {}),
        (gq.clip(gq.clip(narrow(), -9, 50), -20, 7), {"clip": 1}),
        (nn.relu(gq.clip(quantized(), -9, 50)), {"quantize": 1}),
        (gq.clip(quantized(), 110, 120), {"quantize": 1, "clip": 1}),
        (gq.clip(gq.clip(narrow(), 20, 50), -20, 7), {"clip": 2}),
    ],
)
def test_simplify_expr(graph, left):
    assert counts(apply(graph, T.SimplifyExpr())) == left


def test_explicit_zero_padding_folds_into_the_convolution():
    widths = ((0, 0), (0, 0), (0, 1), (2, 3))
    for value, pads in ((0, 0), (1, 1)):
        result = apply(conv(nn.pad(image(), widths, value)), T.FoldExplicitPadding())
        assert counts(result)["nn.pad"] == pads


def test_common_subexpressions():
    x = image()
    graph = nn.relu(x + gq.const(1.0)) * nn.relu(x + gq.const(1.0)) * nn.relu(x + gq.const(2.0))
    assert counts(apply(graph, T.EliminateCommonSubexpr()))["nn.relu"] == 2
    skipping = T.EliminateCommonSubexpr(lambda call: call.op.name == "add")
    assert counts(apply(graph, skipping))["nn.relu"] == 3


def test_parallel_convolutions_become_one_with_what_they_share_of_their_epilogues():
    x = image()
    branches = [nn.relu(batch_norm(nn.bias_add(conv(x, n), weights(n)))) for n in (2, 3, 4)]
    graph = gq.Tuple([gq.exp(branches[0]), *branches[1:]])
    found = counts(apply(graph, T.CombineParallelConv2D()))
    assert (found["nn.conv2d"], found["nn.relu"], found["strided_slice"]) == (1, 1, 3)
    assert counts(apply(graph, T.CombineParallelConv2D(4)))["nn.conv2d"] == 3


def test_parallel_dense_layers_may_have_weights_that_are_inputs():
    x = gq.var("x", shape=("batch", 5))
    layers = [nn.dense(x, gq.var(f"w{n}"), n) + gq.var(f"b{n}", shape=(n,)) for n in (2, 3, 4)]
    found = counts(apply(gq.Tuple(layers), T.CombineParallelDense()))
    assert (found["nn.dense"], found["add"]) == (1, 1)


def test_fast_math_shows_at_level_3_only_if_required():
    graph = nn.softmax(gq.tanh(gq.erf(gq.exp(image()))))
    fast = {"fast_exp", "fast_erf", "fast_tanh", "nn.fast_softmax"}
    assert set(counts(apply(graph, T.FastMath(), tolerance=1e-3))) == fast
    for required in ([], ["FastMath"]):
        with T.PassContext(opt_level=3, required_pass=required):
            assert ("fast_exp" in gq.optimize(graph)[0].astext()) == bool(required)


def test_inline_removes_marked_functions_but_not_recursive_ones():
    x, module = image(), gq.IRModule()
    double, even, odd = gq.GlobalVar("double"), *(gq.GlobalVar(n, x.type) for n in ("even", "odd"))
    module[double] = gq.Function([x], x + x).with_attr("Inline", 1)
    module[even] = gq.Function([x], odd(double(x))).with_attr("Inline", 1)
    module[odd] = gq.Function([x], even(x)).with_attr("Inline", 1)
    module["main"] = gq.Function([x], double(double(x)))
    assert list(apply(module, T.Inline())) == ["even", "odd", "main"]
    assert list(apply(module, T.RemoveUnusedFunctions())) == ["double", "main"]
    module["main"] = gq.Function([x], even(x))
    with pytest.raises(gq.UnsupportedError, match="calls itself"):
        gq.build(module, "reference")


def test_spans_point_into_the_text_of_an_optimized_module():
    module, _ = gq.optimize(gq.clip(conv(gq.clip(image(), -np.inf, 6)), 0, np.inf))
    annotated = apply(module, T.AnnotateSpans())
    lines = annotated.astext().splitlines()
    assert all(str(call.type) in lines[call.span.line - 1] for call in calls(annotated.main.body))
    plain = apply(annotated, T.DefuseOps(), T.AnnotateSpans())
    assert "a_max=inf" in plain.astext().splitlines()[plain.main.body.span.line - 1]


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: batch_norm(nn.bias_add(conv(x).named("layer"), weights(4))),
        lambda x: batch_norm(transposed(x).named("layer")),
        lambda x: batch_norm(channels_last(x).named("layer"), axis=3),
        lambda x: batch_norm(nn.conv1d(gq.reshape(x, (4, 6, 6)), weights(2, 6, 3)).named("layer")),
    ],
)
def test_the_quantizer_gets_a_plain_named_convolution_and_one_bias(layer):
    with T.PassContext(opt_level=0, disabled_pass=["FoldConstant"]):
        nodes = calls(apply(layer(image()), simplify).main.body)
    convolution, bias = (node for node in nodes if node.op.kind is not gq.ir.Kind.VIEW)
    assert convolution.op.is_plain and convolution.name == "layer"
    assert bias.op.name == "add" and bias.args[0] is convolution
    assert all(isinstance(node.args[1], gq.Constant) for node in (convolution, bias))


def test_build_scales_no_weights_that_are_inputs():
    graph = nn.dense(image(), gq.var("w"), 6) * weights(6)
    assert apply(graph, prepare).main.body is graph
    assert apply(graph, T.FoldScaleAxis()).main.body.op.name == "nn.dense"


def test_build_keeps_the_bits_of_a_simulated_integer_layer(rng):
    sums = nn.dense(gq.round(image() * 20), gq.const(rng.integers(-127, 128, (6, 6)), "float32"))
    graph = (sums + weights(6) + weights(6, seed=1)) * weights(6)
    assert apply(graph, prepare).main.body is graph


def projections(rng, last):
    q = gq.var("q", shape=("batch", 5, 16), dtype="uint8")
    row_scale = gq.var("scale", shape=("batch", 5, 1))
    for index in range(3):
        sums = nn.dense(q, gq.const(rng.integers(-127, 128, (8, 16)), "int8"))
        real = sums.astype("float32") * row_scale * gq.const(1e-3 * index) + weights(8, seed=index)
        yield last(real, index)


def attention(q, k, v):
    scores = nn.batch_matmul(q, k).astype("uint8")
    return nn.batch_matmul(scores, v, transpose_b=False)


@pytest.mark.parametrize(
    ("last", "reader", "layers"),
    [
        (lambda x, index: x.astype("int8"), attention, 1),
        (lambda x, index: x.astype("int8" if index else "uint8"), attention, 2),
        (lambda x, index: (x + -gq.var(f"r{index}", shape=x.shape)).astype("int8"), attention, 3),
        (lambda x, index: x.astype("int8"), lambda *results: gq.Tuple(results), 3),
    ],
)
def test_build_merges_integer_projections_where_that_saves_launches(rng, last, reader, layers):
    graph = reader(*projections(rng, last))
    assert counts(apply(graph, prepare, tolerance=0))["nn.dense"] == layers
