"""Reading the layers and quantize points of an annotated graph."""

from typing import Any

from gq import ops
from gq.errors import QuantizationError
from gq.ir import Call, Expr, IRModule, rebuild
from gq.ops import Point


def point_of(node: Expr) -> Point | None:
    return node.op if isinstance(node, Call) and isinstance(node.op, Point) else None


def is_layer(node: Expr) -> bool:
    """True for a convolution, dense layer or matrix product on floats."""
    return isinstance(node, Call) and isinstance(node.op, ops.MatrixOp) and node.type.is_float


def is_marked(node: Expr) -> bool:
    """True for a layer that annotation chose to quantize."""
    point = point_of(node.args[1]) if is_layer(node) else None
    return point is not None and point.role != "data"


def unmarked(node: Expr) -> Expr:
    while point_of(node):
        node = node.args[0]
    return node


def strip_points(body: Expr) -> Expr:
    return rebuild(body, lambda node, args: args[0] if point_of(node) else node.with_args(args))


def channel_axis(layer: Call) -> int:
    """The axis of a layer's data, and of its result, along which the channels lie."""
    return 1 if isinstance(layer.op, ops.Conv) else layer.type.rank - 1


def is_pointwise(layer: Call) -> bool:
    """True if each of the layer's sums runs over one whole row of its data's channels."""
    op = layer.op
    if not isinstance(op, ops.Conv):
        return True
    return {*layer.args[1].shape[2:], *op.strides, op.groups} == {1} and not any(op.padding)


class Names:
    """Hands out names that are like the ones asked for, and distinct."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}#{self._counts[wanted]}"
        self._counts[name] = 1
        return name


def display_name(node: Expr) -> str:
    return node.name or (node.op.label if isinstance(node, Call) else "tensor")


def annotation_of(module: IRModule) -> dict[str, Any]:
    """What `annotate` noted about a model."""
    if not isinstance(module, IRModule) or "annotation" not in module.attrs:
        raise QuantizationError("this step takes the model that gq.quantization.annotate returns")
    return module.attrs["annotation"]
