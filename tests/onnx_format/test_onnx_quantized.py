"""Quantized ONNX, in and out."""

import numpy as np
import onnx
import pytest

import gq
from gq.formats.onnx import export_model, import_model
from tests.onnx_format.models import (
    assert_close,
    floats,
    labels,
    layer_dtypes,
    parse,
    run_gq,
    run_onnxruntime,
    sqnr,
)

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
