"""From an ONNX model to a gq module."""

import os
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from gq.errors import Error, FormatError, GraphError, LimitError, UnsupportedError
from gq.formats.limits import check_node_count
from gq.formats.onnx import converters  # noqa: F401 (registers them)
from gq.formats.onnx.folding import Folder
from gq.formats.onnx.graphs import bound_body, domain_of, names_read, needed_in_order, opsets_of
from gq.formats.onnx.idioms import recognise_idioms
from gq.formats.onnx.interface import input_variables, output_value
from gq.formats.onnx.naming import layer_names, text
from gq.formats.onnx.node import CONVERTERS, Node, constant
from gq.formats.onnx.reading import read_model, read_tensor
from gq.formats.onnx.schemas import standard_function
from gq.ir import Constant, Expr, Function, IRModule, pack

_DEEPEST_NESTING = 50
# What a node with the wrong operands or attributes makes a converter raise.
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def import_model(source: str | os.PathLike[str] | ModelProto) -> IRModule:
    """The model in an ONNX file or `ModelProto`."""
    if isinstance(source, ModelProto):
        return _Importer(source, None).run()
    return _Importer(read_model(Path(source)), Path(source)).run()


@dataclass(frozen=True)
class _Scope:
    """The values that a graph can read. None stands for the result of an unsupported node."""

    values: MutableMapping[str, Expr | None]
    opsets: Mapping[str, int]
    layer: str = ""  # of the node whose body this is
    is_one_layer: bool = False
    depth: int = 0


class _Importer:
    def __init__(self, model: ModelProto, path: Path | None) -> None:
        self.model, self.path = model, path
        self.folder = Folder()
        self.functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self.declared_types: dict[Expr | None, int] = {}
        self.unsupported: list[str] = []
        self.node_count = 0

    def run(self) -> IRModule:
        graph = self.model.graph
        if not graph.output:
            raise FormatError("the model has no outputs")
        inputs = input_variables(graph)
        values: dict[str, Expr | None] = {
            name: var.astype("float32") if var.dtype == "float16" else var
            for name, var in inputs.items()
        }
        results = self.convert_graph(graph, _Scope(values, opsets_of(self.model.opset_import)))
        if self.unsupported:
            raise UnsupportedError("\n  ".join(["gq cannot run these nodes:", *self.unsupported]))
        outputs = {
            text(info.name): self.folder.fold(output_value(info, result), text(info.name))
            for info, result in zip(graph.output, results, strict=True)
        }
        body = recognise_idioms(pack(list(outputs.values())))
        return IRModule.from_expr(Function(list(inputs.values()), body, None, list(outputs)))

    def convert_graph(self, graph: GraphProto, scope: _Scope) -> list[Expr | None]:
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
        return [_look_up(name, scope) for name in outputs]

    def _read_initializers(self, graph: GraphProto, scope: _Scope) -> None:
        used = {name for node in graph.node for name in names_read(node)}
        used.update(info.name for info in graph.output)
        for tensor in graph.initializer:
            if tensor.name in used:
                try:
                    value = Constant(read_tensor(tensor, self.path), text(tensor.name))
                    self.declared_types[value] = tensor.data_type
                    scope.values[tensor.name] = value
                except UnsupportedError as error:
                    self.unsupported.append(f"initializer {tensor.name!r}: {error}")
                    scope.values[tensor.name] = None

    def _add_node(self, proto: NodeProto, scope: _Scope, layer: str) -> None:
        label = f"{text(proto.op_type)} {text(proto.name) or layer!r}"
        results: Sequence[Expr | None] = [None] * len(proto.output)
        try:
            if all(_look_up(name, scope) is not None for name in names_read(proto)):
                results = [
                    x and self.folder.fold(x, layer) for x in self._convert(proto, scope, layer)
                ]
            elif not self._is_known(proto, scope):
                raise UnsupportedError("gq has no such operator")
        except UnsupportedError as error:
            self.unsupported.append(f"{label}: {error}")
        except (GraphError, LimitError) as error:
            raise error if scope.depth else type(error)(f"{label}: {error}") from None
        except Error:
            raise
        except _MALFORMED as error:
            raise FormatError(f"{label} is malformed ({error}); export the model again") from error
        scope.values.update(zip(proto.output, results, strict=False))

    def _is_known(self, proto: NodeProto, scope: _Scope) -> bool:
        key = domain_of(proto), proto.op_type
        if key in CONVERTERS or (*key, proto.overload) in self.functions or key == ("", "If"):
            return True
        return onnx.defs.has(proto.op_type, key[0]) and bool(
            onnx.defs.get_schema(proto.op_type, key[0]).has_function
        )

    def _convert(self, proto: NodeProto, scope: _Scope, layer: str) -> Sequence[Expr | None]:
        domain = domain_of(proto)
        operands = [scope.values[name] if name else None for name in proto.input]
        inner = replace(scope, layer=layer, depth=scope.depth + 1)
        if function := self.functions.get((domain, proto.op_type, proto.overload)):
            return self._call(function, proto, operands, inner)
        declared = [self.declared_types.get(operand, 0) for operand in operands]
        node = Node(proto, scope.opsets.get(domain, 1), self.folder, self.path, declared)
        if (domain, proto.op_type) == ("", "If"):
            is_true = constant("condition", operands[0]).item()
            branch = node.get("then_branch" if is_true else "else_branch")
            return self.convert_graph(branch, replace(inner, values=ChainMap({}, scope.values)))
        if converter := CONVERTERS.get((domain, proto.op_type)):
            result = converter.convert(node, *operands)
            results = [result] if isinstance(result, Expr) else list(result)
            if any(proto.output[len(results) :]):
                raise UnsupportedError(f"gq implements only {len(results)} of its outputs")
            return results[: len(proto.output)]
        function = standard_function(proto, node.opset, operands)
        return self._call(function, proto, operands, replace(inner, is_one_layer=True))

    def _call(
        self,
        function: FunctionProto,
        caller: NodeProto,
        operands: Sequence[Expr | None],
        scope: _Scope,
    ) -> Sequence[Expr | None]:
        body = bound_body(function, {attribute.name: attribute for attribute in caller.attribute})
        values: dict[str, Expr | None] = {
            name: operand
            for name, operand in zip(function.input, operands, strict=False)
            if operand
        }
        omitted = set(function.input) - set(values)
        for node in body.node:
            node.input[:] = ["" if name in omitted else name for name in node.input]
        del body.output[len(caller.output) :]
        opsets = {**scope.opsets, **opsets_of(function.opset_import)}
        return self.convert_graph(body, replace(scope, values=values, opsets=opsets))


def _look_up(name: str, scope: _Scope) -> Expr | None:
    if name not in scope.values:
        raise FormatError(f"the model is damaged: nothing in it defines the tensor {name!r}")
    return scope.values[name]
