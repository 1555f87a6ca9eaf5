"""Quantized ONNX, in and out."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gq
from gq import ops
from gq.formats.onnx import export_model, import_model
from gq.ir import IRModule
from tests.onnx_format.models import (
    assert_close,
    assert_matches_onnxruntime,
    floats,
    labels,
    layer_dtypes,
    parse,
    run_gq,
    run_onnxruntime,
    sqnr,
)
from tests.support import random_array, var

BYTES = {"int8", "uint8"}


def convolutional():
    model = parse(
        """g (float[N, 3, 12, 12] x) => (float[N, 10] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)
            b = Relu(a)
            c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
            d = Conv<pads=[1, 1, 1, 1], group=8>(c, w2)
            e = Sigmoid(d)
            f = Mul(d, e)
            g = Conv(f, w3, b1)
            h = Add(g, c)
            i = ConvTranspose<strides=[2, 2]>(h, w4)
            j = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(i)
            k = Concat<axis=1>(j, h)
            l = Conv<pads=[1, 0, 0, 1]>(k, w5)
            m = GlobalAveragePool(l)
            n = Flatten(m)
            y = Gemm<transB=1>(n, w6, b6)
        }""",
        w1=(8, 3, 3, 3), b1=(8,), w2=(8, 1, 3, 3), w3=floats(8, 8, 1, 1) / 8, w4=(8, 4, 2, 2),
        w5=(16, 12, 2, 2), w6=(10, 16), b6=(10,),
    )  # fmt: skip
    return model, floats(16, 3, 12, 12) + 0.5


def attending():
    model = parse(
        """g (float[N, S, 32] x) => (float[N, S, 32] y) {
            n = LayerNormalization(x, gamma, beta)
            q = MatMul(n, wq)
            k = MatMul(n, wk)
            t = Transpose<perm=[0, 2, 1]>(k)
            s = MatMul(q, t)
            p = Softmax(s)
            c = MatMul(p, n)
            h = MatMul(c, wq)
            b = Add(h, beta)
            g = Gelu(b)
            o = MatMul(g, wk)
            y = Add(o, x)
        }""",
        gamma=np.ones(32, np.float32), beta=(32,), wq=floats(32, 32) / 12,
        wk=floats(32, 32, seed=2) / 12,
    )  # fmt: skip
    return model, floats(16, 6, 32, seed=3)


class Reader:
    def __init__(self, x):
        self.batches = iter([{"x": x}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("network", [convolutional, attending])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", True), ("QInt8", False)])
def test_statically_quantized_models_run_in_int8(tmp_path, network, form, activations, per_channel):
    tools = pytest.importorskip("onnxruntime.quantization")
    (model, x), path = network(), tmp_path / "int8.onnx"
    tools.quantize_static(
        model,
        path,
        Reader(x),
        quant_format=tools.QuantFormat[form],
        activation_type=tools.QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,  # or the oracle itself saturates without VNNI
    )
    module = import_model(path, fallback=False)
    assert layer_dtypes(module) <= BYTES
    assert "requantize" in labels(module)
    (expected,) = run_onnxruntime(onnx.load(path), {"x": x[:5]})
    assert sqnr(expected, run_gq(module, {"x": x[:5]})[0]) > 40
    assert sqnr(expected, run_onnxruntime(export_model(module), {"x": x[:5]})[0]) > 40


@pytest.mark.parametrize("network", [convolutional, attending])
def test_dynamically_quantized_models_run_in_int8(tmp_path, network):
    tools = pytest.importorskip("onnxruntime.quantization")
    (model, x), path = network(), tmp_path / "int8.onnx"
    tools.quantize_dynamic(model, path, weight_type=tools.QuantType.QUInt8)
    module = import_model(path, fallback=False)
    assert layer_dtypes(module) >= BYTES
    (expected,) = run_onnxruntime(onnx.load(path), {"x": x})
    assert sqnr(expected, run_gq(module, {"x": x})[0]) > 40
    assert sqnr(expected, run_onnxruntime(export_model(module), {"x": x})[0]) > 40


@pytest.mark.parametrize("scale", [2, 6])
def test_ties_between_integer_layers_round_to_even(scale):
    model = parse(
        """g (int8[N, 1] x) => (int8[N, 1] y) {
            y = QLinearMatMul(x, one, zero, w, one, zero, scale, zero)
        }""",
        one=np.float32(1), zero=np.int8(0), w=np.int8([[1]]), scale=np.float32(scale),
    )  # fmt: skip
    x = np.arange(-128, 128, dtype=np.int8)[:, None]
    module = gq.load(model)
    assert layer_dtypes(module) == {"int8"}
    assert_close(run_gq(module, {"x": x}), [np.rint(x / scale).astype(np.int8)], 0)


def test_padding_stands_for_the_zero_point():
    model = parse(
        """g (uint8[1, 1, 2, 2] q) => (float[1, 1, 2, 2] y) {
            x = DequantizeLinear(q, one, zero)
            w = DequantizeLinear(ones, one)
            y = Conv<pads=[1, 1, 1, 1]>(x, w)
        }""",
        one=np.float32(1), zero=np.uint8(100), ones=np.ones((1, 1, 3, 3), np.int8),
    )  # fmt: skip
    module, q = gq.load(model), np.full((1, 1, 2, 2), 101, np.uint8)
    assert layer_dtypes(module) == BYTES
    assert_close(run_gq(module, {"q": q}), [np.full(q.shape, 4, np.float32)], 0)


def test_a_depthwise_layer_takes_a_scale_for_each_input_channel():
    model = parse(
        """g (float[N, 3, 5, 5] x) => (float[N, 6, 5, 5] y) {
            q = QuantizeLinear(x, scales, zeros)
            d = DequantizeLinear(q, scales, zeros)
            w = DequantizeLinear(integers, step)
            y = Conv<pads=[1, 1, 1, 1], group=3>(d, w)
        }""",
        scales=np.float32([0.02, 0.05, 0.1]), zeros=np.uint8([128, 100, 30]), step=np.float32(0.01),
        integers=(floats(6, 1, 3, 3) * 30).astype(np.int8),
    )  # fmt: skip
    assert layer_dtypes(assert_matches_onnxruntime(model, {"x": floats(2, 3, 5, 5)})) == BYTES


FUSED_NODES = [
    "y = com.microsoft.DynamicQuantizeMatMul(x, w, steps, zeros, b)",
    "y = com.microsoft.MatMulIntegerToFloat(q, w, s, steps, z, zeros, b)",
    "y = com.microsoft.QAttention<num_heads=2>(q, w, b, s, steps, , z, zeros)",
    """r = com.microsoft.QLinearLeakyRelu<alpha=0.1>(q, s, z, s, z)
    y = DequantizeLinear(r, s, z)""",
]


@pytest.mark.parametrize("nodes", FUSED_NODES)
def test_fused_integer_operators_match_onnxruntime(nodes):
    rng = np.random.default_rng(0)
    body = f"q, s, z = DynamicQuantizeLinear(x) {nodes}"
    model = parse(
        f"g (float[N, 3, 8] x) => (float[?, ?, ?] y) {{ {body} }}",
        w=rng.integers(0, 256, (8, 24), np.uint8),
        zeros=rng.integers(100, 150, 24, np.uint8),
        steps=rng.random(24, np.float32) / 200,
        b=(24,),
    )
    inputs = {"x": floats(2, 3, 8)}
    (actual,) = run_gq(import_model(model, fallback=False), inputs)
    assert sqnr(run_onnxruntime(model, inputs)[0], actual) > 50


@given(seed=st.integers(0, 99), shift=st.integers(8, 34), has_residual=st.booleans())
def test_an_exported_layer_is_within_one_step(seed, shift, has_residual):
    rng = np.random.default_rng(seed)
    x, by_channel = var("x", (2, 8, 6, 6), "uint8"), (8, 1, 1)
    conv = ops.Conv(padding=(1, 1, 1, 1))
    sums = conv(x, random_array(rng, (8, 8, 3, 3), "int8"), random_array(rng, 8, "uint8"))
    terms = [sums, rng.integers(0, 2 ** (shift - 8), by_channel, np.int32, endpoint=True)]
    terms += [x, np.int64(2**shift // 3)] if has_residual else []
    offset = rng.integers(0, 2 ** (shift + 8), by_channel)
    module = IRModule.from_expr(ops.Requantize("uint8", 3, 250)(offset, np.int32(shift), *terms))
    inputs = {"x": random_array(rng, x.shape, "uint8")}
    (exported,) = run_onnxruntime(export_model(module), inputs)
    steps = np.abs(run_gq(module, inputs)[0].astype(int) - exported)
    assert steps.max() <= 1
    assert steps.mean() < 0.01


@pytest.mark.parametrize("multiplier", [0, 1, 2**20 + 1])
@pytest.mark.parametrize("offset", [0, 2**31, 2**38 + 1])
def test_onnxruntime_can_fuse_a_layer_that_pads_each_channel_its_own_way(multiplier, offset):
    rng, x = np.random.default_rng(0), var("x", (2, 8, 6, 6), "uint8")
    conv = ops.Conv(padding=(1, 1, 1, 1))
    sums = conv(x, random_array(rng, (8, 8, 3, 3), "int8"), random_array(rng, 8, "uint8"))
    operands = np.int64(offset), np.int32(32), sums, np.int32(multiplier)
    module = IRModule.from_expr(ops.Requantize("uint8", 0, 255)(*operands))
    inputs = {"x": random_array(rng, x.shape, "uint8")}
    (exported,) = run_onnxruntime(export_model(module), inputs, optimise=True)
    assert np.abs(run_gq(module, inputs)[0].astype(int) - exported).max() <= 1


def test_onnxruntime_can_fuse_an_exported_average_pool():
    model = parse(
        """g (uint8[1, 2, 4, 4] q) => (uint8[1, 2, 2, 2] y) {
            x = DequantizeLinear(q, step, zero)
            mean = AveragePool<kernel_shape=[3, 3]>(x)
            y = QuantizeLinear(mean, step, zero)
        }""",
        step=np.float32(0.1), zero=np.uint8(7),
    )  # fmt: skip
    module, inputs = gq.load(model), {"q": np.arange(32, dtype=np.uint8).reshape(1, 2, 4, 4)}
    exported = run_onnxruntime(export_model(module), inputs, optimise=True)
    assert_close(exported, run_gq(module, inputs), 0)


@pytest.mark.parametrize("target", ["scales", ", sizes"])
def test_onnxruntime_can_move_layouts_through_an_exported_resize(target):
    model = parse(
        f"""g (float[2, 4, 5, 5] x) => (float[2, 4, 10, 10] y) {{
            q = QuantizeLinear(x, step, zero)
            d = DequantizeLinear(q, step, zero)
            weights = DequantizeLinear(w, step, zero)
            c = Conv(d, weights)
            cq = QuantizeLinear(c, coarse, zero)
            cd = DequantizeLinear(cq, coarse, zero)
            r = Resize<mode="linear">(cd, , {target})
            rq = QuantizeLinear(r, coarse, zero)
            rd = DequantizeLinear(rq, coarse, zero)
            e = Conv(rd, weights)
            eq = QuantizeLinear(e, step, zero)
            y = DequantizeLinear(eq, step, zero)
        }}""",
        step=np.float32(0.013), coarse=np.float32(0.0171), zero=np.uint8(0),
        w=np.arange(16, dtype=np.uint8).reshape(4, 4, 1, 1), scales=np.float32([1, 1, 2, 2]),
        sizes=[2, 4, 10, 10],
    )  # fmt: skip
    module, inputs = gq.load(model), {"x": floats(2, 4, 5, 5)}
    (exported,) = run_onnxruntime(export_model(module), inputs, optimise=True)
    assert sqnr(run_gq(module, inputs)[0], exported) > 40


CONFIGS = {"default": {}, "relay": {"preset": "relay", "calibrate_mode": "percentile"}}


@pytest.mark.parametrize("network", [convolutional, attending])
@pytest.mark.parametrize("config", CONFIGS)
def test_exported_int8_models_agree_to_within_rounding(tmp_path, network, config):
    model, x = network()
    with gq.qconfig(**CONFIGS[config]):
        int8 = gq.quantize(gq.load(model), dataset=x)
    gq.export(int8, tmp_path / "qdq.onnx")
    exported = onnx.load(tmp_path / "qdq.onnx")
    onnx.checker.check_model(exported, full_check=True)
    inputs = {"x": x[:3, :5] if network is attending else x[:3]}
    (expected,) = run_gq(int8, inputs)
    for optimise in (False, True):
        assert sqnr(expected, run_onnxruntime(exported, inputs, optimise)[0]) > 45
    if config == "default":
        assert {"QuantizeLinear", "DequantizeLinear"} <= {n.op_type for n in exported.graph.node}
        assert layer_dtypes(gq.load(exported)) == layer_dtypes(int8) <= BYTES
