"""The standard passes, under Relay's names and at Relay's levels."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from gq import ops
from gq.ir import Expr, rewrite
from gq.ir.traversal import Rule
from gq.passes import algebra, canonical, inlining, scales
from gq.passes.folding import fold_call
from gq.passes.manager import ModulePass, Pass, PassInfo, body_pass

Factory = TypeVar("Factory", bound=Callable[..., Pass])


def standard(factory: Factory) -> Factory:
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
    return rule_pass("FoldConstant", 2, fold_call)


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
    dissolve = partial(
        inlining.inline_local, chosen=lambda function: "Compiler" not in function.attrs
    )
    return body_pass("DefuseOps", 3, dissolve)


@standard
def Inline() -> Pass:
    """Substitute the global functions that have the attribute `Inline` and do not recurse."""
    return ModulePass(PassInfo(1, "Inline"), lambda module, _: inlining.inline_marked(module))
