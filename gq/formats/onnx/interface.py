"""A model's inputs and outputs, which keep the names, shapes and dtypes that it declares."""

from collections import Counter

from onnx import GraphProto, TensorProto, ValueInfoProto

from gq.errors import UnsupportedError
from gq.formats.limits import check_type
from gq.formats.onnx.naming import text
from gq.formats.onnx.reading import exact_dtype
from gq.ir import Expr, TensorType, Var

# Exporters put these on every dynamic axis, whether or not the sizes agree.
_NO_NAME = {"", "?", "-1", "None", "none", "unk", "unknown", "dynamic"}


def input_variables(graph: GraphProto) -> dict[str, Var]:
    """The inputs by their ONNX names, less those that are weights listed as inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    taken = {text(size.dim_param) for info in inputs for size in info.type.tensor_type.shape.dim}
    variables = {}
    for info in inputs:
        try:
            variables[info.name] = Var(text(info.name), _input_type(info, taken))
        except UnsupportedError as error:
            raise UnsupportedError(f"input {text(info.name)!r}: {error}") from None
        check_type(variables[info.name])
    return variables


def output_value(info: ValueInfoProto, value: object) -> Expr:
    """`value` in the dtype that the model declares for it."""
    declared = info.type.tensor_type.elem_type
    try:
        if not isinstance(value, Expr) or not isinstance(value.checked_type, TensorType):
            raise UnsupportedError("gq returns tensors of numbers only; remove it from the model")
        if declared and exact_dtype(declared) and declared == TensorProto.FLOAT16:
            return value.astype("float16")
    except UnsupportedError as error:
        raise UnsupportedError(f"output {text(info.name)!r}: {error}") from None
    return value


def _input_type(info: ValueInfoProto, taken: set[str]) -> TensorType:
    tensor = info.type.tensor_type
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError("it is not a tensor")
    if not tensor.HasField("shape"):
        raise UnsupportedError("it has no shape; export the model with one, of any sizes")
    shape: list[int | str] = []
    uses: Counter[str] = Counter()
    for axis, size in enumerate(tensor.shape.dim):
        name = text(size.dim_param)
        uses[name] += 1
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
        elif name not in _NO_NAME and uses[name] == 1:
            shape.append(name)
        else:
            shape.append(_new_name(text(info.name), axis, taken))
    return TensorType(shape, exact_dtype(tensor.elem_type))


def _new_name(input_name: str, axis: int, taken: set[str]) -> str:
    name = "batch" if axis == 0 and "batch" not in taken else f"{input_name}_{axis}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name
