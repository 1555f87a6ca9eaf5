"""A model's inputs and outputs, which keep the names, shapes and dtypes that it declares."""

from collections import Counter
from collections.abc import Mapping

from onnx import GraphProto, TensorProto, ValueInfoProto

from gq import ops
from gq.errors import UnsupportedError
from gq.formats.limits import check_type
from gq.formats.onnx.naming import text
from gq.formats.onnx.reading import exact_dtype
from gq.ir import Call, Expr, Function, TensorType, Var, calls, dims

# Exporters put these on every dynamic axis, whether or not the sizes agree.
_NO_NAME = {"", "?", "-1", "None", "none", "unk", "unknown", "dynamic"}


def input_variables(graph: GraphProto, fixed: Mapping[str, int]) -> dict[str, Var]:
    """The inputs by their ONNX names, less weights listed as inputs, with the `fixed` sizes."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    taken = {text(size.dim_param) for info in inputs for size in info.type.tensor_type.shape.dim}
    variables = {}
    for info in inputs:
        try:
            type = _input_type(info, taken)
        except UnsupportedError as error:
            raise UnsupportedError(f"input {text(info.name)!r}: {error}") from None
        shape = (fixed.get(dims.name_of(size) or "", size) for size in type.shape)
        variables[info.name] = Var(text(info.name), TensorType(shape, type.dtype))
        check_type(variables[info.name])
    return variables


def sizes_fixed_by_weights(function: Function) -> dict[str, int]:
    """The inputs' named dimensions that are a layer's channels, and so can have only one size."""
    declared = {dims.name_of(size) for param in function.params for size in param.shape}
    fixed = {}
    for call in calls(function.body):
        match call:
            case Call(ops.Conv(groups=groups), (x, weight, *_)):
                name, size = dims.name_of(x.shape[1]), weight.shape[1] * groups
            case Call(ops.Dense(), (x, weight)):
                name, size = dims.name_of(x.shape[-1]), weight.shape[-1]
            case _:
                continue
        if name and name in declared and isinstance(size, int):
            fixed[name] = size
    return fixed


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
