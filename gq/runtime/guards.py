"""Refusing an index out of range. Kernels clamp indices, which is safe but would hide the fault."""

from dataclasses import dataclass
from typing import Any

from gq import ops
from gq.errors import InputError
from gq.ir import Call, Dim, Expr, Var, calls, dims


@dataclass(frozen=True)
class IndexGuard:
    """Every element of `indices` must pick one of `length` entries."""

    indices: Expr
    length: Dim
    layer: str

    def check(self, values: Any, sizes: dict[str, int]) -> None:
        if values.size == 0:
            return
        length = dims.resolve(self.length, sizes)
        for index in (int(values.max()), int(values.min())):
            if not -length <= index < length:
                source = f"input {self.indices.name!r}" if isinstance(self.indices, Var) else "it"
                raise InputError(
                    f"layer {self.layer!r} has {length} entries, but {source} asks for index "
                    f"{index}; check the tokenizer and the sequence length"
                )


def find_guards(body: Expr) -> list[IndexGuard]:
    guards = {
        IndexGuard(
            _origin(call.args[1]), call.args[0].shape[call.op.axis], call.name or "take"
        ): None
        for call in calls(body)
        if isinstance(call.op, ops.Gather)
    }
    return list(guards)


def _origin(indices: Expr) -> Expr:
    """The earliest node with the same values: often an input, which is checked before a run."""
    while isinstance(indices, Call) and indices.args:
        source = indices.args[0]
        recast = isinstance(indices.op, ops.Cast) and source.type.is_integer
        widens = recast and indices.type.itemsize >= min(source.type.itemsize, 4)
        if not widens and not isinstance(indices.op, ops.Reshape | ops.Transpose | ops.BroadcastTo):
            break
        indices = source
    return indices
