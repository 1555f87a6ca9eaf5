"""Passes, and the means to order and write them."""

# ruff: noqa: F401

from gq.passes.custom import function_pass, module_pass
from gq.passes.manager import FunctionPass, ModulePass, Pass, PassContext, PassInfo, Sequential
from gq.passes.standard import (
    AlterOpLayout,
    AnnotateSpans,
    AnnotateTarget,
    BackwardFoldScaleAxis,
    CanonicalizeCast,
    CanonicalizeOps,
    CombineParallelConv2D,
    CombineParallelDense,
    ConvertLayout,
    DeadCodeElimination,
    DefuseOps,
    EliminateCommonSubexpr,
    FastMath,
    FoldConstant,
    FoldExplicitPadding,
    FoldScaleAxis,
    ForwardFoldScaleAxis,
    FuseOps,
    InferType,
    Inline,
    Legalize,
    MergeCompilerRegions,
    MergeComposite,
    PartitionGraph,
    PrintIR,
    RemoveUnusedFunctions,
    SimplifyExpr,
    SimplifyInference,
)

build_config = PassContext
