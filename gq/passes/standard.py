"""The standard passes, under Relay's names and at Relay's levels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from gq import ops
from gq.ir import Call, Constant, Expr, Function, IRModule, rewrite
from gq.ir.traversal import Rule
from gq.passes import (
    algebra,
    canonical,
    fusion,
    hooks,
    inlining,
    layouts,
    parallel,
    partition,
    scales,
    spans,
)
from gq.passes.folding import fold_call
from gq.passes.manager import FunctionPass, ModulePass, Pass, PassContext, PassInfo, body_pass


def standard[Factory: Callable[..., Pass]](factory: Factory) -> Factory:
    """Let other passes require this one by name."""
    Pass.standard[factory.__name__] = factory
    return factory


def rule_pass(name: str, opt_level: int, *rules: Rule) -> Pass:
    """A pass that applies `rules` until none matches."""
    return body_pass(name, opt_level, lambda body: rewrite(body, *rules))


@standard
def InferType() -> Pass:
    """Nothing is left to infer: nodes are typed when they are made."""
    return ModulePass(PassInfo(0, "InferType"), lambda module, _: module)


@standard
def SimplifyInference() -> Pass:
    """Batch norm becomes a multiply and an add, other norms are expanded, and dropout goes."""
    return rule_pass("SimplifyInference", 0, canonical.expanding(*canonical.NORMS, ops.Dropout))


@standard
def FoldConstant(fold_qnn: bool = False) -> Pass:
    """Evaluate calls on constants; those of qnn operators only with `fold_qnn`."""

    def lower_qnn(node: Call) -> Expr | None:
        on_constants = all(isinstance(arg, Constant) for arg in node.args)
        return canonical.expanding(ops.QnnOp)(node) if fold_qnn and on_constants else None

    return rule_pass("FoldConstant", 2, fold_call, lower_qnn)


@standard
def BackwardFoldScaleAxis() -> Pass:
    """Move a constant factor for each channel into the weights of the layer before it."""
    return body_pass("BackwardFoldScaleAxis", 3, scales.fold_scales_backward)


@standard
def ForwardFoldScaleAxis() -> Pass:
    """Move a constant factor for each channel into the weights of the layers after it."""
    return body_pass("ForwardFoldScaleAxis", 3, scales.fold_scales_forward)


@standard
def FoldScaleAxis() -> Pass:
    """Fold constants, and then factors into weights: backward where possible, else forward."""

    def fold(body: Expr) -> Expr:
        return scales.fold_scales_forward(scales.fold_scales_backward(rewrite(body, fold_call)))

    return body_pass("FoldScaleAxis", 3, fold)


@standard
def CanonicalizeOps() -> Pass:
    """`bias_add` becomes a broadcast add."""
    return rule_pass("CanonicalizeOps", 3, canonical.expanding(ops.BiasAdd))


@standard
def CanonicalizeCast() -> Pass:
    """Give each elementwise reader of a widening cast its own copy of the cast."""
    return body_pass("CanonicalizeCast", 3, canonical.duplicate_widening_casts)


@standard
def SimplifyExpr() -> Pass:
    """Merge chains of views, casts, clips and constant adds or multiplies; drop idle calls."""
    rules = *algebra.EXACT_RULES, algebra.drop_added_zero

    def simplify(body: Expr) -> Expr:
        return rewrite(algebra.merge_constants(rewrite(body, *rules)), *rules)

    return body_pass("SimplifyExpr", 0, simplify)


@standard
def FoldExplicitPadding() -> Pass:
    """A border of zeros before a convolution becomes the convolution's padding."""
    return rule_pass("FoldExplicitPadding", 0, algebra.fold_padding)


@standard
def EliminateCommonSubexpr(fskip: Callable[[Expr], bool] | None = None) -> Pass:
    """Equal calls on the same operands become one, unless `fskip(call)`."""
    merge = partial(algebra.merge_common_subexpressions, skip=fskip)
    return body_pass("EliminateCommonSubexpr", 3, merge)


@standard
def FastMath() -> Pass:
    """Exp, erf, tanh and softmax become their `fast_` forms, which are good to 2e-4."""
    return rule_pass("FastMath", 4, canonical.use_fast_math)


@standard
def DefuseOps() -> Pass:
    """Dissolve the groups that `FuseOps` made."""
    dissolve = partial(inlining.inline_local, chosen=fusion.is_fused)
    return body_pass("DefuseOps", 3, dissolve)


@standard
def Inline() -> Pass:
    """Substitute the global functions that have the attribute `Inline` and do not recurse."""
    return ModulePass(PassInfo(1, "Inline"), lambda module, _: inlining.inline_marked(module))


@standard
def CombineParallelConv2D(min_num_branches: int = 3) -> Pass:
    """Like convolutions on one input become one wide convolution and slices."""
    return _combining("CombineParallelConv2D", "nn.conv2d", min_num_branches)


@standard
def CombineParallelDense(min_num_branches: int = 3, to_batch: bool = True) -> Pass:
    """Dense layers on one input become one wide layer and slices, whatever `to_batch` says."""
    return _combining("CombineParallelDense", "nn.dense", min_num_branches)


def _combining(name: str, label: str, least: int) -> Pass:
    def is_chosen(layer: Call) -> bool:
        return layer.op.label == label

    return body_pass(name, 4, lambda body: parallel.combine_parallel(body, is_chosen, least))


@standard
def FuseOps(fuse_opt_level: int = -1) -> Pass:
    """Wrap the calls of each kernel in a function. Level 0 fuses nothing; -1 is the context's."""

    def fuse(function: Function, _: IRModule, context: PassContext) -> Function:
        level = context.opt_level if fuse_opt_level == -1 else fuse_opt_level
        return function.with_body(fusion.fuse(function.body, level))

    return FunctionPass(PassInfo(0, "FuseOps"), fuse)


@standard
def AnnotateSpans() -> Pass:
    """Set each call's `span.line` to its line in the module's text."""
    return ModulePass(PassInfo(0, "AnnotateSpans"), lambda module, _: spans.annotate_spans(module))


def ConvertLayout(desired_layouts: Mapping[str, Sequence[str]]) -> Pass:
    """Move the named layers, and what can follow them, to `[data layout, kernel layout]`."""
    convert = partial(layouts.convert_layouts, desired=desired_layouts)
    return body_pass("ConvertLayout", 3, convert)


@standard
def AlterOpLayout() -> Pass:
    """Let each operator's "FTVMAlterOpLayout" hook replace it by one in another layout."""
    return body_pass("AlterOpLayout", 3, layouts.alter_layouts)


@standard
def Legalize(legalize_map_attr_name: str = "FTVMLegalize") -> Pass:
    """Let each operator's hook replace it, then lower qnn operators to plain integer ones."""

    def legalize(body: Expr) -> Expr:
        return rewrite(hooks.legalize(body, legalize_map_attr_name), canonical.expanding(ops.QnnOp))

    return body_pass("Legalize", 1, legalize)


@standard
def RemoveUnusedFunctions(entry_functions: Sequence[str] | None = None) -> Pass:
    """Drop the global functions that no entry, by default `main`, leads to."""

    def remove(module: IRModule, _: PassContext) -> IRModule:
        entries = entry_functions or ["main"]
        used = set(entries).union(*(inlining.reachable(module, name) for name in entries))
        return IRModule({n: f for n, f in module.functions.items() if n in used}, module.attrs)

    return ModulePass(PassInfo(1, "RemoveUnusedFunctions"), remove)


@standard
def DeadCodeElimination() -> Pass:
    """Nothing is left to remove: a graph holds only what its result reads."""
    return ModulePass(PassInfo(1, "DeadCodeElimination"), lambda module, _: module)


def PrintIR(header: str = "", show_meta_data: bool = False) -> Pass:
    """Print the module."""

    def show(module: IRModule, _: PassContext) -> IRModule:
        print(f"PrintIR({header}):\n{module.astext(show_meta_data)}")
        return module

    return ModulePass(PassInfo(0, "PrintIR"), show)


def MergeComposite(pattern_table: Iterable[Sequence[Any]]) -> Pass:
    """Wrap each match of `(name, pattern[, check])` in a function; earlier entries win."""
    entries = list(pattern_table)

    def merge(body: Expr) -> Expr:
        for name, pattern, *check in entries:
            body = pattern.partition(body, {"Composite": name}, *check)
        return body

    return body_pass("MergeComposite", 0, merge)


def AnnotateTarget(targets: str | Sequence[str], include_non_call_ops: bool = True) -> Pass:
    """Mark each call and composite for the first of the backends `targets` that supports it."""
    annotate = partial(
        partition.annotate_targets,
        targets=[targets] if isinstance(targets, str) else list(targets),
        include_non_call_ops=include_non_call_ops,
    )
    return body_pass("AnnotateTarget", 0, annotate)


@standard
def MergeCompilerRegions() -> Pass:
    """Join neighbouring regions of one backend, unless that makes a cycle."""
    return body_pass("MergeCompilerRegions", 0, partition.merge_marked_regions)


@standard
def PartitionGraph(mod_name: str = "default", bind_constants: bool = True) -> Pass:
    """Lift each marked region into a global function, which later passes leave alone."""

    def lift(module: IRModule, _: PassContext) -> IRModule:
        return partition.partition_graph(module, mod_name, bind_constants)

    return ModulePass(PassInfo(0, "PartitionGraph"), lift)
