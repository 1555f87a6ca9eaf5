"""ONNX nodes that gq does not implement, which onnxruntime runs on the host."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gq.errors import FormatError, InputError, UnsupportedError
from gq.ir import Op, TensorType, TupleType, require
from gq.ir.types import compatible

REMEDY = "install the `ort` extra, or `pip install onnxruntime`, and onnxruntime will run them"
DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
_LOAD_CODE = {"EPContext", "Snpe"}  # these name or hold a compiled binary
_NEED_DATA = {"GRU", "LSTM"}  # onnxruntime ends the process if these get an empty tensor
_FATAL_ONLY = 4


@dataclass(frozen=True)
class OnnxNodes(Op):
    """A self-contained ONNX model. A name in `result` that no input has is a size it finds out."""

    model: bytes = field(repr=False)
    result: TensorType | TupleType
    op_types: tuple[str, ...]
    name, foldable = "onnxruntime", False

    @functools.cached_property
    def session(self) -> Any:
        return open_session(self.model, self.op_types)

    def parsed(self) -> Any:
        """The `onnx.ModelProto`."""
        return _confined(self.model)

    def infer(self, *operands: TensorType) -> TensorType | TupleType:
        fields = self.result.fields if isinstance(self.result, TupleType) else ()
        require(all(isinstance(type, TensorType) for type in fields), "results must be tensors")
        return self.result

    def reference(self, *operands: np.ndarray) -> Any:
        if _NEED_DATA & set(self.op_types) and not all(operand.size for operand in operands):
            raise InputError("a GRU or LSTM layer got an empty sequence; give it at least one step")
        results = run_session(self.session, operands)
        found = TupleType(tuple(TensorType(array.shape, array.dtype) for array in results))
        is_tuple = isinstance(self.result, TupleType)
        if not compatible(found, self.result if is_tuple else TupleType((self.result,))):
            raise InputError(f"{', '.join(self.op_types)} gave {found} in place of {self.result}")
        return results if is_tuple else results[0]


class AfterSizes(Op):
    """Its last operand. The others are host results that are read only for their sizes."""

    name, foldable = "annotation.after_sizes", False

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[-1]

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        return operands[-1]


def open_session(model: bytes, op_types: Sequence[str]) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise UnsupportedError(f"gq lacks the operators {', '.join(op_types)}; {REMEDY}") from None
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # failures are raised, so need no log line
    options.intra_op_num_threads = 1  # a pool would not survive a fork, and could reorder sums
    options.add_session_config_entry("session.load_model_format", "ONNX")
    confined = _confined(model).SerializeToString()
    try:
        return onnxruntime.InferenceSession(
            confined, options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # its errors share no base class
        raise UnsupportedError(f"onnxruntime cannot run it either ({_reason(error)})") from None


def run_session(
    session: Any, operands: Sequence[np.ndarray], options: Any = None
) -> tuple[np.ndarray, ...]:
    names = (info.name for info in session.get_inputs())
    arrays = (np.asarray(operand, order="C") for operand in operands)
    try:
        return tuple(session.run(None, dict(zip(names, arrays, strict=True)), options))
    except Exception as error:
        raise InputError(f"onnxruntime failed on these inputs: {_reason(error)}") from None


def messages_in(root: Any) -> Iterator[Any]:
    """A protobuf message and every message inside it."""
    stack = [root]
    while stack:
        message = stack.pop()
        yield message
        for member in message.DESCRIPTOR.fields:
            if member.message_type:
                value = getattr(message, member.name)
                if not hasattr(value, "DESCRIPTOR"):
                    stack.extend(value)
                elif message.HasField(member.name):
                    stack.append(value)


def _confined(model: bytes) -> Any:
    """The model, once it is known that it can neither read a file nor load a library."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.load_model_from_string(model)
    except DecodeError:
        raise FormatError("an ONNX region of the model is damaged; save it again") from None
    proto.DiscardUnknownFields()
    del proto.metadata_props[:]
    functions = {(function.domain, function.name) for function in proto.functions}
    for message in messages_in(proto):
        if isinstance(message, onnx.TensorProto):
            if message.data_location or message.external_data:
                raise FormatError("an ONNX region of the model refers to a file; gq refuses it")
        elif isinstance(message, onnx.NodeProto):
            is_known = message.domain in DOMAINS or (message.domain, message.op_type) in functions
            if not is_known or message.op_type in _LOAD_CODE:
                raise UnsupportedError(
                    f"{message.op_type!r} of domain {message.domain!r} needs code from outside the "
                    "model, which gq never loads"
                )
    return proto


def _reason(error: Exception) -> str:
    return " ".join(str(error).split(" : ", 3)[-1].split())
