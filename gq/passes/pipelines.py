"""The passes that `quantize`, `build` and `optimize` run. Only the last heeds a `PassContext`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Function, IRModule, Var
from gq.passes import algebra, canonical, parallel, scales, standard
from gq.passes.binding import bind_params_by_name
from gq.passes.channels import channel_axes
from gq.passes.folding import fold_call
from gq.passes.inlining import inline_everything
from gq.passes.manager import Pass, PassContext, Sequential, body_pass
from gq.passes.standard import rule_pass
from gq.passes.views import sink_views

Params = Mapping[str, Any] | None


def simplify(module: IRModule, params: Params = None) -> IRModule:
    """The float model as the quantizer wants it.

    One function, whose convolutions and pools are channels-first, whose weights are constants with
    batch norm folded in, and whose biases are one add each. Activations and norms stay whole.
    """
    layers = ops.Conv, ops.ConvTranspose, ops.Pool, ops.LayoutTransform
    plain_layers = canonical.expanding(*layers), canonical.to_channels_first, fold_call
    passes = [
        *_inference_form(),
        standard.FoldExplicitPadding(),
        _fold_scales(_has_constant_parameters),
        standard.SimplifyExpr(),
        body_pass("ExpandConvTranspose", 0, canonical.expand_transposed_convolutions),
        rule_pass("PlainLayers", 0, *plain_layers, algebra.merge_views),
        body_pass("SinkViews", 0, sink_views),
        standard.FoldConstant(),
        _fold_scales(_has_constant_parameters),
        standard.SimplifyExpr(),
    ]
    return _run(passes, module, params)


def prepare(module: IRModule, params: Params = None) -> IRModule:
    """The model as `build` lowers it. Only the rounding of float matrix layers can change."""
    passes = [
        *_inference_form(),
        standard.FoldExplicitPadding(),
        _fold_scales(lambda node: _has_constant_parameters(node) and not _sums_exactly(node)),
        body_pass("MergeBiases", 0, lambda body: algebra.merge_constants(body, _rounds_anyway)),
        body_pass("CombineProjections", 0, _combine_projections),
    ]
    return _run(passes, module, params)


def optimize(
    mod: IRModule | Function | Expr, target: object = None, params: Params = None
) -> tuple[IRModule, dict[str, Any]]:
    """The module after the standard passes that the current `PassContext` enables, fused.

    `params` become constants inside it, so the second result is empty. The graph is the same for
    every `target`: each backend chooses layouts and kernels when it is built.
    """
    module = IRModule.from_expr(mod)
    passes = [
        standard.Legalize(),
        standard.SimplifyInference(),
        standard.EliminateCommonSubexpr(),
        standard.CombineParallelConv2D(),
        standard.CombineParallelDense(),
        standard.FoldConstant(),
        standard.FoldScaleAxis(),
        standard.SimplifyExpr(),
        standard.CanonicalizeCast(),
        standard.CanonicalizeOps(),
        standard.AlterOpLayout(),
        standard.FastMath(),
        standard.FoldConstant(),
        standard.FuseOps(),
        standard.Inline(),
    ]
    return Sequential(passes)(module.with_main(bind_params_by_name(module.main, params))), {}


def _inference_form() -> list[Pass]:
    """Passes that change no bit."""
    expand = canonical.expanding(ops.BatchNorm, ops.Dropout, ops.BiasAdd, ops.QnnOp, ops.Marker)
    return [
        rule_pass("SimplifyExactly", 0, expand, fold_call, *algebra.EXACT_RULES),
        standard.EliminateCommonSubexpr(),
    ]


def _run(passes: list[Pass], module: IRModule, params: Params) -> IRModule:
    module = inline_everything(module.with_main(bind_params_by_name(module.main, params)))
    return Sequential(passes).run(module, PassContext(opt_level=3))


def _combine_projections(body: Expr) -> Expr:
    """Attention's query, key and value layers become one launch."""

    def is_projection(layer: Call) -> bool:
        is_dense = isinstance(layer.op, ops.Dense) and isinstance(layer.args[1], Constant)
        return is_dense and layer.type.is_integer

    return parallel.combine_parallel(body, is_projection, min_branches=2, free_only=True)


def _fold_scales(crosses: Callable[[Expr], bool]) -> Pass:
    # Folding forward would undo the normalisation of the very tensors that get quantized.
    fold = partial(scales.fold_scales_backward, crosses=crosses)
    return body_pass("BackwardFoldScaleAxis", 3, fold)


def _has_constant_parameters(node: Expr) -> bool:
    """A weight or bias that is an input would have to be scaled in every run."""
    parameters = node.args[1:] if channel_axes(node) else node.args
    return not any(isinstance(parameter, Var) for parameter in parameters)


def _sums_exactly(node: Expr) -> bool:
    """True for a layer whose weights are whole numbers, as in a simulated integer model."""
    weight = node.args[1] if channel_axes(node) else None
    if not isinstance(weight, Constant):
        return False
    # The first filter alone settles it for almost every float layer.
    return all(np.array_equal(part, np.rint(part)) for part in (weight.data[:1], weight.data))


def _rounds_anyway(node: Expr) -> bool:
    return bool(channel_axes(node)) and node.type.is_float and not _sums_exactly(node)
