"""From an ONNX model to a gq module."""

import logging
import os
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from gq.errors import Error, FormatError, GraphError, LimitError, UnsupportedError
from gq.formats.limits import check_node_count
from gq.formats.onnx import converters  # noqa: F401 (registers them)
from gq.formats.onnx.fallback import Fallback, Recipe, has_onnxruntime
from gq.formats.onnx.folding import Folder
from gq.formats.onnx.graphs import bound_body, domain_of, names_read, needed_in_order, opsets_of
from gq.formats.onnx.idioms import recognise_idioms
from gq.formats.onnx.integer_layers import realize_integer_layers
from gq.formats.onnx.interface import input_variables, output_value, sizes_fixed_by_weights
from gq.formats.onnx.naming import layer_names, text
from gq.formats.onnx.node import CONVERTERS, Node, constant
from gq.formats.onnx.reading import read_model, read_tensor
from gq.formats.onnx.regions import merge_regions
from gq.formats.onnx.schemas import check_version, has_function, standard_function
from gq.ir import Constant, Expr, Function, IRModule, Tuple, pack
from gq.ops.onnx_nodes import DOMAINS, REMEDY

_DEEPEST_NESTING = 50
# What a node with the wrong operands or attributes makes a converter raise.
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
_log = logging.getLogger(__name__)

# None is an omitted operand, or the result of a node that cannot run.
type _Value = Expr | Recipe | None


def import_model(source: str | os.PathLike[str] | ModelProto, fallback: bool = True) -> IRModule:
    """The model in an ONNX file or `ModelProto`.

    With `fallback`, nodes that gq lacks are left to onnxruntime, if that is installed.
    """
    if isinstance(source, ModelProto):
        model, path = source, None
    else:
        model, path = read_model(Path(source)), Path(source)
    module = _Importer(model, path, fallback).run({})
    # Exporters often name an image's channels too, and scales by channel need their number.
    fixed = sizes_fixed_by_weights(module.main)
    return _Importer(model, path, fallback).run(fixed) if fixed else module


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, _Value]
    opsets: Mapping[str, int]
    layer: str = ""  # of the node whose body this is
    is_one_layer: bool = False
    depth: int = 0

    def look_up(self, name: str) -> _Value:
        if name not in self.values:
            raise FormatError(f"the model is damaged: nothing in it defines the tensor {name!r}")
        return self.values[name]


class _Importer:
    def __init__(self, model: ModelProto, path: Path | None, fallback: bool) -> None:
        self.model, self.path = model, path
        self.folder = Folder()
        self.fallback = Fallback(model, path) if fallback and has_onnxruntime() else None
        self.functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self.declared_types: dict[Expr | None, int] = {}
        self.sequences: dict[Expr, Recipe] = {}
        self.refusals: list[str] = []
        self.handed_over: list[str] = []
        self.node_count = 0

    def run(self, fixed_sizes: Mapping[str, int]) -> IRModule:
        graph = self.model.graph
        if not graph.output:
            raise FormatError("the model has no outputs")
        inputs = input_variables(graph, fixed_sizes)
        values: dict[str, _Value] = {
            name: var.astype("float32") if var.dtype == "float16" else var
            for name, var in inputs.items()
        }
        results = self._convert_graph(graph, _Scope(values, opsets_of(self.model.opset_import)))
        if self.refusals:
            remedy = "replace them in the model" if has_onnxruntime() else REMEDY
            heading = f"gq cannot run these nodes; {remedy}:"
            raise UnsupportedError("\n  ".join([heading, *self.refusals]))
        if self.handed_over:
            op_types = ", ".join(sorted(set(self.handed_over)))
            _log.info("onnxruntime runs %d nodes on the host: %s", len(self.handed_over), op_types)
        outputs = {
            text(info.name): self.folder.fold(output_value(info, result), text(info.name))
            for info, result in zip(graph.output, results, strict=True)
        }
        tensors = list(outputs.values())
        if self.fallback and self.handed_over:
            tensors = merge_regions(tensors, self.fallback.size_sources)
        body = realize_integer_layers(recognise_idioms(pack(tensors)))
        return IRModule.from_expr(Function(list(inputs.values()), body, output_names=list(outputs)))

    def _convert_graph(self, graph: GraphProto, scope: _Scope) -> list[_Value]:
        self.node_count += len(graph.node)
        check_node_count(self.node_count)
        if scope.depth > _DEEPEST_NESTING:
            raise LimitError(f"functions or branches nest over {_DEEPEST_NESTING} deep")
        self._read_initializers(graph, scope)
        outputs = [info.name for info in graph.output]
        nodes = list(graph.node)
        names = layer_names(nodes, {tensor.name for tensor in graph.initializer})
        for index in needed_in_order(nodes, outputs):
            layer = f"{scope.layer}.{names[index]}" if scope.layer else names[index]
            self._add_node(nodes[index], scope, scope.layer if scope.is_one_layer else layer)
        return list(map(scope.look_up, outputs))

    def _read_initializers(self, graph: GraphProto, scope: _Scope) -> None:
        if graph.sparse_initializer:
            raise UnsupportedError("the model has sparse weights; store them dense")
        used = {name for node in graph.node for name in names_read(node)}
        used.update(info.name for info in graph.output)
        for tensor in (tensor for tensor in graph.initializer if tensor.name in used):
            try:
                value = Constant(read_tensor(tensor, self.path), text(tensor.name))
            except UnsupportedError:
                holder = helper.make_node("Constant", [], [tensor.name], value=tensor)
                scope.values[tensor.name] = Recipe((holder,), {})
            else:
                scope.values[tensor.name] = value
                self.declared_types[value] = tensor.data_type

    def _add_node(self, proto: NodeProto, scope: _Scope, layer: str) -> None:
        label = f"{repr(proto.op_type)[1:-1]} {text(proto.name) or layer!r}"
        try:
            results = self._convert_or_hand_over(proto, scope, layer)
            for name, result in zip(proto.output, results, strict=False):
                self._define(name, result, proto, scope, layer)
        except UnsupportedError as error:
            self.refusals.append(f"{label}: {error}")
            scope.values.update(dict.fromkeys(proto.output))
        except (GraphError, LimitError) as error:
            raise error if scope.depth else type(error)(f"{label}: {error}") from None
        except Error:
            raise
        except _MALFORMED as error:
            raise FormatError(f"{label} is malformed ({error}); export the model again") from error

    def _define(
        self, name: str, value: _Value, maker: NodeProto, scope: _Scope, layer: str
    ) -> None:
        if isinstance(value, Expr):
            value = self.folder.fold(value, layer)
            if isinstance(value, Tuple):
                self.sequences[value] = self._recipe(maker, scope)
            elif maker.op_type == "Constant":
                self.declared_types[value] = maker.attribute[0].t.data_type
        scope.values[name] = value

    def _convert_or_hand_over(
        self, proto: NodeProto, scope: _Scope, layer: str
    ) -> Sequence[_Value]:
        if any(scope.look_up(name) is None for name in names_read(proto)):
            if not self._may_run(proto):
                raise UnsupportedError("gq has no such operator")
            return [None] * len(proto.output)
        try:
            return self._convert(proto, scope, layer)
        except UnsupportedError as reason:
            if self.fallback is None:
                raise
            self.handed_over.append(text(proto.op_type))
            try:
                return self.fallback.convert(self._recipe(proto, scope), scope.opsets, layer)
            except UnsupportedError as error:
                raise UnsupportedError(f"{reason}, and {error}") from None

    def _may_run(self, proto: NodeProto) -> bool:
        """As far as can be told of a node whose operands are unknown."""
        key = domain_of(proto), proto.op_type
        is_own = key in CONVERTERS or key == ("", "If") or (*key, proto.overload) in self.functions
        is_defined = key[0] in DOMAINS if key[0] else onnx.defs.has(text(proto.op_type))
        return is_own or has_function(proto) or bool(self.fallback and is_defined)

    def _recipe(self, proto: NodeProto, scope: _Scope) -> Recipe:
        reads = {name: value for name in names_read(proto) if (value := scope.values[name])}
        return Recipe.of(
            proto, {n: self.sequences[x] if isinstance(x, Tuple) else x for n, x in reads.items()}
        )

    def _convert(self, proto: NodeProto, scope: _Scope, layer: str) -> Sequence[_Value]:
        domain = domain_of(proto)
        given = [scope.values[name] if name else None for name in proto.input]
        operands = [value for value in given if not isinstance(value, Recipe)]
        if len(operands) < len(given):
            raise UnsupportedError("it reads a value of a type that gq lacks")
        inner = replace(scope, layer=layer, depth=scope.depth + 1)
        if function := self.functions.get((domain, proto.op_type, proto.overload)):
            return self._call(function, proto, operands, inner)
        declared = [self.declared_types.get(operand, 0) for operand in operands]
        node = Node(proto, scope.opsets.get(domain, 1), self.folder, self.path, declared)
        if (domain, proto.op_type) == ("", "If"):
            is_true = constant("condition", operands[0]).item()
            branch = node.get("then_branch" if is_true else "else_branch")
            return self._convert_graph(branch, replace(inner, values=ChainMap({}, scope.values)))
        if converter := CONVERTERS.get((domain, proto.op_type)):
            check_version(proto, node.opset)
            result = converter.convert(node, *operands)
            results = [result] if isinstance(result, Expr) else list(result)
            if any(proto.output[len(results) :]):
                raise UnsupportedError(f"gq implements only {len(results)} of its outputs")
            return results
        function = standard_function(proto, node.opset, operands)
        return self._call(function, proto, operands, replace(inner, is_one_layer=True))

    def _call(
        self, function: FunctionProto, caller: NodeProto, operands: Sequence[_Value], scope: _Scope
    ) -> Sequence[_Value]:
        values: dict[str, _Value] = {
            name: x for name, x in zip(function.input, operands, strict=False) if x is not None
        }
        body = bound_body(function, caller)
        opsets = {**scope.opsets, **opsets_of(function.opset_import)}
        results = iter(self._convert_graph(body, replace(scope, values=values, opsets=opsets)))
        return [next(results, None) if name else None for name in caller.output]
