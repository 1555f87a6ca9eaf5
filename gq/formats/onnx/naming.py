"""The layer names that a user knows, recovered from what exporters leave in a model."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from onnx import NodeProto

_MATRIX_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_BOOKKEEPING = {"Constant", "Identity", "QuantizeLinear", "DequantizeLinear"}
_PARAMETER = re.compile(r"(.+)[._](?:weight|bias)(?:_quantized|_DequantizeLinear_Output)?")


def layer_names(nodes: Sequence[NodeProto], weights: Container[str]) -> list[str]:
    """A name for each node. Only a layer's own bias shares the layer's name."""
    modules = [_module_of(node) for node in nodes]
    op_types: dict[str, set[str]] = {}
    for node, module in zip(nodes, modules, strict=True):
        op_types.setdefault(module, set()).update({node.op_type} - _BOOKKEEPING)
    uses: Counter[str] = Counter()
    name_of_value: dict[str, str] = {}
    names = []
    for node, module in zip(nodes, modules, strict=True):
        owner = _owner_of_parameters(node)
        has_weight = node.op_type in _MATRIX_LAYERS and any(x in weights for x in node.input[1:2])
        if node.op_type == "Add" and owner and owner in map(name_of_value.get, node.input):
            name = owner
        elif owner and node.op_type not in _BOOKKEEPING:
            name = unused_name(owner, uses)
        elif module and (has_weight or op_types[module] == {node.op_type}):
            name = unused_name(module, uses)
        elif module:
            name = unused_name(f"{module}.{node.op_type.lower()}", uses)
        else:
            name = unused_name(text(node.name) or text(next(iter(node.output), node.op_type)), uses)
        name_of_value.update(dict.fromkeys(node.output, name))
        names.append(name)
    return names


def text(name: str | bytes) -> str:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def unused_name(name: str, uses: Counter[str]) -> str:
    """`name`, with a number after it if it is taken. `uses` gains the result."""
    candidate = name
    while uses[candidate]:
        candidate = f"{name}_{uses[name]}"
        uses[name] += 1
    uses[candidate] += 1
    return candidate


def _owner_of_parameters(node: NodeProto) -> str:
    """`fc` for a node that reads `fc.weight` or `fc.bias`."""
    matches = (_PARAMETER.fullmatch(text(name)) for name in node.input)
    return next((match[1] for match in matches if match), "")


def _module_of(node: NodeProto) -> str:
    """The path of the PyTorch module that made the node, from either exporter."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            scopes = re.findall(r"'([^']*)'", text(entry.value))
            return scopes[-2] if len(scopes) > 1 else ""
    if not text(node.name).startswith("/"):
        return ""
    path: list[str] = []
    for scope in text(node.name).split("/")[1:-1]:
        repeats_parent = path and scope.startswith(f"{path[-1]}.")  # "/layer1/layer1.0/conv1"
        path[len(path) - bool(repeats_parent) :] = [scope]
    return ".".join(path)
