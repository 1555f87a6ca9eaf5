"""The limits on a model's size, far above real use, so that a wrong file is refused at once."""

import math

from gq.errors import LimitError
from gq.ir import Expr, Function, TensorType
from gq.ir.sizes import MAX_ELEMENTS

MAX_NODES = 2_000_000
MAX_RANK = 32


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise LimitError(f"the graph has {count:,} nodes, over gq's limit of {MAX_NODES:,}")


def check_type(node: Expr | Function) -> None:
    """Refuse a tensor that is too large even with each named dimension at 1."""
    type = node.checked_type if isinstance(node, Expr) else None
    if not isinstance(type, TensorType):
        return
    elements = math.prod(size for size in type.shape if isinstance(size, int))
    if type.rank > MAX_RANK or elements > MAX_ELEMENTS:
        raise LimitError(
            f"{node!r} is over gq's limit of {MAX_RANK} axes and {MAX_ELEMENTS:,} elements "
            "in a tensor; split it"
        )
