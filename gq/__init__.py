"""An int8 inference compiler and runtime that gives the same bits on NVIDIA GPUs and on CPUs.

model = gq.load("resnet50.onnx")
int8 = gq.quantize(model, dataset="calibration.npz")
logits = gq.build(int8)(images)
"""

import importlib
from typing import Any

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

# Public names by the module that defines them, which is imported on first use to keep start-up short.
_EXPORTS = {
    "gq.engine": ["Engine", "build"],
    "gq.formats.datasets": ["with_normalization"],
    "gq.formats.models": ["export", "load", "save"],
    "gq.jobs": ["run_dataset"],
    "gq.reports.benchmark": ["bench"],
    "gq.reports.comparison": ["compare"],
    "gq.reports.inspection": ["inspect"],
    "gq.ir": [
        "Call",
        "Constant",
        "Expr",
        "Function",
        "GlobalVar",
        "IRModule",
        "TensorType",
        "Tuple",
        "TupleGetItem",
        "TupleType",
        "Var",
    ],
    "gq.quantization": ["current_qconfig", "qconfig", "quantize"],
}
_SUBMODULES = ["ir", "ops", "quantization"]
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"gq.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'gq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
