"""Relay's placement: integer sections that run from a layer to the next place that stores."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, post_order
from gq.ops import Point
from gq.quantization.config import QConfig
from gq.quantization.points import Names, display_name, is_layer, unmarked
from gq.quantization.preparation import is_enabled


@dataclass(frozen=True)
class _Value:
    expr: Expr
    is_integer: bool = False
    key: str = ""  # the point whose narrow grid it lies on, if any
    is_open: bool = False  # it belongs to a section that has not been stored yet


def mark_sections(
    body: Expr, skipped: Mapping[str, str], config: QConfig
) -> tuple[Expr, dict[str, str]]:
    """`body` with its points and barriers, and the reason for each layer that stays float."""
    sections = _Sections(skipped, config)
    order = post_order(body)
    uses = Counter(arg for node in order for arg in node.args)
    values: dict[Expr, _Value] = {}
    for node in order:
        value = sections.visit(node, [values[arg] for arg in node.args])
        values[node] = sections.narrow(value) if value.is_integer and uses[node] > 1 else value
    return sections.close_result(values[body]).expr, sections.skipped


class _Sections:
    def __init__(self, skipped: Mapping[str, str], config: QConfig) -> None:
        self.skipped = dict(skipped)
        self.config = config
        self.stopped = False
        self.points: dict[Expr, _Value] = {}
        self.names = Names()

    def visit(self, node: Expr, args: list[_Value]) -> _Value:
        if not isinstance(node, Call):
            return _Value(node.with_args([self.close_result(arg).expr for arg in args]))
        args, is_open = self._partition(node, args)
        if is_layer(node):
            value = self._mark_layer(node, args)
        elif self.stopped or not is_enabled(node, self.config):
            value = _Value(node.with_args([arg.expr for arg in args]))
        else:
            value = self._mark_operator(node, args)
        return replace(value, is_open=is_open)

    def narrow(self, value: _Value) -> _Value:
        """`value` on a narrow grid, which all its users share."""
        if value.key or isinstance(value.expr, Constant):
            return value
        if value.expr not in self.points:
            key = self.names.claim(display_name(value.expr))
            self.points[value.expr] = _Value(Point(key)(value.expr), True, key)
        return replace(self.points[value.expr], is_open=value.is_open)

    def close(self, value: _Value) -> _Value:
        if not value.is_open:
            return value
        value = self.narrow(value) if value.is_integer else value
        return replace(value, expr=ops.StopFusion()(value.expr), is_open=False)

    def close_result(self, value: _Value) -> _Value:
        """`close`, for a value that goes back to float."""
        return self.close(value) if self.config.store_lowbit_output else value

    def _partition(self, node: Call, args: list[_Value]) -> tuple[list[_Value], bool]:
        """The operands, of which some are now stored, and whether the result is open."""
        opened = [arg.is_open for arg in args]
        match node:
            case Call(ops.Conv()):
                return [self.close(args[0]), *args[1:]], True
            case Call(ops.Relu() | ops.Clip() | ops.Pool("max") | ops.Add(), (_,)):
                return args, opened[0]
            case Call(ops.Add() | ops.Subtract(), (_, Constant()) | (Constant(), _)):
                return args, any(opened)
            case Call(ops.Add()):
                return list(map(self.close, args)), all(opened)
            case Call(ops.Multiply()):
                return list(map(self.close, args)), any(opened)
        stays_integer = node.op.kind is not Kind.ELEMENTWISE and not isinstance(
            node.op, ops.Softmax
        )
        return list(map(self.close if stays_integer else self.close_result, args)), False

    def _mark_layer(self, layer: Call, args: list[_Value]) -> _Value:
        name = layer.name
        if self.stopped:
            self.skipped.setdefault(
                name, "it follows a global pool, and stop_at_global_pool is set"
            )
        if name in self.skipped:
            return _Value(layer.with_args([arg.expr for arg in args]))
        if isinstance(layer.op, ops.BatchMatmul):
            marked = [self._operand(arg, "factor", name) for arg in args]
        else:
            marked = [
                self._operand(args[0], "data", name),
                Point(name, "weight", name)(args[1].expr),
            ]
        return _Value(layer.with_args(marked), is_integer=True)

    def _operand(self, value: _Value, role: str, layer: str) -> Expr:
        key = self.narrow(value).key or self.names.claim(f"{layer}:constant")
        return Point(key, role, layer)(unmarked(value.expr))

    def _mark_operator(self, node: Call, args: list[_Value]) -> _Value:
        is_integer, key = any(arg.is_integer for arg in args), ""
        if not is_integer or getattr(node.checked_type, "dtype", None) != "float32":
            return _Value(node.with_args([arg.expr for arg in args]))
        match node.op:
            case ops.Multiply():
                args = list(map(self.narrow, args))
            case ops.Add() | ops.Subtract() | ops.Concatenate():
                args = [arg if arg.is_integer else self.narrow(arg) for arg in args]
            case ops.Pool("max"):
                args = [self.narrow(args[0])]
                key = args[0].key
            case ops.Mean(axes) if axes == tuple(range(2, node.type.rank)):
                self.stopped = self.config.stop_at_global_pool
                is_integer = not self.stopped
            case ops.Relu() | ops.Clip() | ops.AvgPool() | ops.StopFusion():
                key = args[0].key
            case op if op.kind is Kind.VIEW:
                key = args[0].key
            case _:
                is_integer = False
        return _Value(node.with_args([arg.expr for arg in args]), is_integer, key)
