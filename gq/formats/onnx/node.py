"""What a converter sees of an ONNX node, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from gq.errors import GraphError, UnsupportedError
from gq.formats.onnx.folding import Folder
from gq.formats.onnx.reading import read_tensor
from gq.ir import Constant, Dim, Expr
from gq.ops.base import normal_axis

MICROSOFT = "com.microsoft"
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Node:
    """A node's attributes, and what is known of its operands."""

    proto: NodeProto
    opset: int
    folder: Folder
    model_path: Path | None
    declared_types: Sequence[int]  # of the operands that are stored in the model; otherwise 0

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """An attribute, as a number, string, tuple or array."""
        for attribute in self.proto.attribute:
            if attribute.name == name:
                return self._plain(helper.get_attribute_value(attribute))
        if default is _REQUIRED:
            raise GraphError(f"it lacks the attribute {name!r}")
        return default

    def axis(self, x: Expr, default: int = _REQUIRED) -> int:
        return normal_axis(self.get("axis", default), x.type.rank)

    def sizes(self, name: str, operand: Expr | None, default: Any = _REQUIRED) -> list[Dim]:
        """Integers that may depend on input sizes: an operand, or in old opsets an attribute."""
        if operand is None:
            value = self.get(name, default)
            return list(value) if isinstance(value, tuple) else value
        values = self.folder.sizes(self.folder.fold(operand.astype("int64")))
        if values is None:
            raise UnsupportedError(f"its {name} operand is computed from the data")
        return list(values.flat)

    def ints(self, name: str, operand: Expr | None, default: Any = _REQUIRED) -> list[int]:
        """`sizes`, for integers that must be constant."""
        if operand is None:
            return self.sizes(name, None, default)  # type: ignore[return-value]
        return [int(value) for value in constant(name, operand).flat]

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._plain, value))
        if isinstance(value, TensorProto):
            return read_tensor(value, self.model_path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def constant(name: str, operand: Expr | None) -> np.ndarray:
    if not isinstance(operand, Constant):
        raise UnsupportedError(f"its {name} operand is not a constant")
    return operand.data


def padded(operands: Sequence[Expr | None], count: int) -> list[Any]:
    """`count` operands, with None for the optional ones that were left off the end."""
    return [*operands, *[None] * (count - len(operands))]


def scalar(value: float, like: Expr) -> Expr:
    """A number from the model. It is no literal, so layers that differ in it share a kernel."""
    return Constant(np.array(value, like.dtype))


def supported(condition: object, feature: str) -> None:
    if not condition:
        raise UnsupportedError(f"gq does not implement {feature}")


@dataclass(frozen=True)
class Converter:
    """`convert(node, *operands)` gives the node's result, or a list of them."""

    convert: Callable[..., Expr | Sequence[Expr]]
    note: str


CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts[Convert: Callable[..., Any]](
    *op_types: str, domain: str = "", note: str = ""
) -> Callable[[Convert], Convert]:
    """Register a converter. Its `note` appears in the manual's table of operators."""

    def register(function: Convert) -> Convert:
        CONVERTERS.update({(domain, name): Converter(function, note) for name in op_types})
        return function

    return register
