"""What the ONNX standard says of an operator."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper

from gq.errors import UnsupportedError
from gq.formats.onnx.graphs import domain_of
from gq.ir import Expr, TensorType


def type_proto(type: TensorType) -> TypeProto:
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    return helper.make_tensor_type_proto(element_type(type.dtype), shape)


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def standard_function(
    node: NodeProto, opset: int, operands: Sequence[Expr | None]
) -> FunctionProto:
    """The operator's definition in simpler ones, for these operands."""
    try:
        schema = onnx.defs.get_schema(node.op_type, opset, domain_of(node))
    except onnx.defs.SchemaError:
        raise UnsupportedError("gq has no such operator") from None
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, opset)  # type: ignore[attr-defined]
        stored = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    elif schema.has_context_dependent_function:  # type: ignore[attr-defined]
        version = _nearest(schema.context_dependent_function_opset_versions, opset)  # type: ignore[attr-defined]
        types = [type_proto(x.type) if x else TypeProto() for x in operands]
        stored = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [type.SerializeToString() for type in types]
        )
    else:
        stored = b""
    if not stored:
        raise UnsupportedError("gq has no such operator")
    function = FunctionProto.FromString(stored)
    function.attribute_proto.extend(defaults)
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
