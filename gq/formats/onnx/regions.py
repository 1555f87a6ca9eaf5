"""onnxruntime as an outside backend, and the merging of the nodes that it runs into regions."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from gq import ops
from gq.formats.onnx.exporter import export_function
from gq.formats.onnx.exporter.table import can_write
from gq.formats.onnx.graphs import opsets_of
from gq.ir import Call, Expr, Function, Tuple, TupleGetItem, calls, post_order
from gq.ir.sizes import names_in_attributes
from gq.ops.onnx_nodes import open_session, run_session
from gq.ops.regions import register_backend
from gq.passes.partition import offload


def merge_regions(outputs: list[Expr], size_sources: Mapping[str, Expr]) -> list[Expr]:
    """The outputs, with neighbouring calls of `OnnxNodes` merged.

    `size_sources` has the host result that gives each new dimension its size, in graph order. An
    operator may use such a size without reading the result, so the first output waits for those.
    """
    body = Tuple([*size_sources.values(), *outputs])
    merged = offload(body, _mergeable(body, size_sources.keys()).__contains__, _as_nodes)
    first, *rest = merged.args[len(size_sources) :]
    used = {name for call in calls(merged) for name in names_in_attributes(call.op)}
    sources = zip(size_sources, merged.args, strict=False)
    awaited = dict.fromkeys(source for name, source in sources if name in used)
    return [ops.AfterSizes()(*awaited, first) if awaited else first, *rest]


def _mergeable(body: Expr, new_sizes: Set[str]) -> set[Expr]:
    """Calls that have a neighbour. One that waits for a new size might be waiting for it."""
    waiting: set[Expr] = set()
    opsets: dict[Expr, int] = {}
    mergeable: set[Expr] = set()
    for node in post_order(body):
        uses_size = isinstance(node, Call) and new_sizes & names_in_attributes(node.op)
        if uses_size or not waiting.isdisjoint(node.args):
            waiting.add(node)
        elif isinstance(node, Call) and isinstance(node.op, ops.OnnxNodes):
            opsets[node] = _opset(node.op)
            sources = {arg.tuple_value for arg in node.args if isinstance(arg, TupleGetItem)}
            if neighbours := {source for source in sources if opsets.get(source) == opsets[node]}:
                mergeable |= {node, *neighbours}
    return mergeable


def _as_nodes(function: Function) -> ops.OnnxNodes:
    parts = [call.op for call in calls(function.body) if isinstance(call.op, ops.OnnxNodes)]
    model = export_function(function, min(map(_opset, parts)))
    op_types = dict.fromkeys(op_type for part in parts for op_type in part.op_types)
    return ops.OnnxNodes(model.SerializeToString(), function.ret_type, tuple(op_types))


def _opset(op: ops.OnnxNodes) -> int:
    return opsets_of(op.parsed().opset_import).get("", 1)


def _compile(function: Function) -> Callable[..., Any]:
    op_types = [call.op.label for call in calls(function.body)]
    session = open_session(export_function(function).SerializeToString(), op_types)

    def run(*operands: Any) -> Any:
        results = run_session(session, operands)
        return results if isinstance(function.body, Tuple) else results[0]

    return run


def _supports(call: Call) -> bool:
    """Integer layers stay with gq, where they are exact."""
    is_integer_layer = isinstance(call.op, ops.MatrixOp) and not call.type.is_float
    return can_write(call) and not is_integer_layer


register_backend("onnxruntime", _compile, _supports)
