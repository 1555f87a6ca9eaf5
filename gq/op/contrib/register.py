"""Pattern tables by backend, and the passes that hand a backend its share of a model."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gq import ops, transform
from gq.errors import ConfigError
from gq.ir import IRModule
from gq.ops.regions import BACKENDS
from gq.passes.binding import bind_params_by_name
from gq.passes.canonical import expanding
from gq.passes.standard import rule_pass

PatternTable = Sequence[Sequence[Any]]
_TABLES: dict[str, Callable[[], PatternTable]] = {}


def register_pattern_table(compiler: str, table: Callable[[], PatternTable] | None = None) -> Any:
    """Register a function that lists a backend's `(name, pattern[, check])`; also a decorator."""

    def register(table: Callable[[], PatternTable]) -> Callable[[], PatternTable]:
        _TABLES[compiler] = table
        return table

    return register(table) if table else register


def get_pattern_table(compiler: str) -> PatternTable | None:
    return _TABLES[compiler]() if compiler in _TABLES else None


def partition_for(
    mod: IRModule,
    compiler: str,
    params: Mapping[str, Any] | None = None,
    desired_layouts: Mapping[str, Sequence[str]] | None = None,
) -> IRModule:
    """`mod` with batch norm folded, and each region that `compiler` supports in a function.

    `desired_layouts` is for a backend that wants other layouts, as in `ConvertLayout`.
    """
    if compiler == "onnxruntime":
        importlib.import_module("gq.formats.onnx")  # registers it
    if compiler not in BACKENDS and compiler not in _TABLES:
        raise ConfigError(f"there is no backend {compiler!r}; see register_backend")
    module = IRModule.from_expr(mod)
    passes = [
        rule_pass("RemoveBatchNorm", 0, expanding(ops.BatchNorm, ops.Dropout)),
        transform.FoldScaleAxis(),
        transform.SimplifyExpr(),
        transform.ConvertLayout(desired_layouts or {}),
        transform.FoldConstant(),
        transform.MergeComposite(get_pattern_table(compiler) or []),
        transform.AnnotateTarget(compiler),
        transform.MergeCompilerRegions(),
        transform.PartitionGraph(),
    ]
    bound = module.with_main(bind_params_by_name(module.main, params))
    return transform.Sequential(passes).run(bound, transform.PassContext(opt_level=3))
