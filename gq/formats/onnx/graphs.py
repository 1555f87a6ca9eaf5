"""Walking ONNX graphs: the order of their nodes, nested graphs and function bodies."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from onnx import FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from gq.errors import FormatError


def domain_of(named: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if named.domain == "ai.onnx" else named.domain


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in imports}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their branches and loop bodies."""
    stack = list(nodes)
    while stack:
        node = stack.pop()
        yield node
        stack.extend(inner for graph in subgraphs(node) for inner in graph.node)


def names_read(node: NodeProto) -> list[str]:
    """A node's inputs, then what its nested graphs read from outside themselves."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*read, *(o.name for o in graph.output)) if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def needed_in_order(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[int]:
    """The positions of the nodes that the outputs need, each after those that it reads."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    order: dict[int, None] = {}
    entered: set[int] = set()
    stack = [(producers[name], False) for name in reversed(outputs) if name in producers]
    while stack:
        index, inputs_done = stack.pop()
        if inputs_done:
            order[index] = None
        elif index not in entered:
            entered.add(index)
            stack.append((index, True))
            read = reversed(names_read(nodes[index]))
            stack.extend((producers[name], False) for name in read if name in producers)
        elif index not in order:
            raise FormatError(f"the model is damaged: node {nodes[index].name!r} reads itself")
    return list(order)


def bound_body(function: FunctionProto, caller: NodeProto) -> GraphProto:
    """A function's nodes as `caller` runs them: with its attributes, operands and outputs."""
    body = GraphProto(node=function.node)
    for name, is_wanted in zip(function.output, caller.output, strict=False):
        if is_wanted:
            body.output.add(name=name)
    omitted = {name for name, given in zip_longest(function.input, caller.input) if not given}
    attributes = {given.name: given for given in (*function.attribute_proto, *caller.attribute)}
    for node in list(nested_nodes(body.node)):
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for attribute in list(node.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if source in attributes:
                attribute.CopyFrom(attributes[source])
                attribute.name = name
            elif source:
                node.attribute.remove(attribute)
    return body
