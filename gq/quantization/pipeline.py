"""`gq.quantize`: annotate, calibrate, realize, and check the result."""

from collections.abc import Mapping
from typing import Any

from gq.ir import Expr, Function, IRModule
from gq.progress import Progress, silent
from gq.quantization.annotation import annotate
from gq.quantization.calibration import calibrate
from gq.quantization.config import QConfig, resolve_config
from gq.quantization.realization import realize


def quantize(
    mod: IRModule | Function | Expr,
    params: Mapping[str, Any] | None = None,
    dataset: Any = None,
    config: QConfig | None = None,
    progress: Progress = silent,
) -> IRModule:
    """The model in int8, with float inputs and outputs."""
    config = resolve_config(config)
    annotated = annotate(mod, params, config)
    return realize(annotated, calibrate(annotated, dataset, config, progress), config)
