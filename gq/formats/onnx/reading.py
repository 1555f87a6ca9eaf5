"""Reading ONNX files and the tensors in them, without trusting either."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from gq.errors import FormatError, UnsupportedError
from gq.ir.types import DTYPES

# Types that gq lacks, or that are slower than a wider type which holds every value of theirs.
_WIDENED = {
    "FLOAT16": "float32",
    "BFLOAT16": "float32",
    "INT4": "int8",
    "UINT4": "uint8",
    "INT2": "int8",
    "UINT2": "uint8",
}
_LARGEST_PROTOBUF = 2**31


def read_model(path: Path) -> onnx.ModelProto:
    """The model in a file, with its external weights left where they are."""
    try:
        if path.stat().st_size > _LARGEST_PROTOBUF:
            raise FormatError(f"{path} is over 2 GiB, so it is not an ONNX file")
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise FormatError(f"{path} is cut short, damaged or not ONNX; export or download it again")
    return model


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type) if known else f"number {element_type}"


def exact_dtype(element_type: int) -> str:
    """The dtype of the same values and width, as a model's inputs and outputs need."""
    if element_type in helper.get_all_tensor_dtypes():
        dtype = helper.tensor_dtype_to_np_dtype(element_type).name
        if dtype in DTYPES:
            return dtype
    raise UnsupportedError(f"gq has no tensors of type {type_name(element_type)}")


def working_dtype(element_type: int) -> str:
    """The dtype in which gq computes on values of an ONNX type."""
    return _WIDENED.get(type_name(element_type)) or exact_dtype(element_type)


def read_tensor(tensor: TensorProto, model_path: Path | None) -> np.ndarray:
    """A tensor's values, in their working dtype."""
    dtype = working_dtype(tensor.data_type)
    return stored_values(tensor, model_path).astype(dtype, copy=False)


def stored_values(tensor: TensorProto, model_path: Path | None) -> np.ndarray:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location == TensorProto.EXTERNAL:
            return _read_external(tensor, model_path)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(
            f"tensor {tensor.name!r} of shape {tuple(tensor.dims)} is damaged ({error}); "
            "export the model again"
        ) from None


def _read_external(tensor: TensorProto, model_path: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _weights_path(entries["location"], model_path)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    is_packed = type_name(tensor.data_type).endswith(("INT4", "INT2"))
    bits = int(type_name(tensor.data_type)[-1]) if is_packed else 8 * dtype.itemsize
    offset, length = int(entries.get("offset", 0)), (math.prod(tensor.dims) * bits + 7) // 8
    if offset < 0 or int(entries.get("length", length)) < length:
        raise ValueError("its place in the weights file does not fit its shape")
    try:
        if offset + length > path.stat().st_size:
            raise FormatError(
                f"the weights file {path} ends before tensor {tensor.name!r}; it is cut short or "
                "a Git LFS pointer, so copy or download it again"
            )
        raw = np.fromfile(path, np.uint8, length, offset=offset)
    except OSError as error:
        raise FormatError(f"cannot read the weights file {path}: {error.strerror}") from None
    if is_packed:
        inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
        return numpy_helper.to_array(inline)
    return raw.view(dtype).reshape(tuple(tensor.dims))


def _weights_path(location: str, model_path: Path | None) -> Path:
    if model_path is None:
        raise FormatError(
            f"the model's weights are in {location!r}, which a ModelProto cannot locate; "
            "pass the path of the .onnx file instead"
        )
    path = model_path.parent / location
    # In a download cache, the model and its weights are both links into one folder of blobs.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    climbs = Path(location).is_absolute() or ".." in Path(location).parts
    if climbs or not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
        raise FormatError(
            f"the model asks for weights at {location!r}, which is outside its folder; "
            "keep the weights file beside the model"
        )
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        raise FormatError(f"the weights file {path} is missing; copy it beside {model_path.name}")
    return path
