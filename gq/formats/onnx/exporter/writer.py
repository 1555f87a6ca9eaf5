"""An ONNX graph under construction: its names, constants and run-time sizes."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from gq.errors import LimitError
from gq.formats.onnx.fallback import IR_VERSION
from gq.formats.onnx.graphs import names_read, needed_in_order
from gq.formats.onnx.naming import unused_name
from gq.formats.onnx.schemas import element_type, type_proto
from gq.ir import Constant, Dim, Expr, TupleGetItem, Var, dims, flatten

_LARGEST_WEIGHTS = 2**31 - 2**24

Operand = Expr | str | np.ndarray | np.generic


class Writer:
    """A `str` is the name of a value that is already written."""

    def __init__(self, params: Sequence[Var], output_names: Sequence[str], opset: int) -> None:
        self.layer = ""
        self.nodes: list[NodeProto] = []
        self.model = ModelProto(ir_version=IR_VERSION, producer_name="gq")
        self.opsets = {"": opset}
        self._params = params
        self._uses = Counter([*(param.name for param in params), *output_names])
        self._values: dict[Expr, list[str]] = {}
        self._producers: dict[str, NodeProto] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._size_sources: dict[str, tuple[str, int]] = {}
        self._sizes: dict[Any, str] = {}
        for param in params:
            self.define(param, [param.name])

    def define(self, node: Expr, names: list[str]) -> None:
        """Record the names that hold `node`: one for each tensor in it."""
        self._values[node] = names
        for tensor, name in zip(flatten(node), names, strict=True):
            for axis, size in enumerate(tensor.shape):
                if size_name := dims.name_of(size):
                    self._size_sources.setdefault(size_name, (name, axis))

    def new_name(self, hint: str) -> str:
        return unused_name(f"{self.layer}/{hint}" if self.layer else hint, self._uses)

    def name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, TupleGetItem):
            return self._values[operand.tuple_value][operand.index]
        if not isinstance(operand, Expr):
            return self._initializer(self.new_name("constant"), np.asarray(operand))
        if isinstance(operand, Constant) and operand not in self._values:
            name = unused_name(operand.name, self._uses) if operand.name else None
            self._values[operand] = [self._initializer(name or self.new_name("data"), operand.data)]
        return self._values[operand][0]

    def add(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        return self.add_several(1, op_type, *operands, **attributes)[0]

    def add_several(
        self, count: int, op_type: str, *operands: Operand, **attributes: Any
    ) -> list[str]:
        inputs = list(map(self.name, operands))
        outputs = [self.new_name(op_type) for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        self._producers[outputs[0]] = self.nodes[-1]
        return outputs

    def add_like(self, earlier: Expr, operand: str) -> str:
        """The node that wrote `earlier` again, with one more operand."""
        node = self._producers[self.name(earlier)]
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        return self.add(node.op_type, *node.input, operand, **attributes)

    def cast(self, operand: Operand, source: str, target: str) -> str:
        if source == target:
            return self.name(operand)
        if isinstance(operand, Constant) and operand.data.size == 1:
            return self.name(operand.data.astype(target))
        return self.add("Cast", operand, to=element_type(target))

    def sizes(self, values: Sequence[Dim]) -> str:
        """An int64 vector, computed from the inputs' shapes where it has named dimensions."""
        key = tuple(values)
        if key not in self._sizes:
            if all(isinstance(value, int) for value in key):
                self._sizes[key] = self.name(np.array(key, np.int64))
            elif len(key) > 1:
                self._sizes[key] = self.add("Concat", *(self.sizes([n]) for n in key), axis=0)
            else:
                assert isinstance(key[0], dims.SymbolicDim)
                self._sizes[key] = self._polynomial(key[0])
        return self._sizes[key]

    def finish(self, outputs: Mapping[str, Expr]) -> ModelProto:
        graph = self.model.graph
        graph.name = "main"
        for name, value in outputs.items():
            if self.name(value) != name:
                self.nodes.append(helper.make_node("Identity", [self.name(value)], [name]))
            graph.output.append(helper.make_value_info(name, type_proto(value.type)))
        graph.input.extend(helper.make_value_info(p.name, type_proto(p.type)) for p in self._params)
        graph.node.extend(self.nodes[i] for i in needed_in_order(self.nodes, list(outputs)))
        read = {name for node in graph.node for name in names_read(node)}
        arrays = {name: array for name, array in self._arrays.items() if name in read}
        if sum(array.nbytes for array in arrays.values()) > _LARGEST_WEIGHTS:
            raise LimitError(
                "the weights are over the 2 GiB of one ONNX file; save the model as .gq"
            )
        graph.initializer.extend(map(numpy_helper.from_array, arrays.values(), arrays))
        self.model.opset_import.extend(map(helper.make_opsetid, self.opsets, self.opsets.values()))
        return self.model

    def _initializer(self, name: str, array: np.ndarray) -> str:
        self._arrays[name] = array
        return name

    def _polynomial(self, size: dims.SymbolicDim) -> str:
        products = []
        for atoms, factor in size.terms:
            factors = [*map(self._atom, atoms), *([self.sizes([factor])] * (factor != 1))]
            product = functools.reduce(
                functools.partial(self.add, "Mul"), factors or [self.sizes([1])]
            )
            products.append(product)
        return functools.reduce(functools.partial(self.add, "Add"), products)

    def _atom(self, atom: str | dims.Unsolved) -> str:
        if atom not in self._sizes:
            if isinstance(atom, str):
                source, axis = self._size_sources[atom]
                self._sizes[atom] = self.add("Shape", source, start=axis, end=axis + 1)
            else:
                self._sizes[atom] = self._unsolved(atom)
        return self._sizes[atom]

    def _unsolved(self, atom: dims.Unsolved) -> str:
        left, right = self.sizes([atom.left]), self.sizes([atom.right])
        if atom.function != "floordiv":
            return self.add(atom.function.title(), left, right)
        if not isinstance(atom.right, int):
            right = self.add("Max", right, self.sizes([1]))  # it is 0 for an empty batch
        return self.floor_divide(left, right)

    def floor_divide(self, dividend: str, divisor: str) -> str:
        """ONNX's Div truncates, but its Mod floors."""
        rest = self.add("Mod", dividend, divisor)
        return self.add("Div", self.add("Sub", dividend, rest), divisor)
