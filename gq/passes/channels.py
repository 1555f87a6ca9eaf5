"""Where a layer's channels lie, in its operands and in its result."""

from dataclasses import dataclass

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr


@dataclass(frozen=True)
class ChannelAxes:
    """The channel axis of a layer's data and result, and the two of its weights."""

    data: int
    weight_outputs: int
    weight_inputs: int
    groups: int = 1


def channel_axes(node: Expr) -> ChannelAxes | None:
    """None unless `node` is a convolution or dense layer whose channels are not in blocks."""
    match node:
        case Call(ops.Dense()):
            return ChannelAxes(node.type.rank - 1, 0, 1)
        case Call(ops.Conv() | ops.ConvTranspose() as op):
            data = op.data_layout or "NC"
            kernel = op.kernel_layout or ("OI" if isinstance(op, ops.Conv) else "IO")
            if (data + kernel).isupper():
                return ChannelAxes(data.index("C"), kernel.index("O"), kernel.index("I"), op.groups)
    return None


def channel_axis(node: Expr) -> int | None:
    axes = channel_axes(node)
    return None if axes is None else axes.data


def channel_values(operand: Expr, x: Expr, axis: int) -> np.ndarray | None:
    """A value for each channel, if `operand` is a constant that varies along `axis` of `x` only."""
    channels, rank = x.shape[axis], x.type.rank
    if not isinstance(operand, Constant) or operand.data.ndim > rank:
        return None
    shape = (1,) * (rank - operand.data.ndim) + operand.data.shape
    size = operand.data.size
    if not isinstance(channels, int) or shape[axis] != size or size not in (1, channels):
        return None
    return np.broadcast_to(operand.data.ravel(), channels)
