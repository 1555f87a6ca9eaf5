"""Small ONNX models from text, and onnxruntime as their oracle."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import gq
from gq import ops
from gq.formats.onnx import export_model, import_model
from gq.ir import calls
from gq.runtime.stages import is_host_call
from tests.support import run_on


def parse(text, opset=20, **weights):
    """A model in ONNX's text form. A tuple among `weights` is the shape of a random one."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.standard_normal(value, np.float32) if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def floats(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run_onnxruntime(model, inputs, optimise=False):
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def run_gq(module, inputs, device="reference"):
    return list(gq.build(module, device=device).run(inputs).values())


def assert_close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


def assert_matches_onnxruntime(model, *feeds, fallback=False):
    """As imported, as lowered to kernel steps, and after a trip through the exporter."""
    module = import_model(model, fallback)
    exported = export_model(module)
    onnx.checker.check_model(exported)
    for inputs in feeds:
        expected = run_onnxruntime(model, inputs)
        assert_close(run_gq(module, inputs), expected)
        assert_close(run_onnxruntime(exported, inputs), expected)
        if not any(map(is_host_call, calls(module.main.body))):
            assert_close(run_on(module, "interpreter", inputs), expected)
    return module


def labels(module):
    return [call.op.label for call in calls(module.main.body)]


def layer_dtypes(module):
    """The operand dtypes of the matrix layers."""
    layers = (call for call in calls(module.main.body) if isinstance(call.op, ops.MatrixOp))
    return {operand.dtype for layer in layers for operand in layer.args}


def sqnr(expected, actual):
    noise = np.square(expected.astype(np.float64) - actual).sum()
    return 10 * np.log10(np.square(expected, dtype=np.float64).sum() / max(noise, 1e-30))
