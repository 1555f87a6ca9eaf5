"""Handing the nodes that gq lacks to onnxruntime."""

import contextlib
import importlib.util
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from gq.errors import InputError, UnsupportedError
from gq.formats.onnx.graphs import nested_nodes, opsets_of
from gq.formats.onnx.naming import text
from gq.formats.onnx.reading import exact_dtype, stored_values
from gq.formats.onnx.schemas import element_type
from gq.ir import Constant, Dim, Expr, TensorType, TupleType, dims
from gq.ops.onnx_nodes import OnnxNodes, messages_in, open_session, run_session

# What gq writes: onnxruntime has a kernel for every operator of this opset.
IR_VERSION, OPSET = 10, 21
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_TRIAL_SECONDS = 10
_TRIAL_SIZE = 2


@dataclass(frozen=True)
class Recipe:
    """ONNX nodes with the tensors that they read.

    It also stands for a value that gq cannot hold, such as a sequence or a string: each node
    that reads such a value goes to onnxruntime together with the value's recipe.
    """

    nodes: tuple[NodeProto, ...]
    operands: Mapping[str, Expr]

    @classmethod
    def of(cls, node: NodeProto, reads: Mapping[str, "Expr | Recipe"]) -> "Recipe":
        nodes: dict[int, NodeProto] = {}
        operands: dict[str, Expr] = {}
        for name, value in reads.items():
            if isinstance(value, Recipe):
                nodes |= {id(earlier): earlier for earlier in value.nodes}
                operands |= value.operands
            else:
                operands[name] = value
        made = {name for earlier in nodes.values() for name in earlier.output}
        given = {name: value for name, value in operands.items() if name not in made}
        return cls((*nodes.values(), node), given)


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class Fallback:
    """Turns recipes from one model into calls of `OnnxNodes`."""

    def __init__(self, model: ModelProto, path: Path | None) -> None:
        self._model, self._path = model, path
        infos = (*model.graph.value_info, *model.graph.output)
        self._declared = {info.name: info.type.tensor_type for info in infos}
        inputs = (info.type.tensor_type.shape for info in model.graph.input)
        self.size_sources: dict[str, Expr] = {}
        self._taken = {size.dim_param for shape in inputs for size in shape.dim}

    def convert(self, recipe: Recipe, opsets: Mapping[str, int], layer: str) -> list[Expr | Recipe]:
        """The results of the recipe's last node."""
        names = list(recipe.nodes[-1].output)
        op_types = tuple(dict.fromkeys(text(node.op_type) for node in recipe.nodes))
        inputs = {name: x for name, x in recipe.operands.items() if not isinstance(x, Constant)}
        symbolic = (n for x in inputs.values() for n in x.shape if not isinstance(n, int))
        labels = {size: f"gq_size_{index}" for index, size in enumerate(symbolic)}
        region = self._region(recipe, inputs, labels, opsets)
        region, session = _opened(region, op_types)
        dtypes = {info.name: dtype for info in session.get_outputs() if (dtype := _dtype(info))}
        if not dtypes:
            return [recipe] * len(names)
        region.graph.ClearField("output")
        region.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dtypes)
        stored = region.SerializeToString()
        results: Sequence[Expr]
        if inputs:
            shapes = self._shapes(region, session, list(inputs.values()))
            sizes = {label: size for size, label in labels.items()}
            types = [self._type(shapes[name], dtypes[name], sizes, layer) for name in dtypes]
            op = OnnxNodes(stored, TupleType(tuple(types)), op_types)
            results = list(op(*inputs.values()).named(layer))
            for x in results:
                found = (dims.name_of(size) for size in x.shape if size not in labels)
                self.size_sources |= dict.fromkeys(filter(None, found), x)
        elif any(op_type.startswith(_RANDOM) for op_type in op_types):
            raise UnsupportedError("it makes random numbers from no input")
        else:
            results = list(map(Constant, _run_briefly(open_session(stored, op_types), [])))
        by_name = dict(zip(dtypes, results, strict=True))
        return [by_name.get(name, recipe) for name in names]

    def _region(
        self,
        recipe: Recipe,
        inputs: Mapping[str, Expr],
        labels: Mapping[Any, str],
        opsets: Mapping[str, int],
    ) -> ModelProto:
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        region = ModelProto(ir_version=IR_VERSION, opset_import=imports)
        graph = region.graph
        graph.name = "region"
        graph.node.extend(recipe.nodes)
        for name, x in recipe.operands.items():
            if isinstance(x, Constant):
                graph.initializer.append(numpy_helper.from_array(x.data, name))
        for name, x in inputs.items():
            shape = [size if isinstance(size, int) else labels[size] for size in x.shape]
            graph.input.append(helper.make_tensor_value_info(name, element_type(x.dtype), shape))
        graph.output.extend(onnx.ValueInfoProto(name=n) for n in recipe.nodes[-1].output if n)
        called = {(node.domain, node.op_type) for node in nested_nodes(graph.node)}
        if any((function.domain, function.name) in called for function in self._model.functions):
            region.functions.extend(self._model.functions)
        for part in (*graph.node, *region.functions):
            for message in list(messages_in(part)):
                self._make_self_contained(message)
        return region

    def _make_self_contained(self, message: Any) -> None:
        """Bring external weights inside, and widen float16 as the rest of the model was."""
        if isinstance(message, TensorProto):
            if message.data_location or message.data_type in _HALVES:
                values = stored_values(message, self._path)
                values = values.astype(np.float32) if message.data_type in _HALVES else values
                message.CopyFrom(numpy_helper.from_array(values, message.name))
        elif isinstance(message, TypeProto.Tensor) and message.elem_type in _HALVES:
            message.elem_type = TensorProto.FLOAT
        elif isinstance(message, onnx.AttributeProto) and message.name in _TYPE_ATTRIBUTES:
            message.i = TensorProto.FLOAT if message.i in _HALVES else message.i

    def _shapes(
        self, region: ModelProto, session: Any, inputs: Sequence[Expr]
    ) -> dict[str, list[int | str | None]]:
        """Each result's sizes, from inference, else from the model, else from a trial run."""
        from_runtime = {info.name: info.shape for info in session.get_outputs()}
        inferred = onnx.shape_inference.infer_shapes(region).graph
        stated = {i.name: i.type.tensor_type for i in (*inferred.output, *inferred.value_info)}
        shapes = {}
        for name in (info.name for info in region.graph.output):
            declared = _sizes_in(self._declared.get(name))
            shape = from_runtime[name] or _sizes_in(stated[name])
            if shape is None and declared is not None:
                shape = [None] * len(declared)
            if shape is None:
                samples = _run_briefly(session, [_sample(x.type) for x in inputs])
                shape = [None] * samples[list(from_runtime).index(name)].ndim
            if declared is not None and len(declared) == len(shape):
                # A declared first size is often just the batch that the model was traced with.
                for axis, size in enumerate(declared[1:], 1):
                    shape[axis] = size if isinstance(size, int) and not shape[axis] else shape[axis]
            shapes[name] = shape
        return shapes

    def _type(
        self, shape: list[Any], dtype: str, sizes: Mapping[str, Dim], layer: str
    ) -> TensorType:
        known = (size if isinstance(size, int) else sizes.get(size) for size in shape)
        return TensorType((self._new_size(layer) if n is None else n for n in known), dtype)

    def _new_size(self, layer: str) -> Dim:
        name = f"{layer}#{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return dims.as_dim(name)


def at_opset(model: ModelProto, version: int) -> ModelProto:
    """The same model in another version of the standard operators."""
    if opsets_of(model.opset_import).get("", version) == version:
        return model
    try:
        return onnx.version_converter.convert_version(model, version)
    except Exception as error:  # it raises several types, straight from C++
        raise UnsupportedError(f"it has no form in opset {version} ({error})") from None


def _opened(region: ModelProto, op_types: Sequence[str]) -> tuple[ModelProto, Any]:
    """The region with its session. onnxruntime lags behind the standard, so it may be older."""
    try:
        return region, open_session(region.SerializeToString(), op_types)
    except UnsupportedError:
        if opsets_of(region.opset_import).get("", 0) > OPSET:
            with contextlib.suppress(UnsupportedError):
                older = at_opset(region, OPSET)
                return older, open_session(older.SerializeToString(), op_types)
        raise


def _dtype(info: Any) -> str | None:
    """The dtype of one of a session's results, if gq can hold it."""
    name = info.type.removeprefix("tensor(").removesuffix(")").upper()
    try:
        return exact_dtype(TensorProto.DataType.Value(name))
    except (ValueError, UnsupportedError):
        return None


def _sizes_in(tensor: TypeProto.Tensor | None) -> list[Any] | None:
    if tensor is None or not tensor.HasField("shape"):
        return None
    return [size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim]


def _sample(type: TensorType) -> np.ndarray:
    return np.ones([n if isinstance(n, int) else _TRIAL_SIZE for n in type.shape], type.dtype)


def _run_briefly(session: Any, operands: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """A run while the model loads, which an endless loop must not hold up."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    timer = threading.Timer(_TRIAL_SECONDS, setattr, (options, "terminate", True))
    timer.start()
    try:
        return run_session(session, operands, options)
    except InputError as error:
        raise UnsupportedError(f"the shape of its result is unknown, as {error}") from None
    finally:
        timer.cancel()
