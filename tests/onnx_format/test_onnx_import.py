import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import gq
from gq import ops
from gq.errors import GraphError, LimitError, UnsupportedError
from gq.formats.onnx import import_model
from gq.ir import calls
from tests.onnx_format.models import (
    assert_close,
    assert_matches_onnxruntime,
    floats,
    labels,
    parse,
    run_gq,
    sqnr,
)


def test_field_models_give_their_expected_outputs(shared):
    for folder in (shared / "conformance" / "field").iterdir():
        results = gq.build(gq.load(folder / "model.onnx"), "reference").run(
            dict(np.load(folder / "input.npz"))
        )
        for name, expected in np.load(folder / "expected.npz").items():
            assert sqnr(expected, results[name]) > 100, folder.name


def test_shape_arithmetic_stays_symbolic():
    model = parse(
        """g (float[N, S, 6] x) => (float[?, ?, ?, ?] y, float[?, ?] z) {
            shape = Shape(x)
            lead = Slice(shape, zero, two)
            target = Concat<axis=0>(lead, heads)
            y = Reshape(x, target)
            length = Gather(shape, one)
            rows = Slice(table, zero, length)
            asked = Concat<axis=0>(length, minus)
            is_free = Equal(asked, minus)
            sizes = Where(is_free, one, asked)
            z = Expand(rows, sizes)
        }""",
        zero=[0], one=[1], two=[2], minus=[-1], heads=[-1, 3], table=(16, 4),
    )  # fmt: skip
    module = assert_matches_onnxruntime(model, {"x": floats(2, 5, 6)}, {"x": floats(1, 9, 6)})
    assert [str(x.shape) for x in module.main.outputs] == ["(N, S, 2, 3)", "(S, 4)"]


def test_sizes_scaled_in_float_stay_symbolic():
    model = parse(
        """g (float[1, 2, H, W] x) => (float[?, ?, ?, ?] y) {
            shape = Shape(x)
            real = Cast<to=1>(shape)
            scaled = Mul(real, factors)
            whole = Floor(scaled)
            sizes = Cast<to=7>(whole)
            y = Resize<mode="linear">(x, , , sizes)
        }""",
        factors=np.float32([1, 1, 0.7, 1.5]),
    )
    assert_matches_onnxruntime(model, {"x": floats(1, 2, 10, 7)}, {"x": floats(1, 2, 4, 4)})


def test_padding_computed_in_float_from_a_size_stays_symbolic():
    model = parse(
        """g (float[W] x) => (float[?] y) {
            shape = Shape(x)
            width = Cast<to=1>(shape)
            negated = Div(width, minus_three)
            whole = Floor(negated)
            covered = Mul(whole, minus_three)
            missing = Sub(covered, width)
            after = Relu(missing)
            both = Concat<axis=0>(after, after)
            pads = Cast<to=7>(both)
            y = Pad(x, pads)
        }""",
        minus_three=np.float32(-3),
    )
    assert_matches_onnxruntime(model, *({"x": floats(width)} for width in (3, 4, 5)))


def test_same_padding_keeps_sizes_simple():
    text = """g (float[1, 1, W] x) => (float[] y) {
        y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, w)
    }"""
    (output,) = import_model(parse(text, w=(1, 1, 3))).main.outputs
    assert str(output.shape[2]) == "floordiv(W + 1, 2)"


def test_unnamed_dimensions_are_independent():
    model = parse("g (float[?, ?] a, float[?, ?] b) => (float[?, ?] y) { y = MatMul(a, b) }")
    assert_matches_onnxruntime(model, {"a": floats(2, 3), "b": floats(3, 5)})


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("y = Conv<pads=[1, 1, 1, 1]>(x, w)", "N, 3, H, W"),
        ("y = MatMul(x, v)", "N, C, H, 6"),
        (
            "twice = Concat<axis=1>(x, x) y = Conv<pads=[1, 1, 1, 1], group=2>(twice, w)",
            "N, C, H, W",
        ),
    ],
)
def test_a_model_may_name_its_channels(nodes, shape):
    text = f"g (float[N, C, H, W] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}"
    x = floats(16, 3, 5, 6) + 5
    module = assert_matches_onnxruntime(parse(text, w=(4, 3, 3, 3), v=(6, 2)), {"x": x})
    assert ", ".join(map(str, module.main.params[0].shape)) == shape
    int8 = gq.quantize(module, dataset=x)
    assert sqnr(run_gq(module, {"x": x})[0], run_gq(int8, {"x": x})[0]) > 35


def test_matrix_layers_take_the_forms_that_have_kernels():
    model = parse(
        """g (float[N, 5, 4] x) => (float[N, 5, 5] y) {
            h = MatMul(x, w)
            t = Transpose<perm=[0, 2, 1]>(h)
            y = MatMul(h, t)
        }""",
        w=(4, 3),
    )
    module = assert_matches_onnxruntime(model, {"x": floats(2, 5, 4)})
    dense, *_, product = calls(module.main.body)
    assert (dense.op, dense.args[1].shape, product.op) == (ops.Dense(), (3, 4), ops.BatchMatmul())


NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "root": 2**0.5, "tiny": 1e-5}
SPELLINGS = [
    ("s = Sigmoid(x) y = Mul(s, x)", ["nn.silu"]),
    ("d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)", ["nn.gelu"]),
    ("d = Div(x, root) e = Erf(d) a = Add(one, e) m = Mul(x, half) y = Mul(m, a)", ["nn.gelu"]),
    ("s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)", ["nn.hardswish"]),
    (
        "z = Sub(one, one) a = Add(x, three) c = Clip(a, z, six) m = Mul(x, c) y = Div(m, six)",
        ["nn.hardswish"],
    ),
    (
        """m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) s = Pow(c, two) v = ReduceMean<axes=[-1]>(s)
        e = Add(v, tiny) d = Sqrt(e) n = Div(c, d) g = Mul(n, gamma) y = Add(g, beta)""",
        ["nn.layer_norm"],
    ),
    (
        "z = Sub(one, one) s = Softmax(x) n = IsNaN(s) y = Where(n, z, s)",
        ["nn.softmax", "maximum"],
    ),
    ("s = Sigmoid(x) m = Mul(s, x) y = Mul(m, two)", ["nn.silu", "multiply"]),
    (
        "d = Div(x, two) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        ["divide", "erf", "add", "multiply", "multiply"],
    ),
]


@pytest.mark.parametrize(("body", "expected"), SPELLINGS)
def test_spelled_out_operators_are_recognised(body, expected):
    numbers = {name: np.float32(value) for name, value in NUMBERS.items()}
    text = f"g (float[N, 8] x) => (float[N, 8] y) {{ {body} }}"
    model = parse(text, 17, gamma=(8,), beta=(8,), **numbers)
    assert labels(assert_matches_onnxruntime(model, {"x": floats(3, 8) * 3})) == expected


def test_a_fully_masked_row_gives_zeros():
    model = parse(
        "g (float[1, 3] x) => (float[1, 3] y) { s = Softmax(x) n = IsNaN(s) y = Where(n, z, s) }",
        z=np.float32(0),
    )
    assert_matches_onnxruntime(model, {"x": np.full((1, 3), -np.inf, np.float32)})


def test_layers_take_the_names_of_pytorch_modules():
    model = parse(
        """g (float[1, 4] x) => (float[1, 4] y) {
            a = MatMul(x, w)
            b = Add(a, "head.fc.bias")
            c = Gemm(b, "tail.weight")
            d = Relu(c)
            y = Tanh(d)
        }""",
        **{"w": (4, 4), "head.fc.bias": (4,), "tail.weight": (4, 4)},
    )
    scopes = "['', 'head', 'head.fc', 'linear']"
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    model.graph.node[3].name = "/layer1/layer1.0/act/Relu"
    names = [call.name for call in calls(import_model(model).main.body)]
    assert names == ["head.fc", "head.fc", "tail", "layer1.0.act", "y"]


def test_float16_models_compute_in_float32():
    text = "g (float16[1, 2] x) => (float16[1, 2] y) { big = Mul(x, w) y = Div(big, w) }"
    x = np.float16([[300, -2]])
    module = import_model(parse(text, w=np.float16([1000, 3])))
    assert_close(run_gq(module, {"x": x}), [x], 0)


def test_local_functions_nest_and_take_attributes():
    model = parse(
        """g (float[N, 4] x) => (float[N, 4] y) {
            a = local.Twice<slope=0.5>(x)
            y = local.Twice(a)
        }
        <domain: "local", opset_import: ["" : 20, "local" : 1]>
        Twice <slope: float = 0.25> (x) => (y) {
            a = local.Leak<alpha: float = @slope>(x)
            y = local.Leak<alpha: float = @slope>(a)
        }
        <domain: "local", opset_import: ["" : 20]>
        Leak <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""
    )
    x = floats(2, 4)
    assert_close(run_gq(import_model(model), {"x": x}), [np.where(x < 0, x / 64, x)])


def test_a_recursive_function_is_refused():
    model = parse(
        """g (float[1] x) => (float[1] y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local" : 1]>
        Again (x) => (y) { y = local.Again(x) }"""
    )
    with pytest.raises(LimitError, match="nest"):
        import_model(model)


def test_a_branch_on_a_fixed_size_is_chosen_at_import():
    model = parse(
        """g (float[N, 1] x) => (float[N] y) {
            width = Shape<start=1>(x)
            is_one = Equal(width, one)
            y = If(is_one) <
                then_branch = a () => (float[N] r) { r = Squeeze(x, one) },
                else_branch = b () => (float[N] r) { r = ReduceMax<keepdims=0>(x, one) }>
        }""",
        one=[1],
    )
    assert labels(assert_matches_onnxruntime(model, {"x": floats(3, 1)})) == ["reshape"]


def test_old_opsets_unsorted_nodes_and_weights_listed_as_inputs():
    model = parse(
        """g (float[1, 2, 4, 4] x, float[2] w) => (float[?, ?, ?, ?] y) {
            y = Softmax<axis=2>(c)
            c = Slice<starts=[1], ends=[-1], axes=[3]>(b)
            b = Upsample<mode="linear">(a, scales)
            a = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], mode="reflect">(n)
            n = InstanceNormalization(x, w, w)
        }""",
        9,
        w=(2,),
        scales=np.float32([1, 1, 2, 1.5]),
    )
    module = assert_matches_onnxruntime(model, {"x": floats(1, 2, 4, 4)})
    assert list(module.main.input_types) == ["x"]


@given(
    mode=st.sampled_from(["nearest", "linear", "cubic"]),
    transform=st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    rounding=st.sampled_from(["floor", "round_prefer_floor"]),
    scales=st.tuples(*[st.sampled_from([0.5, 1.5, 2.0, 3.0, 4.0])] * 2),
    is_dynamic=st.booleans(),
)
def test_resize_matches_onnxruntime(mode, transform, rounding, scales, is_dynamic):
    model = parse(
        f"""g (float[1, 2, {"H, W" if is_dynamic else "6, 8"}] x) => (float[?, ?, ?, ?] y) {{
            y = Resize<mode="{mode}", coordinate_transformation_mode="{transform}",
                nearest_mode="{rounding}">(x, , scales)
        }}""",
        scales=np.float32([1, 1, *scales]),
    )
    assert_matches_onnxruntime(model, {"x": floats(1, 2, 6, 8)})


def test_nearest_upsampling_is_only_views():
    text = "g (float[N, 2, H, W] x) => (float[?, ?, ?, ?] y) { y = Resize(x, , scales) }"
    module = import_model(parse(text, scales=np.float32([1, 1, 2, 2])))
    assert labels(module) == ["reshape", "broadcast_to", "reshape"]


DYNAMIC_NODES = [
    "y = CumSum<reverse=1, exclusive=1>(x, two)",
    "y = Trilu(x)",
    "y = Tile(x, repeats)",
    'y = Pad<mode="reflect">(x, pads)',
    'y = Pad<mode="edge">(x, pads)',
    'y = Conv<auto_pad="SAME_LOWER", strides=[2, 3]>(x, w)',
    "y = ConvTranspose<strides=[2, 2], pads=[1, 0, 1, 1]>(x, w)",
    "y = MaxPool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1>(x)",
    "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(x)",  # noqa: E501
    "y = GroupNormalization<num_groups=2>(x, v, v)",
    'y = Einsum<equation="nchw,ncgw->nchg">(x, x)',
    "y, rest = Split<axis=2, num_outputs=2>(x)",
    "y = Slice(x, last, first, axes, last)",
    "y = Attention<is_causal=1>(x, x, x)",
    "order = ArgMax<axis=3>(x) y = GatherElements<axis=3>(x, order)",
    "row = ReduceMax<keepdims=0>(x, axes) t = Transpose<perm=[0, 2, 1]>(row) y = Softplus(t)",
]


@pytest.mark.parametrize("nodes", DYNAMIC_NODES)
def test_operators_follow_dynamic_image_sizes(nodes):
    model = parse(
        f"g (float[N, 4, H, W] x) => (float[] y) {{ {nodes} }}",
        23 if "Attention" in nodes else 21,
        two=2, repeats=[1, 2, 1, 3], pads=[0, 0, 2, 0, 0, 0, 1, 3], w=(4, 4, 3, 3), v=(4,),
        last=[-1], first=[-(2**62)], axes=[2],
    )  # fmt: skip
    assert_matches_onnxruntime(model, {"x": floats(2, 4, 6, 5)}, {"x": floats(1, 4, 7, 8)})


def test_assignment_to_fixed_rows_stays_on_the_device():
    text = "g (float[4, 3] x, float[2, 3] u) => (float[4, 3] y) { y = ScatterND(x, rows, u) }"
    inputs = {"x": floats(4, 3), "u": floats(2, 3, seed=2)}
    assert "scatter" not in labels(
        assert_matches_onnxruntime(parse(text, rows=[[3], [-4]]), inputs)
    )


FUSED_NODES = [
    "y = com.microsoft.BiasGelu(x, v)",
    "y = com.microsoft.FastGelu(x, v)",
    "y = com.microsoft.QuickGelu(x)",
    "y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, x)",
    'y = com.microsoft.FusedConv<activation="HardSigmoid", activation_params=[0.2, 0.5]>(x, k)',
    'f = Flatten<axis=2>(x) y = com.microsoft.FusedGemm<activation="Relu">(f, w, b)',
    "n, , , t = com.microsoft.SkipLayerNormalization(x, x, v, v, v) y = Mul(n, t)",
    "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, v)",
    "y = com.microsoft.Attention<num_heads=2>(x, w, b, mask)",
    "y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b)",
    "y = com.microsoft.MultiHeadAttention<num_heads=4>(x, x, x, b, mask)",
    """e, lengths = com.microsoft.EmbedLayerNormalization(mask, mask, t8, t8, t8, v, v, mask)
    y = com.microsoft.Attention<num_heads=2>(e, w, b, lengths)""",
]


@pytest.mark.parametrize("nodes", FUSED_NODES)
def test_fused_operators_match_onnxruntime(nodes):
    text = f"g (float[N, 3, 8] x, int32[N, 3] mask) => (float[] y) {{ {nodes} }}"
    model = parse(text, v=(8,), w=floats(8, 24) / 3, b=(24,), k=(2, 3, 3), t8=(5, 8))
    inputs = {"x": floats(2, 3, 8), "mask": np.int32([[1, 1, 1], [1, 1, 0]])}
    assert_matches_onnxruntime(model, inputs)


def test_the_error_lists_every_unsupported_node():
    model = parse(
        """g (float[2, 2] x) => (float[] y) {
            ["first"] a = local.Mystery(x)
            b = Relu(a)
            ["second"] y = Det(b)
        }"""
    )
    with pytest.raises(UnsupportedError, match=r"(?s)Mystery 'first'.*Det 'second'") as raised:
        import_model(model, fallback=False)
    assert "Relu" not in str(raised.value)


def test_an_ill_typed_node_is_named():
    text = 'g (float[2, 3] x) => (float[] y) { ["head"] y = MatMul(x, w) }'
    with pytest.raises(GraphError, match=r"MatMul 'head'.*\(2, 3\)"):
        import_model(parse(text, w=(4, 5)))


def test_a_long_chain_needs_no_recursion():
    model = parse("g (float[2] t0) => (float[2] t3000) {}")
    model.graph.node.extend(helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(3000))
    assert len(labels(import_model(model))) == 3000
