"""Bringing a model to the form that annotation reads."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from gq import ops
from gq.errors import ConfigError
from gq.ir import Call, Constant, Expr, Function, IRModule, Kind, Var, calls, rebuild, rewrite
from gq.passes import pipelines
from gq.passes.algebra import merge_views
from gq.passes.folding import fold_call
from gq.quantization.config import QConfig, suggestion
from gq.quantization.points import Names, display_name, is_layer

# The most products of two 8-bit values whose sum surely fits int32.
LONGEST_SUM = (2**31 - 1) // (255 * 127)


def prepare(
    module: IRModule | Function | Expr, params: Mapping[str, Any] | None = None
) -> IRModule:
    """The same model with batch norms folded, and each layer in float32 under a name of its own."""
    if params is not None and not isinstance(params, Mapping):
        raise ConfigError("params maps input names to weights; pass samples as dataset=...")
    module = pipelines.simplify(IRModule.from_expr(module), params)
    if params and not module.main.params:
        raise ConfigError("params makes every input a constant; pass samples as dataset=...")
    body = rewrite(
        module.main.body, _in_float32, _as_matrix_product, _transpose_first, merge_views, fold_call
    )
    return module.with_main(module.main.with_body(_name_layers(body)))


def skipped_layers(body: Expr, config: QConfig) -> dict[str, str]:
    """The layers that must stay float, each with the reason."""
    layers = [node for node in calls(body) if is_layer(node)]
    names = {layer.name for layer in layers}
    for name in config.skip_layers:
        if name not in names:
            raise ConfigError(f"skip_layers: there is no layer {name!r}{suggestion(name, names)}")
    reasons = {layer.name: why for layer in layers if (why := _reason_to_skip(layer, config))}
    convolutions = (layer for layer in layers if layer.op.label == "nn.conv2d")
    for position, layer in enumerate(convolutions):
        if position < config.skip_k_conv:
            reasons[layer.name] = "skip_k_conv covers it"
        elif position in config.skip_conv_layers:
            reasons[layer.name] = "it is in skip_conv_layers"
    return reasons


def is_enabled(node: Call, config: QConfig) -> bool:
    """False for an operator that `debug_enabled_ops` leaves out."""
    enabled = config.debug_enabled_ops
    return enabled is None or node.op.label in enabled or f"nn.{node.op.label}" in enabled


def _reason_to_skip(layer: Call, config: QConfig) -> str | None:
    constants = [arg.data for arg in layer.args if isinstance(arg, Constant)]
    if layer.name in config.skip_layers:
        return "it is in skip_layers"
    if config.skip_dense_layer and isinstance(layer.op, ops.Dense):
        return "skip_dense_layer is set"
    if not is_enabled(layer, config):
        return "its operator is not in debug_enabled_ops"
    if any(0 in value.shape for value in (layer, *layer.args)):
        return "it is empty"
    if not all(np.isfinite(data).all() for data in constants):
        return "its weights are not all finite"
    if isinstance(layer.op, ops.BatchMatmul):
        length = layer.args[0].shape[-1]
        too_long = isinstance(length, int) and length > LONGEST_SUM
        return "its sums could overflow int32" if too_long else None
    if not isinstance(layer.args[1], Constant):
        return "its weights are not constant"
    return "it has a padding value of its own" if len(layer.args) > 2 else None


def _in_float32(node: Call) -> Expr | None:
    """Move float16 work, and float64 layers, to float32, with casts only at the borders."""
    match node:
        case Call(ops.Cast("float32"), (Call(ops.Cast(), (x,)) as cast,)) if (
            cast.dtype in ("float16", "float64") and x.dtype == "float32"
        ):
            return x
    if is_layer(node) and {node.dtype, node.args[0].dtype} != {"float32"}:
        op = dataclasses.replace(node.op, out_dtype="")  # type: ignore[call-arg]
        return op(*(arg.astype("float32") for arg in node.args)).astype(node.dtype)
    if node.op.kind is Kind.OPAQUE or isinstance(node.op, ops.Cast | ops.Reinterpret):
        return None
    if getattr(node.checked_type, "dtype", None) != "float16":
        return None
    wide = [arg.astype("float32") if arg.dtype == "float16" else arg for arg in node.args]
    return None if tuple(wide) == node.args else node.op(*wide).astype("float16")


def _as_matrix_product(node: Call) -> Expr | None:
    match node:
        case Call(ops.Dense(), (x, weight)) if is_layer(node) and x.type.rank > 1:
            return None if isinstance(weight, Constant) else ops.BatchMatmul()(x, weight)
    return None


def _transpose_first(node: Call) -> Expr | None:
    """Swap two last axes ahead of a reshape that keeps them, so that the views around can merge.

    PyTorch's exporter transposes attention's keys between two such reshapes.
    """
    match node:
        case Call(ops.Transpose(axes), (Call(ops.Reshape(), (x,)) as view,)) if len(axes) > 2:
            *leading, second_last, last = range(len(axes))
            if axes == (*leading, last, second_last) and x.shape[-2:] == view.shape[-2:]:
                return ops.reshape(ops.swap_last_axes(x), node.shape)
    return None


def _name_layers(body: Expr) -> Expr:
    names = Names()

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node, Call) and is_layer(node):
            weight = node.args[1]
            known = node.name or (weight.name if isinstance(weight, Constant | Var) else "")
            return node.with_args(args, names.claim(known or display_name(node)))
        return node.with_args(args)

    return rebuild(body, visit)
