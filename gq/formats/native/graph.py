"""A module as one flat list of nodes, each of which refers to earlier ones by number."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gq.errors import FormatError, UnsupportedError
from gq.formats.limits import check_node_count, check_type
from gq.formats.native.container import pack, unpack
from gq.formats.native.values import Decoder, Encoder, expect
from gq.ir import (
    Call,
    Constant,
    Expr,
    Function,
    IRModule,
    Literal,
    Op,
    TensorType,
    Tuple,
    TupleGetItem,
    TupleType,
    Var,
)

# What decoding raises when a file has a good checksum but was not written by gq.
_MALFORMED = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    AssertionError,
    MemoryError,
    struct.error,
)


def to_bytes(module: IRModule) -> bytes:
    """The content of a .gq file, which is the same whenever the module is."""
    numbers = _number_nodes(module.functions.values())
    check_node_count(len(numbers))
    for node in numbers:
        check_type(node)
    encode = Encoder(numbers)
    try:
        graph = {
            "nodes": [_encode_node(node, numbers, encode) for node in numbers],
            "functions": {name: numbers[function] for name, function in module.functions.items()},
            "attrs": encode(module.attrs),
        }
    except TypeError as error:
        raise UnsupportedError(f"the model cannot be saved: {error}") from None
    return pack(graph, encode.tensors)


def from_bytes(content: bytes, origin: str = "the model") -> IRModule:
    """The module in a .gq file. Every type rule runs again, so the graph is well typed."""
    try:
        graph, tensors = unpack(content, origin)
        check_node_count(len(graph["nodes"]))
        nodes: dict[int, Any] = {}
        decode = Decoder(nodes, tensors)
        for number, entry in enumerate(graph["nodes"]):
            nodes[number] = node = _decode_node(entry, nodes, decode)
            check_type(node)
        functions = {name: expect(nodes[n], Function) for name, n in graph["functions"].items()}
        return IRModule(functions, expect(decode(graph["attrs"]), dict))
    except UnsupportedError as error:
        raise FormatError(f"{origin} comes from a newer gq: {error}; upgrade gq") from None
    except _MALFORMED as error:
        raise FormatError(
            f"{origin} is not a valid model ({error!s:.200}); save it again"
        ) from None


def _number_nodes(functions: Iterable[Function]) -> dict[Expr | Function, int]:
    """A post-order that also enters the functions that nodes call."""
    numbers: dict[Expr | Function, int] = {}
    stack: list[Expr | Function] = list(functions)
    while stack:
        if stack[-1] in numbers:
            stack.pop()
        elif waiting := [part for part in _parts(stack[-1]) if part not in numbers]:
            stack.extend(reversed(waiting))
        else:
            numbers[stack[-1]] = len(numbers)
    return numbers


def _parts(node: Expr | Function) -> list[Expr | Function]:
    if isinstance(node, Function):
        return [*node.params, node.body]
    held = (node.op, *vars(node.op).values()) if isinstance(node, Call) else ()
    return [*node.args, *(value for value in held if isinstance(value, Function))]


def _encode_node(node: Expr | Function, numbers: Mapping[Any, int], encode: Encoder) -> list[Any]:
    match node:
        case Function():
            params, body = [numbers[param] for param in node.params], numbers[node.body]
            return ["function", params, body, encode(node.attrs), node.output_names]
        case Var():
            return ["var", node.name, encode(node.checked_type)]
        case Constant(data):
            kind = "literal" if isinstance(node, Literal) else "constant"
            return [kind, node.name, encode.tensor(_without_repeats(data)), data.shape]
        case Call(op, args):
            return ["call", node.name, encode(op), [numbers[arg] for arg in args]]
        case TupleGetItem(whole, index):
            return ["item", numbers[whole], index]
    return ["tuple", [numbers[field] for field in node.args]]


def _decode_node(entry: Any, nodes: Mapping[int, Any], decode: Decoder) -> Expr | Function:
    def earlier(numbers: list[int], kind: type = Expr) -> list[Any]:
        return [expect(nodes[number], kind) for number in numbers]

    match entry:
        case ["call", str(name), op, args]:
            return Call(expect(decode(op), Op), earlier(args), name)
        case ["constant" | "literal" as kind, str(name), key, shape]:
            data = decode.tensors[key]
            data = data if list(data.shape) == shape else np.broadcast_to(data, shape)
            return Literal(data, name) if kind == "literal" else Constant(data, name)
        case ["var", str(name), declared]:
            return Var(name, expect(decode(declared), TensorType | TupleType))
        case ["item", whole, int(index)]:
            return TupleGetItem(earlier([whole])[0], index)
        case ["tuple", fields]:
            return Tuple(earlier(fields))
        case ["function", params, body, attrs, outputs]:
            names = expect(decode(outputs), tuple[str, ...])
            inputs, (result,) = earlier(params, Var), earlier([body])
            return Function(inputs, result, attrs=decode(attrs), output_names=names)
    raise ValueError("a node is of no known kind")


def _without_repeats(data: np.ndarray) -> np.ndarray:
    """`data` with each broadcast axis cut to one element."""
    return data[(*(slice(None) if stride else slice(1) for stride in data.strides), ...)]
