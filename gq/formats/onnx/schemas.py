"""What the ONNX standard says of an operator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper

from gq.errors import UnsupportedError
from gq.formats.onnx.graphs import domain_of
from gq.ir import Expr, TensorType

NEWEST_OPSET = 29


def type_proto(type: TensorType) -> TypeProto:
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    return helper.make_tensor_type_proto(element_type(type.dtype), shape)


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def check_version(node: NodeProto, opset: int) -> None:
    """Refuse an operator whose meaning changed after its converter was written."""
    if opset > NEWEST_OPSET and not domain_of(node):
        schema = _schema(node, opset)
        if schema and schema.since_version > NEWEST_OPSET:
            raise UnsupportedError(f"gq knows its meaning only up to opset {NEWEST_OPSET}")


def has_function(node: NodeProto) -> bool:
    schema = _schema(node, NEWEST_OPSET)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def standard_function(
    node: NodeProto, opset: int, operands: Sequence[Expr | None]
) -> FunctionProto:
    """The operator's definition in simpler ones, for these operands."""
    schema, stored = _schema(node, opset), b""
    if schema and schema.has_function:
        version = _nearest(schema.function_opset_versions, opset)
        stored = schema.get_function_with_opset_version(version)
    elif schema and schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        types = (x.checked_type if x else None for x in operands)
        protos = (type_proto(t) if isinstance(t, TensorType) else TypeProto() for t in types)
        stored = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [proto.SerializeToString() for proto in protos]
        )
    function = FunctionProto.FromString(stored)
    if not function.node:
        raise UnsupportedError("gq has no such operator")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def _schema(node: NodeProto, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opset, domain_of(node))
    except onnx.defs.SchemaError:
        return None


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
