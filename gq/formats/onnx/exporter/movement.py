"""Writing views, joins, gathers and host operators."""

import numpy as np
import onnx

from gq import ops
from gq.formats.onnx.exporter.table import wide, writes
from gq.formats.onnx.exporter.writer import Writer
from gq.formats.onnx.fallback import at_opset
from gq.formats.onnx.graphs import opsets_of
from gq.ir import Expr, Op
from gq.ops.onnx_nodes import messages_in


@writes(ops.StopFusion, ops.AfterSizes)
def last_operand(out: Writer, op: Op, *operands: Expr) -> str:
    return out.name(operands[-1])


@writes(ops.Reshape)
def reshape(out: Writer, op: Op, x: Expr) -> str:
    shape = op.infer(x.type).shape  # type: ignore[union-attr]
    if sum(not isinstance(size, int) for size in shape) == 1 and 0 not in shape:
        return out.add("Reshape", x, out.sizes([n if isinstance(n, int) else -1 for n in shape]))
    return out.add("Reshape", x, out.sizes(shape), allowzero=1)


@writes(ops.Transpose)
def transpose(out: Writer, op: ops.Transpose, x: Expr) -> str:
    return out.add("Transpose", x, perm=op.axes)


@writes(ops.BroadcastTo)
def broadcast(out: Writer, op: ops.BroadcastTo, x: Expr) -> str:
    return out.add("Expand", x, out.sizes(op.shape))


@writes(ops.Slice)
def strided_slice(out: Writer, op: ops.Slice, x: Expr) -> str:
    rows = []
    for axis, (begin, size, step) in enumerate(zip(op.begin, op.size, op.step, strict=True)):
        if (begin, size, step) != (0, x.shape[axis], 1):
            # Counted from the far end, a backward slice can stop before element 0.
            end = begin + size * step - (x.shape[axis] if step < 0 else 0)
            rows.append((begin, end, axis, step))
    return out.add("Slice", x, *map(out.sizes, zip(*rows, strict=True))) if rows else out.name(x)


@writes(ops.Concatenate)
def concatenate(out: Writer, op: ops.Concatenate, *parts: Expr) -> str:
    return out.add("Concat", *parts, axis=op.axis)


@writes(
    ops.Pad, when=lambda op, x, fill: fill.shape == () and x.dtype in ("float32", "uint8", "int8")
)
def pad(out: Writer, op: ops.Pad, x: Expr, fill: Expr) -> str:
    return out.add("Pad", x, out.sizes(op.before + op.after), fill)


@writes(ops.Sizes)
def sizes(out: Writer, op: ops.Sizes) -> str:
    return out.cast(out.sizes(op.values), "int64", op.dtype)


@writes(ops.Arange)
def arange(out: Writer, op: ops.Arange) -> str:
    limit = out.add("Squeeze", out.sizes([op.size]))
    return out.cast(out.add("Range", np.int64(0), limit, np.int64(1)), "int64", op.dtype)


@writes(ops.Gather)
def gather(out: Writer, op: ops.Gather, x: Expr, indices: Expr) -> str:
    return out.add("Gather", x, out.cast(indices, indices.dtype, wide(indices.dtype)), axis=op.axis)


@writes(ops.Take)
def take(out: Writer, op: Op, table: Expr, index: Expr) -> str:
    last = out.cast(out.add("Squeeze", out.sizes([table.type.size - 1])), "int64", "int32")
    flat = out.add("Reshape", table, out.sizes([-1]))
    return out.add("Gather", flat, out.add("Clip", index, np.int32(0), last))


@writes(ops.Scatter)
def scatter(out: Writer, op: ops.Scatter, x: Expr, positions: Expr, updates: Expr) -> str:
    column = out.add("Unsqueeze", out.cast(positions, positions.dtype, "int64"), out.sizes([1]))
    reduction = {"sum": "add", "prod": "mul"}.get(op.reducer, op.reducer)
    return out.add("ScatterND", x, column, updates, reduction=reduction)


@writes(ops.TopK)
def top_k(out: Writer, op: ops.TopK, x: Expr) -> list[str]:
    operands = out.cast(x, x.dtype, wide(x.dtype)), out.sizes([op.k])
    values, positions = out.add_several(2, "TopK", *operands, axis=op.axis, largest=op.largest)
    return [out.cast(values, wide(x.dtype), x.dtype), positions]


@writes(ops.Resize, when=lambda op, x: op.transform != "tf_half_pixel_for_nn")
def resize(out: Writer, op: ops.Resize, x: Expr) -> str:
    length = x.shape[op.axis]
    by_scale = op.scale and (not isinstance(length, int) or int(length * op.scale) == op.size)
    # Every axis is listed, because onnxruntime's layout optimiser overlooks the `axes` attribute.
    scales = np.ones(x.type.rank, np.float32)
    scales[op.axis] = op.scale
    target = [scales] if by_scale else ["", out.sizes(op.infer(x.type).shape)]
    return out.add(
        "Resize",
        x,
        "",
        *target,
        mode="nearest" if op.is_nearest else op.mode,
        nearest_mode=op.mode if op.is_nearest else None,
        coordinate_transformation_mode=op.transform,
        cubic_coeff_a=op.cubic_a,
        antialias=op.antialias,
        exclude_outside=op.exclude_outside,
    )


@writes(ops.OnnxNodes)
def onnx_nodes(out: Writer, op: ops.OnnxNodes, *operands: Expr) -> list[str]:
    region = at_opset(op.parsed(), out.opsets[""])
    graph = region.graph
    _add_prefix(graph, out.new_name("region") + "/")
    for info, operand in zip(graph.input, operands, strict=True):
        out.nodes.append(onnx.helper.make_node("Identity", [out.name(operand)], [info.name]))
    for tensor in graph.initializer:
        out.nodes.append(onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    out.nodes.extend(graph.node)
    out.model.functions.extend(f for f in region.functions if f not in out.model.functions)
    out.opsets |= opsets_of(region.opset_import)
    return [info.name for info in graph.output]


def _add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """Unlike `onnx.compose`, this also renames what branches read from the graphs around them."""
    for message in messages_in(graph):
        if isinstance(message, onnx.NodeProto):
            for names in (message.input, message.output):
                names[:] = [name and prefix + name for name in names]
        if isinstance(message, onnx.NodeProto | onnx.ValueInfoProto | onnx.TensorProto):
            message.name = message.name and prefix + message.name
