"""The `onnx` package's own cases, for every operator that the manual lists."""

import random
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from gq.errors import UnsupportedError
from gq.formats.onnx import export_model, import_model
from gq.formats.onnx.node import CONVERTERS
from gq.ir.types import DTYPES
from tests.onnx_format.models import run_gq, run_onnxruntime
from tests.onnx_format.operator_table import BY_DEFINITION, MANUAL, current_manual
from tests.support import assert_same_bits

OPERATORS = sorted({name for domain, name in CONVERTERS if not domain} | {"If", *BY_DEFINITION})
SAMPLE = random.Random(0).sample(OPERATORS, 12)
# Forms that the manual's notes leave to onnxruntime.
LEFT_OUT = re.compile("training|bicubic|with_argmax|tf_crop_and_resize|scatter.*_mean")
# This case counts the padding that ceil_mode adds, unlike the other cases, PyTorch and onnxruntime.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    by_operator = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases():
            inputs, outputs = (list(map(as_array, values)) for values in case.data_sets[0])
            is_plain = all(x is not None and x.dtype.name in DTYPES for x in inputs + outputs)
            if is_plain and "expanded" not in case.name and case.name != DISPUTED:
                operator = case.model.graph.node[-1].op_type
                by_operator[operator].append((case.name, case.model, inputs, outputs))
    return by_operator


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None or isinstance(value, list) else np.asarray(value)


def imported(model, arrays):
    """The cases pass shapes and axes as inputs, where models hold them as constants."""
    inputs = {info.name: array for info, array in zip(model.graph.input, arrays, strict=True)}
    for kept in (len(inputs), 1, 0):
        frozen = onnx.ModelProto.FromString(model.SerializeToString())
        for name in list(inputs)[kept:]:
            frozen.graph.initializer.append(numpy_helper.from_array(inputs[name], name))
        try:
            return import_model(frozen, fallback=False), dict(list(inputs.items())[:kept])
        except UnsupportedError:
            if not kept:
                raise
    raise AssertionError


def runnable(cases, operator):
    for name, model, arrays, expected in cases[operator]:
        if not LEFT_OUT.search(name):
            yield name, *imported(model, arrays), expected


def assert_expected(name, results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        relative, absolute = (4e-3, 1e-3) if wanted.dtype == np.float16 else (1e-3, 1e-5)
        np.testing.assert_allclose(actual, wanted, relative, absolute, err_msg=name, strict=True)


def check_device(device, name, module, inputs, expected):
    results = run_gq(module, inputs, device)
    assert_expected(name, results, expected)
    if not re.search("conv2d|conv.d|dense|matmul", module.astext()):
        for actual, wanted in zip(results, run_gq(module, inputs), strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("operator", OPERATORS)
def test_reference_passes_every_case(cases, operator):
    for name, module, inputs, expected in runnable(cases, operator):
        assert_expected(name, run_gq(module, inputs), expected)


def test_the_cases_cover_most_operators(cases):
    assert sum(bool(cases[operator]) for operator in OPERATORS) > 0.9 * len(OPERATORS)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("operator", SAMPLE)
def test_kernels_pass_a_sample(cases, operator, device):
    for case in list(runnable(cases, operator))[-1:]:
        check_device(device, *case)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_kernels_pass_every_case(cases, operator, device):
    for case in runnable(cases, operator):
        check_device(device, *case)


@pytest.mark.parametrize("operator", OPERATORS)
def test_exported_cases_pass_in_onnxruntime(cases, operator):
    for name, module, inputs, expected in runnable(cases, operator):
        assert_expected(name, run_onnxruntime(export_model(module), inputs), expected)


def test_the_manual_lists_the_operators_of_the_code():
    assert MANUAL.read_text() == current_manual(), "run python -m tests.onnx_format.operator_table"
