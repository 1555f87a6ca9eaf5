"""Handing regions of a graph to outside backends: marking, merging and lifting them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from gq import ops
from gq.ir import (
    Call,
    Expr,
    Function,
    GlobalVar,
    IRModule,
    Op,
    TupleGetItem,
    post_order,
    rebuild,
    require,
)
from gq.ops.regions import BACKENDS
from gq.passes.hooks import op_attr
from gq.passes.outlining import Region, outline


@dataclass(frozen=True)
class Claim:
    """A region for the backend `target`, known by one of its nodes."""

    target: str
    representative: Expr


def annotate_targets(body: Expr, targets: Sequence[str], include_non_call_ops: bool) -> Expr:
    """Mark each call as a region of the first target that supports it."""
    body, claims = read_markers(body)
    for node in post_order(body):
        if node in claims or not node.args:
            continue
        if isinstance(node, TupleGetItem) and node.tuple_value in claims:
            claims[node] = claims[node.tuple_value]
        elif isinstance(node, Call):
            if target := next((name for name in targets if supports(name, node)), None):
                claims[node] = Claim(target, node)
        elif include_non_call_ops and all(arg in claims for arg in node.args):
            target, *others = {claims[arg].target for arg in node.args}
            claims |= {} if others else {node: Claim(target, node)}
    return write_markers(body, claims)


def supports(target: str, node: Call) -> bool:
    """A backend claims a composite by its name's prefix, and an operator by a hook or a test."""
    if isinstance(node.op, Function):
        return str(node.op.attrs.get("Composite", "")).startswith(f"{target}.")
    if hook := op_attr(node.op.label, f"target.{target}"):
        return bool(hook(node))
    return target in BACKENDS and bool(BACKENDS[target].supports(node))


def merge_marked_regions(body: Expr) -> Expr:
    body, claims = read_markers(body)
    targets = {node: claim.target for node, claim in claims.items()}
    return write_markers(body, merge_regions(body, targets))


def merge_regions(body: Expr, targets: Mapping[Expr, str]) -> dict[Expr, Claim]:
    """Join each node to its operands' regions for the same target, unless that makes a cycle."""
    sets = _DisjointSets()
    readers: dict[Expr, set[Expr]] = defaultdict(set)

    def has_detour(source: Expr, goal: Expr) -> bool:
        readers[source] = set(map(sets.find, readers[source])) - {source}
        waiting = list(readers[source] - {goal})
        seen = set(waiting)
        while waiting and goal not in seen:
            new = set(map(sets.find, readers[waiting.pop()])) - seen
            seen |= new
            waiting += new
        return goal in seen

    for node in post_order(body):
        for arg in node.args:
            readers[sets.find(arg)].add(node)
        for arg in node.args if node in targets else ():
            source, goal = sets.find(arg), sets.find(node)
            if (
                targets.get(arg) == targets[node]
                and source != goal
                and not has_detour(source, goal)
            ):
                sets.join(source, goal)
                readers[source] |= readers.pop(goal, set())
    return {node: Claim(target, sets.find(node)) for node, target in targets.items()}


def partition_graph(module: IRModule, prefix: str, bind_constants: bool) -> IRModule:
    """Lift each marked region into a global function whose attribute `Compiler` is its target."""
    functions = dict(module.functions)

    def as_global(function: Function, region: Region) -> Op:
        assert isinstance(region.key, Claim)
        index = len(functions) - len(module.functions)
        while (name := f"{prefix}_{region.key.target}_{index}") in functions:
            index += 1
        attrs = {"Compiler": region.key.target, "Primitive": 1, "Inline": 1, "global_symbol": name}
        functions[name] = Function(function.params, function.body, attrs=attrs)
        return GlobalVar(name, function.ret_type)

    for name, function in module.functions.items():
        if "Compiler" not in function.attrs:
            body, claims = read_markers(function.body)
            lifted = outline(body, claims, as_global, lambda *_: bind_constants)
            functions[name] = function.with_body(lifted)
    return IRModule(functions, module.attrs)


def offload(body: Expr, supported: Callable[[Call], bool], as_op: Callable[[Function], Op]) -> Expr:
    """Mark, merge and lift in one step: each region becomes a call to `as_op(its function)`."""
    targets: dict[Expr, str] = {}
    for node in post_order(body):
        is_field = isinstance(node, TupleGetItem) and node.tuple_value in targets
        if is_field or (isinstance(node, Call) and supported(node)):
            targets[node] = ""
    claims = merge_regions(body, targets)
    return outline(body, claims, lambda function, _: as_op(function), lambda *_: True)


def write_markers(body: Expr, claims: Mapping[Expr, Claim]) -> Expr:
    """Put a begin marker on each value that enters a region, and an end on each that leaves."""
    markers: dict[tuple[Hashable, Expr], Expr] = {}

    def across(arg: Expr, value: Expr, reader: Claim | None) -> Expr:
        source = claims.get(arg)
        if source and source != reader:
            value = markers.setdefault((None, arg), ops.CompilerEnd(source.target)(value))
        if reader and source != reader:
            value = markers.setdefault((reader, arg), ops.CompilerBegin(reader.target)(value))
        return value

    def visit(node: Expr, args: list[Expr]) -> Expr:
        pairs = zip(node.args, args, strict=True)
        return node.with_args([across(old, new, claims.get(node)) for old, new in pairs])

    return across(body, rebuild(body, visit), None)


def read_markers(body: Expr) -> tuple[Expr, dict[Expr, Claim]]:
    """The graph without its markers, and the region of each of its nodes that is in one."""
    sets = _DisjointSets()
    targets: dict[Expr, str] = {}
    bare: dict[Expr, Expr] = {}

    def visit(node: Expr, args: list[Expr]) -> Expr:
        op = node.op if isinstance(node, Call) else None
        if isinstance(op, ops.CompilerBegin):
            targets[node] = op.compiler
        if isinstance(op, ops.Marker):
            return args[0]
        for arg in filter(targets.__contains__, node.args):
            target = targets.setdefault(node, targets[arg])
            require(target == targets[arg], f"{node!r} is in regions of two backends")
            sets.join(sets.find(arg), sets.find(node))
        if isinstance(node, TupleGetItem):  # `with_args` would look through a tuple
            bare[node] = TupleGetItem(args[0], node.index)
        else:
            bare[node] = node.with_args(args)
        return bare[node]

    result = rebuild(body, visit)
    marked = (node for node in targets if node in bare)
    return result, {bare[node]: Claim(targets[node], sets.find(node)) for node in marked}


class _DisjointSets:
    def __init__(self) -> None:
        self._parent: dict[Expr, Expr] = {}

    def find(self, node: Expr) -> Expr:
        path = []
        while node in self._parent:
            path.append(node)
            node = self._parent[node]
        self._parent.update(dict.fromkeys(path, node))
        return node

    def join(self, root: Expr, other_root: Expr) -> None:
        if root is not other_root:
            self._parent[other_root] = root
