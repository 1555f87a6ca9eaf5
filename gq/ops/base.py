"""What the operator families share."""

from typing import Any, ClassVar

import numpy as np

from gq.ir import Constant, Expr, Kind, Op, TensorType, Var, broadcast_shapes, evaluate, require


class Composite(Op):
    """An operator that is defined by its expansion, and so needs no kernel or reference."""

    kind: ClassVar[Kind] = Kind.ELEMENTWISE

    def expand(self, *args: Any, **_: Any) -> Expr:
        raise NotImplementedError

    def infer(self, *args: Any, **_: Any) -> Any:
        return self.expand(*(Var("operand", type) for type in args)).checked_type

    def reference(self, *args: Any, **_: Any) -> Any:
        return evaluate_expansion(self, *args)


def evaluate_expansion(op: Op, *arrays: np.ndarray) -> Any:
    expansion = op.expand(*map(Constant, arrays))
    assert expansion is not None
    return evaluate(expansion)


def common_type(*operands: TensorType) -> TensorType:
    """The type of an elementwise result, for operands that must share a dtype."""
    require(len({operand.dtype for operand in operands}) == 1, "operands need one dtype")
    return TensorType(broadcast_shapes(*(operand.shape for operand in operands)), operands[0].dtype)


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def limits(dtype: str) -> tuple[Any, Any]:
    """The lowest and highest value of `dtype`."""
    if dtype == "bool":
        return False, True
    if np.dtype(dtype).kind == "f":
        return -np.inf, np.inf
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
