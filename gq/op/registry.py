"""Operators by name, and the hooks that passes look up on them."""

from dataclasses import dataclass
from typing import Any

from gq.ir import Op
from gq.passes.hooks import op_attr, register_op_attr


@dataclass(frozen=True, eq=False)
class OpName:
    """Equal to every operator of this name, whatever its attributes."""

    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op | OpName) and getattr(other, "name", None) == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def get_attr(self, attr_name: str) -> Any:
        return op_attr(self.name, attr_name)


def get(op_name: str) -> OpName:
    """What to compare `call.op` with."""
    return OpName(op_name)


def register_legalize(op_name: str, legal_op: Any = None, level: int = 10) -> Any:
    """Register `hook(attrs, inputs, types)` for `Legalize`; also a decorator."""
    return register_op_attr(op_name, "FTVMLegalize", legal_op, level)


def register_alter_op_layout(op_name: str, alter_layout: Any = None, level: int = 10) -> Any:
    """Register `hook(attrs, inputs, input types, result type)` for `AlterOpLayout`."""
    return register_op_attr(op_name, "FTVMAlterOpLayout", alter_layout, level)
