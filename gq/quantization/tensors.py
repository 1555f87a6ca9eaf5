"""What an annotated graph tells about each quantized tensor, before any data is seen."""

import math
from dataclasses import dataclass, field

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, dims, post_order
from gq.ops import Point
from gq.quantization.points import is_marked, is_pointwise, point_of, unmarked

_LONGEST_WALK = 16


@dataclass(eq=False)
class Tensor:
    """One entry of the table of scales."""

    point: Point
    source: Expr
    readers: list[Call] = field(default_factory=list)  # layers that have it as data or a factor
    owners: list[str] = field(default_factory=list)

    @property
    def is_factor(self) -> bool:
        return any(isinstance(layer.op, ops.BatchMatmul) for layer in self.readers)

    @property
    def is_padded(self) -> bool:
        return any(any(getattr(layer.op, "padding", ())) for layer in self.readers)

    @property
    def takes_row_scales(self) -> bool:
        """True if each result of each reader is made from one row, and nothing else reads it."""
        return len(self.owners) == len(self.readers) > 0 and all(map(is_pointwise, self.readers))

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape of one value a channel."""
        axes, shape = self.point.axes, self.source.shape
        return tuple(dims.resolve(n, {}) if axis in axes else 1 for axis, n in enumerate(shape))

    @property
    def origin(self) -> Expr:
        """What computes the values, which views and max pools only pass on."""
        node = self.source
        for _ in range(_LONGEST_WALK):
            if not isinstance(node, Call):
                break
            is_max_pool = isinstance(node.op, ops.Pool) and node.op.reducer == "max"
            if node.op.kind is not Kind.VIEW and not is_max_pool:
                break
            node = unmarked(node.args[0])
        return node

    @property
    def bounds(self) -> tuple[float, float]:
        """Limits that hold for all data."""
        match self.origin:
            case Call(ops.Relu() | ops.Exp() | ops.Abs()):
                return 0, math.inf
            case Call(ops.Clip(low, high)) if low < high:
                return low, high
            case Call(ops.Sigmoid() | ops.Softmax()):
                return 0, 1
            case Call(ops.Tanh()):
                return -1, 1
            case Call(ops.Maximum(), (Constant(floor), _) | (_, Constant(floor))):
                return float(np.min(floor)), math.inf
        return -math.inf, math.inf


def find_tensors(body: Expr) -> tuple[dict[str, Tensor], list[Call]]:
    """The tensors that need a grid, by key, and the marked layers, both in graph order."""
    tensors: dict[str, Tensor] = {}
    layers = []
    for node in post_order(body):
        point = point_of(node)
        if point and point.role != "weight":
            tensor = tensors.setdefault(point.key, Tensor(point, unmarked(node)))
            tensor.owners += [point.owner] if point.owner else []
        elif isinstance(node, Call) and is_marked(node):
            layers.append(node)
            for key in operand_keys(node):
                tensors[key].readers.append(node)
    return tensors, layers


def operand_keys(layer: Call) -> list[str]:
    """The keys of a marked layer's operands, weights aside."""
    points = map(point_of, layer.args)
    return [point.key for point in points if point and point.role != "weight"]
