"""An int8 inference compiler and runtime that gives the same bits on NVIDIA GPUs and on CPUs.

model = gq.load("resnet50.onnx")
int8 = gq.quantize(model, dataset="calibration.npz")
logits = gq.build(int8)(images)
"""

import importlib
import typing

from gq.errors import (
    ConfigError,
    DeviceError,
    Error,
    FormatError,
    GraphError,
    InputError,
    LimitError,
    PassError,
    QuantizationError,
    UnsupportedError,
)

__version__ = "0.1.0"

_OPERATORS = """
    abs add all any arange argmax argmin atan bitwise_and bitwise_not bitwise_or bitwise_xor
    broadcast_to broadcast_to_like cast cast_like ceil clip concatenate copy cos divide equal erf
    exp expand_dims floor floor_divide floor_mod full full_like greater greater_equal isnan
    layout_transform left_shift less less_equal log log2 logical_and logical_not logical_or
    logical_xor max maximum mean mean_variance min minimum mod multiply negative not_equal ones
    ones_like power prod reinterpret repeat reshape reshape_like reverse right_shift round rsqrt
    shape_of sigmoid sign sin slice_like split sqrt squeeze stack std strided_slice subtract sum
    take tanh tile transpose trunc variance where zeros zeros_like
"""
# Public names by the module that defines them, which is imported on first use.
_EXPORTS = {
    "gq.build_module": ["bind_params_by_name", "cpu", "create_executor", "cuda", "optimize"],
    "gq.expr_functor": ["ExprFunctor", "ExprMutator", "ExprVisitor"],
    "gq.engine": ["Engine", "build"],
    "gq.formats.datasets": ["with_normalization"],
    "gq.formats.models": ["export", "load", "save"],
    "gq.frontend.values": ["Any", "const", "scalar_type", "var"],
    "gq.nd": ["load_param_dict", "save_param_dict"],
    "gq.op": [*_OPERATORS.split(), "annotation"],
    "gq.passes.binding": ["bind"],
    "gq.transform": ["build_config"],
    "gq.jobs": ["run_dataset"],
    "gq.reports.benchmark": ["bench"],
    "gq.reports.comparison": ["compare"],
    "gq.reports.inspection": ["inspect"],
    "gq.ir": [
        "Call",
        "Constant",
        "Expr",
        "FuncType",
        "Function",
        "GlobalVar",
        "IRModule",
        "TensorType",
        "Tuple",
        "TupleGetItem",
        "TupleType",
        "Var",
        "structural_equal",
    ],
    "gq.quantization": ["current_qconfig", "qconfig", "quantize"],
}
_SUBMODULES = [
    "analysis",
    "build_module",
    "contrib",
    "dataflow_pattern",
    "expr_functor",
    "instrument",
    "ir",
    "nd",
    "nn",
    "op",
    "ops",
    "qnn",
    "quantization",
    "testing",
    "transform",
]
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> typing.Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"gq.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'gq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
