"""Splitting a quantized model into its integer middle and the conversions at both ends."""

from gq import ops
from gq.errors import QuantizationError
from gq.ir import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    Kind,
    Var,
    flatten,
    pack,
    post_order,
    substitute,
)
from gq.quantization.points import display_name

_PARTS = ["quantize_inputs", "quantized_main", "dequantize_outputs"]
_CONVERSIONS = (
    ops.Quantize, ops.Dequantize, ops.Add, ops.Multiply, ops.Clip, ops.Relu, ops.Cast,
    ops.MulAdd, ops.StopFusion,
)  # fmt: skip


def split_conversions(main: Function, must_be_integral: bool) -> dict[str, Function]:
    """The three parts by name, and a `main` that chains them."""
    order = post_order(main.body)
    part_of = _assign_parts(order)
    if must_be_integral:
        _check_integral(part_of)
    functions = {}
    inputs: list[Expr] = list(main.params)
    values: list[Expr] = list(main.params)
    for part, name in enumerate(_PARTS):
        params = [Var(f"input_{index}", x.checked_type) for index, x in enumerate(inputs)]
        read_later = dict.fromkeys(
            arg
            for node in order
            for arg in node.args
            if part_of.get(arg, len(_PARTS)) <= part < part_of[node]
        )
        results = list(read_later) if name != _PARTS[-1] else [main.body]
        if name != _PARTS[-1] and part_of.get(main.body, len(_PARTS)) <= part:
            results.append(main.body)
        body = substitute(pack(results), dict(zip(inputs, params, strict=True)))
        functions[name] = Function(params, body)
        call = Call(GlobalVar(name, body.checked_type), values)
        inputs, values = results, [call] if len(results) == 1 else list(call)
    return {**functions, "main": main.with_body(values[0])}


def _assign_parts(order: list[Expr]) -> dict[Expr, int]:
    """Each node's part. Constants have none, since any part can hold them."""
    follows_integers: set[Expr] = set()
    for node in order:
        if any(arg in follows_integers or _is_rounding(arg) for arg in node.args):
            follows_integers.add(node)
    feeds_integers: set[Expr] = set()
    for node in reversed(order):
        if node in feeds_integers or (node in follows_integers and _is_integer(node)):
            feeds_integers.update((node, *node.args))
    return {
        node: 0 if node not in follows_integers else 1 if node in feeds_integers else 2
        for node in order
        if not isinstance(node, Constant)
    }


def _check_integral(part_of: dict[Expr, int]) -> None:
    for node, part in part_of.items():
        if not isinstance(node, Call):
            continue
        converts = isinstance(node.op, _CONVERSIONS) or node.op.kind is Kind.VIEW
        if not (_is_integer(node) if part == 1 else converts):
            raise QuantizationError(
                f"the model is not fully integral: {node.op.label} at {display_name(node)!r} runs "
                'in float; quantize every layer, or use partition_conversions="enabled"'
            )


def _is_rounding(node: Expr) -> bool:
    return isinstance(node, Call) and isinstance(node.op, ops.Quantize)


def _is_integer(node: Expr) -> bool:
    return isinstance(node, Call) and all(value.type.is_integer for value in flatten(node))
