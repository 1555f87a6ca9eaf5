"""Operators that gq leaves to onnxruntime."""

import dataclasses
import pickle
import sys

import numpy as np
import onnx
import pytest

import gq
from gq import ops
from gq.errors import FormatError, InputError, UnsupportedError
from gq.ir import calls
from gq.op.contrib import partition_for
from tests.onnx_format.models import (
    assert_close,
    assert_matches_onnxruntime,
    floats,
    layer_dtypes,
    parse,
    run_gq,
    run_onnxruntime,
    sqnr,
)

pytest.importorskip("onnxruntime")


def regions(module):
    return [call.op for call in calls(module.main.body) if isinstance(call.op, ops.OnnxNodes)]


def detector():
    return parse(
        """g (float[1, 8, 16] x) => (float[?, 4] y) {
            boxes = MatMul(x, w)
            columns = MatMul(x, v)
            scores = Transpose<perm=[0, 2, 1]>(columns)
            ["nms"] chosen = NonMaxSuppression(boxes, scores, most, overlap, floor)
            rows = Gather<axis=1>(chosen, two)
            kept = Gather<axis=1>(x, rows)
            flat = Reshape(kept, shape)
            y = MatMul(flat, w)
        }""",
        w=(16, 4), v=(16, 1), most=[8], overlap=np.float32([0.9]), floor=np.float32([1]), two=2,
        shape=[-1, 16],
    )  # fmt: skip


def test_sizes_that_depend_on_the_data_reach_later_layers():
    feeds = [{"x": floats(1, 8, 16, seed=seed)} for seed in (1, 2, 3)]
    nothing_found = {"x": np.zeros((1, 8, 16), np.float32)}
    module = assert_matches_onnxruntime(detector(), *feeds, nothing_found, fallback=True)
    assert [region.op_types for region in regions(module)] == [("NonMaxSuppression",)]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_regions_survive_quantizing_saving_and_pickling(tmp_path, device):
    x = floats(16, 8, 16)
    gq.save(gq.quantize(gq.load(detector()), dataset=x), tmp_path / "model.gq")
    int8 = gq.load(tmp_path / "model.gq")
    assert layer_dtypes(int8) <= {"int8", "uint8"}
    engine = gq.build(int8, device)
    result = engine(x[:1])
    assert sqnr(run_onnxruntime(detector(), {"x": x[:1]})[0], result) > 30
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(engine))(x[:1]), result)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_recurrent_layer_takes_an_empty_batch_and_refuses_an_empty_sequence(device):
    model = parse(
        "g (float[T, N, 3] x) => (float[1, N, 2] y) { steps, y = GRU<hidden_size=2>(x, w, r) }",
        w=(1, 6, 3), r=(1, 6, 2),
    )  # fmt: skip
    engine = gq.build(gq.load(model), device)
    assert engine(floats(4, 0, 3)).shape == (1, 0, 2)
    with pytest.raises(InputError, match="empty sequence"):
        engine(floats(0, 4, 3))


MODELS = {
    "recurrent": "y, , = LSTM<hidden_size=2>(x, w, r)",
    "only the size is read": """
        positive = Greater(x, zero)
        found = NonZero(positive)
        size = Shape(found)
        y = ConstantOfShape<value=float[1] {2}>(size)""",
    "a loop reads outer values": """
        twice = Add(x, x)
        last = Loop(three, , x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] u) {
            on = Identity(go)
            u = Mul(v, twice)
        }>
        y = Relu(last)""",
    "a sequence passes through a loop": """
        none = SequenceEmpty()
        all = Loop(three, , none) <body = b (int64 i, bool go, seq(float[]) s) => (bool on, seq(float[]) t) {
            on = Identity(go)
            t = SequenceInsert(s, x)
        }>
        y = ConcatFromSequence<axis=0>(all)""",  # noqa: E501
    "a branch on the data": """
        total = ReduceSum<keepdims=0>(x)
        is_up = Greater(total, zero)
        y = If(is_up) <
            then_branch = a () => (float[?, ?, ?] t) { t = Neg(x) },
            else_branch = b () => (float[?, ?, ?] e) { e = Concat<axis=1>(x, x) }>""",
    "strings in between": "whole = Cast<to=7>(x) words = Cast<to=8>(whole) y = Cast<to=1>(words)",
}


@pytest.mark.parametrize("name", MODELS)
def test_models_with_missing_operators_still_run(name):
    text = f"g (float[S, N, 3] x) => (float[] y) {{ {MODELS[name]} }}"
    model = parse(text, w=(1, 8, 3), r=(1, 8, 2), zero=np.float32(0), three=3)
    feeds = {"x": floats(4, 2, 3) + 1}, {"x": floats(2, 1, 3) - 1}
    assert regions(assert_matches_onnxruntime(model, *feeds, fallback=True))


def test_neighbouring_nodes_share_a_region():
    model = parse(
        """g (float[N, 2, 2] x) => (float[] y) {
            a = Det(x)
            b = Asinh(a)
            c = Unique(b)
            y = Relu(c)
        }"""
    )
    module = assert_matches_onnxruntime(model, {"x": floats(5, 2, 2)}, fallback=True)
    assert [region.op_types for region in regions(module)] == [("Det", "Asinh", "Unique")]


def test_a_model_can_be_partitioned_for_onnxruntime():
    text = "g (float[N, 3] x) => (float[N, 2] y) { h = MatMul(x, w) y = Softmax(h) }"
    module, inputs = gq.load(parse(text, w=(3, 2))), {"x": floats(4, 3)}
    partitioned = partition_for(module, "onnxruntime")
    assert len(partitioned.functions) == 2
    assert_close(run_gq(partitioned, inputs), run_gq(module, inputs))


def test_float16_regions_compute_in_float32():
    model = parse("g (float16[2, 2] x) => (float16 y) { y = Det(x) }")
    result = run_gq(gq.load(model), {"x": np.float16([[2, 1], [1, 2]])})
    assert_close(result, [np.array(3, np.float16)])


def test_without_onnxruntime_the_error_names_operators_and_remedy(monkeypatch, tmp_path):
    gq.save(gq.load(detector()), tmp_path / "model.gq")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(
        UnsupportedError, match=r"(?s)pip install onnxruntime.*NonMaxSuppression 'nms'"
    ):
        gq.load(detector())
    with pytest.raises(UnsupportedError, match=r"NonMaxSuppression.*pip install onnxruntime"):
        run_gq(gq.load(tmp_path / "model.gq"), {"x": floats(1, 8, 16)})


def test_a_region_cannot_read_a_file_or_load_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_bytes(bytes(64))
    (region,) = regions(gq.load(detector()))
    reader, loader = region.parsed(), region.parsed()
    onnx.external_data_helper.set_external_data(reader.graph.initializer[0], "private")
    loader.graph.node[0].op_type, loader.graph.node[0].domain = "EPContext", "com.microsoft"
    for model, error, message in (
        (reader, FormatError, "a file"),
        (loader, UnsupportedError, "code"),
    ):
        with pytest.raises(error, match=message):
            dataclasses.replace(region, model=model.SerializeToString()).reference()
