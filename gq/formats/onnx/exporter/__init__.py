"""From a gq module to ONNX, with integer layers as float ones between Q and DQ nodes."""

from onnx import ModelProto

from gq import ops
from gq.errors import UnsupportedError
from gq.formats.onnx.exporter import elementwise, layers, movement
from gq.formats.onnx.exporter.qdq import as_float_layers
from gq.formats.onnx.exporter.table import can_write, write_call
from gq.formats.onnx.exporter.writer import Writer
from gq.formats.onnx.fallback import OPSET
from gq.ir import Call, Expr, Function, IRModule, Tuple, post_order, rewrite
from gq.passes.folding import fold_call
from gq.passes.inlining import inline_everything


def export_model(module: IRModule) -> ModelProto:
    """An ONNX model with the same inputs and outputs, whose results agree to within rounding."""
    return export_function(inline_everything(module).main)


def export_function(main: Function, opset: int = OPSET) -> ModelProto:
    """Only a function of nothing but `OnnxNodes` can be written in another `opset`."""
    body = rewrite(Tuple(main.outputs), _fold, _expand_all_but_requantize)
    body = rewrite(as_float_layers(body), _fold, _expand)
    writer = Writer(main.params, main.output_names, opset)
    for node in post_order(body):
        if isinstance(node, Call):
            writer.define(node, write_call(writer, node))
    return writer.finish(dict(zip(main.output_names, body.args, strict=True)))


def _fold(node: Call) -> Expr | None:
    return None if isinstance(node.op, ops.Dequantize) else fold_call(node)


def _expand_all_but_requantize(node: Call) -> Expr | None:
    return None if isinstance(node.op, ops.Requantize) else _expand(node)


def _expand(node: Call) -> Expr | None:
    if isinstance(node.op, ops.Offloaded):
        return node.op.function.inline(*node.args)
    if can_write(node):
        return None
    expansion = node.op.expand(*node.args)
    if expansion is None:
        raise UnsupportedError(f"ONNX has no form for {node!r}; save the model as .gq instead")
    return expansion
