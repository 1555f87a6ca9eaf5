"""The passes that `quantize`, `build` and `optimize` run. Only the last heeds a `PassContext`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gq import ops
from gq.ir import Call, Constant, Expr, Function, IRModule
from gq.passes import algebra, canonical, parallel, scales, standard
from gq.passes.binding import bind_params_by_name
from gq.passes.folding import fold_call
from gq.passes.inlining import inline_everything
from gq.passes.manager import Pass, PassContext, Sequential, body_pass
from gq.passes.standard import rule_pass
from gq.passes.views import sink_views

Params = Mapping[str, Any] | None
# Folding forward would undo the normalisation of the very tensors that get quantized.
_FOLD_SCALES = body_pass(
    "BackwardFoldScaleAxis", 3, partial(scales.fold_scales_backward, constants_only=True)
)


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
        _FOLD_SCALES,
        standard.SimplifyExpr(),
        body_pass("ExpandConvTranspose", 0, canonical.expand_transposed_convolutions),
        rule_pass("PlainLayers", 0, *plain_layers, algebra.merge_views),
        body_pass("SinkViews", 0, sink_views),
        standard.FoldConstant(),
        _FOLD_SCALES,
        standard.SimplifyExpr(),
    ]
    return _run(passes, module, params)


def prepare(module: IRModule, params: Params = None) -> IRModule:
    """The model as `build` lowers it. Only the rounding of float matrix layers can change."""
    passes = [
        *_inference_form(),
        standard.FoldExplicitPadding(),
        _FOLD_SCALES,
        body_pass("MergeBiases", 0, lambda body: algebra.merge_constants(body, _is_float_layer)),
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

    return parallel.combine_parallel(body, is_projection, min_branches=2, whole_only=True)


def _is_float_layer(node: Expr) -> bool:
    is_layer = isinstance(node, Call) and isinstance(node.op, ops.MatrixOp | ops.ConvTranspose)
    return is_layer and node.args[0].type.is_float
