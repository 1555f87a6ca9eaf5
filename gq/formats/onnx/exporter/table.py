"""How each operator is written. One that has no entry here is expanded first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gq.formats.onnx.exporter.writer import Writer
from gq.ir import Call, Op


@dataclass(frozen=True)
class _Entry:
    write: Callable[..., str | list[str]]
    applies: Callable[..., Any]


_ENTRIES: dict[type, _Entry] = {}


def writes[Write: Callable[..., str | list[str]]](
    *op_types: type[Op], when: Callable[..., Any] = lambda *_: True
) -> Callable[[Write], Write]:
    """Register `write(writer, op, *operands)` for the calls that pass `when(op, *operands)`."""

    def register(write: Write) -> Write:
        _ENTRIES.update(dict.fromkeys(op_types, _Entry(write, when)))
        return write

    return register


def nearest(table: dict[Any, Any], op: Op) -> Any:
    """The entry for the operator's class or its closest ancestor, or None."""
    return next((table[kind] for kind in type(op).__mro__ if kind in table), None)


def can_write(call: Call) -> bool:
    entry = nearest(_ENTRIES, call.op)
    return bool(entry and entry.applies(call.op, *call.args))


def write_call(writer: Writer, call: Call) -> list[str]:
    writer.layer = call.name
    names = nearest(_ENTRIES, call.op).write(writer, call.op, *call.args)
    return [names] if isinstance(names, str) else names


def on_floats(op: Op, x: Any, *_: Any) -> bool:
    return x.type.is_float


def wide(dtype: str) -> str:
    """A dtype that holds the same values and that every runtime can compute in."""
    if dtype in ("bool", "int8", "uint8", "int16", "uint16"):
        return "int32"
    return "int64" if dtype in ("uint32", "uint64") else dtype
