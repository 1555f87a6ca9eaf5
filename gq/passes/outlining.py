"""Moving regions of a graph into functions: the step that fusing and partitioning share."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from gq import ops
from gq.errors import GraphError
from gq.ir import (
    Call,
    Constant,
    Expr,
    Function,
    Op,
    TensorType,
    Tuple,
    TupleGetItem,
    Var,
    dims,
    flatten,
    pack,
    post_order,
)
from gq.ir.sizes import names_in_attributes


@dataclass(eq=False)
class Region:
    """Nodes in graph order, what they read from outside, and those of them that are read there."""

    key: Hashable
    nodes: list[Expr] = field(default_factory=list)
    inputs: dict[Expr, None] = field(default_factory=dict)
    outputs: dict[Expr, None] = field(default_factory=dict)


def outline(
    body: Expr,
    keys: Mapping[Expr, Hashable],
    as_op: Callable[[Function, Region], Op],
    embeds: Callable[[Constant, Region], bool],
) -> Expr:
    """Replace the nodes that share a key by one call to `as_op(their function, region)`.

    A constant that `embeds` accepts moves inside; any other becomes a parameter.
    """
    region_of = _find_regions(body, keys, embeds)
    new: dict[Expr, Expr] = {}
    entered: set[Expr | Region] = set()
    stack = [(body, False)]
    while stack:
        node, operands_done = stack.pop()
        region = region_of.get(node)
        if node in new:
            continue
        if operands_done:
            new |= _call(region, new, as_op) if region else {node: _rebuilt(node, new)}
        elif (region or node) in entered:
            raise GraphError(f"the region of {node!r} both feeds and reads the rest of the graph")
        else:
            entered.add(region or node)
            stack.append((node, True))
            stack += ((arg, False) for arg in reversed(region.inputs if region else node.args))
    return new[body]


def _find_regions(
    body: Expr, keys: Mapping[Expr, Hashable], embeds: Callable[[Constant, Region], bool]
) -> dict[Expr, Region]:
    regions: dict[Hashable, Region] = {}
    region_of: dict[Expr, Region] = {}
    for node in post_order(Tuple([body])):
        region = None
        if node in keys:
            region = region_of[node] = regions.setdefault(keys[node], Region(keys[node]))
            region.nodes.append(node)
        for arg in node.args:
            source = region_of.get(arg)
            if source and source is not region:
                source.outputs[arg] = None
            if region is None or source is region:
                continue
            if not (isinstance(arg, Constant) and embeds(arg, region)):
                region.inputs[arg] = None
    return region_of


def _call(
    region: Region, new: Mapping[Expr, Expr], as_op: Callable[[Function, Region], Op]
) -> dict[Expr, Expr]:
    """What stands for each of the region's outputs."""
    carriers = [ops.Arange(dims.as_dim(name))() for name in _unknown_sizes(region)]
    params = [Var(f"p{i}", x.checked_type) for i, x in enumerate([*region.inputs, *carriers])]
    inside: dict[Expr, Expr] = dict(zip(region.inputs, params, strict=False))
    for node in region.nodes:
        inside[node] = _rebuilt(node, inside)
    function = Function(params, pack([inside[output] for output in region.outputs]))
    name = next((node.name for node in region.nodes if node.name), "")
    call = Call(as_op(function, region), [*map(new.__getitem__, region.inputs), *carriers], name)
    if len(region.outputs) == 1:
        return dict.fromkeys(region.outputs, call)
    return {output: TupleGetItem(call, index) for index, output in enumerate(region.outputs)}


def _rebuilt(node: Expr, new: Mapping[Expr, Expr]) -> Expr:
    return node.with_args([new.get(arg, arg) for arg in node.args])


def _unknown_sizes(region: Region) -> list[str]:
    """The named dimensions that a region uses, but could not read from the shapes of its inputs."""
    given = _sizes_of(region.inputs)
    used = {name for size in given for name in dims.names_in(size)}
    made: set[str] = set()
    for node in (node for node in region.nodes if isinstance(node, Call)):
        used |= names_in_attributes(node.op) - made
        made |= {name for size in _sizes_of([node]) for name in dims.names_in(size)} - used
    tensors = (x for x in region.inputs if isinstance(x.checked_type, TensorType))
    return sorted(used - set(map(dims.name_of, _sizes_of(tensors))))


def _sizes_of(nodes: Iterable[Expr]) -> list[dims.Dim]:
    return [size for node in nodes for tensor in flatten(node) for size in tensor.shape]
