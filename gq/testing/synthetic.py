"""A tiny network with dense layers, convolutions, softmaxes, a bias and a batch norm."""

from collections.abc import Sequence

from gq import nn, op
from gq.frontend.values import var
from gq.ir import Expr, Function, IRModule
from gq.ir.arrays import NDArray
from gq.testing import layers
from gq.testing.init import create_workload


def get_net(input_shape: Sequence[int] = (1, 3, 24, 12), dtype: str = "float32") -> Function:
    first = _block(var("data", shape=input_shape, dtype=dtype), "")
    between = layers.batch_norm_infer(nn.bias_add(first, var("bias")), name="batch_norm")
    return IRModule.from_expr(_block(between, "2")).main


def get_workload(
    input_shape: Sequence[int] = (1, 3, 24, 12), dtype: str = "float32"
) -> tuple[IRModule, dict[str, NDArray]]:
    """The module and its parameters."""
    return create_workload(get_net(input_shape, dtype))


def _block(x: Expr, suffix: str) -> Expr:
    _, channels, _, width = x.type.concrete_shape
    rows = nn.dense(op.reshape(x, (-1, width)), var(f"dense{suffix}_weight"), units=width)
    conv = layers.conv2d(x, name=f"conv{suffix}", channels=channels, kernel_size=3, padding=1)
    return op.reshape_like(nn.relu(rows), x) + nn.softmax(conv)
