"""A ready pattern table: the layers and epilogues that GEMM libraries run as one kernel."""

import math
from collections.abc import Callable

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr
from gq.ir.types import BYTE_DTYPES
from gq.passes.patterns import DFPattern, is_constant, is_op, wildcard


def epilogue_patterns(compiler: str) -> list[tuple[str, DFPattern]]:
    """Patterns named like "mylib.conv2d_bias_relu", the longest first."""
    conv = _layer("nn.conv2d").where(_is_not_depthwise)
    dense = _layer("nn.dense")
    convs = _with_activations("conv2d", conv, ["hardswish", "silu", "sigmoid", "relu"])
    table = {}
    for name, biased in convs.items():
        for join in ("add", "multiply"):
            residual = is_op(join)(biased, wildcard()).where(_joins_two_alike)
            table[f"{name}_residual_{join}_relu"] = _relu(residual)
            table[f"{name}_residual_{join}"] = residual
    table |= convs | _with_activations("dense", dense, ["gelu", "relu"])
    table |= {"conv2d": conv, "dense": dense, "batch_matmul": _layer("nn.batch_matmul")}
    return [(f"{compiler}.{name}", pattern) for name, pattern in table.items()]


def _layer(name: str) -> DFPattern:
    return is_op(name)(wildcard(), wildcard()).where(_has_gemm_operands)


def _with_activations(name: str, layer: DFPattern, activations: list[str]) -> dict[str, DFPattern]:
    biased = (is_op("nn.bias_add") | is_op("add"))(layer, wildcard().where(_is_vector))
    forms = {f"{name}_bias_{key}": _ACTIVATIONS[key](biased) for key in activations}
    return forms | {f"{name}_bias": biased}


def _relu(x: DFPattern) -> DFPattern:
    return is_op("nn.relu")(x)


def _silu(x: DFPattern) -> DFPattern:
    return is_op("nn.silu")(x) | x * is_op("sigmoid")(x)


def _hardswish(x: DFPattern) -> DFPattern:
    gate = is_op("clip")(x + _number(3)).has_attr({"a_min": 0, "a_max": 6})
    return is_op("nn.hardswish")(x) | x * (gate / _number(6))


def _gelu(x: DFPattern) -> DFPattern:
    scaled = x * _number(math.sqrt(0.5)) | x / _number(math.sqrt(2))
    halved = is_op("erf")(scaled.optional(is_op("cast"))).optional(is_op("cast")) * _number(0.5)
    return is_op("nn.gelu")(x) | x * (halved.optional(is_op("cast")) + _number(0.5))


_ACTIVATIONS: dict[str, Callable[[DFPattern], DFPattern]] = {
    "relu": _relu,
    "sigmoid": is_op("sigmoid"),
    "silu": _silu,
    "hardswish": _hardswish,
    "gelu": _gelu,
}


def _number(value: float) -> DFPattern:
    def is_close(node: Constant) -> bool:
        return node.data.size == 1 and bool(np.isclose(node.data, value, rtol=1e-3).all())

    return is_constant().where(lambda node: isinstance(node, Constant) and is_close(node))


def _is_vector(node: Expr) -> bool:
    return sum(size != 1 for size in getattr(node.checked_type, "shape", ())) <= 1


def _has_gemm_operands(layer: Call) -> bool:
    dtypes = {arg.dtype for arg in layer.args}
    return dtypes <= BYTE_DTYPES or dtypes in ({"float16"}, {"float32"})


def _is_not_depthwise(layer: Call) -> bool:
    return isinstance(layer.op, ops.Conv) and not 1 < layer.op.groups == layer.attrs.channels


def _joins_two_alike(node: Call) -> bool:
    a, b = node.args
    # In `x * sigmoid(x)` the other operand is no residual: it comes from the same layer.
    return a.shape == b.shape and a not in (b, *b.args) and b not in a.args
