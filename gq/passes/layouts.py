"""Moving layers to other layouts. Their neighbours follow, so data is moved at the borders only."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gq import ops
from gq.errors import ConfigError
from gq.ir import Call, Expr, Kind, Op, Var, rebuild
from gq.ops.convolution import layouts
from gq.ops.functions import FloatFunction
from gq.ops.layout import parse_layout
from gq.passes.hooks import checked_replacement, op_attr

_BROADCASTING = (
    ops.Primitive, FloatFunction, ops.Relu, ops.LeakyRelu, ops.PRelu, ops.Clip, ops.RoundAway,
    ops.Dropout, ops.Power, ops.Quantize, ops.Dequantize, ops.Requantize, ops.StopFusion,
)  # fmt: skip
_CONVOLUTIONS = (ops.Conv, ops.ConvTranspose)
_POOLS = (ops.Pool, ops.AvgPool)


class LaidOutVar(Var):
    """A hook's stand-in for an operand. A builder that wants another layout transforms it."""

    __slots__ = ("layout",)

    layout: str

    def __init__(self, operand: Expr, layout: str) -> None:
        super().__init__(operand.name, operand.checked_type)
        self._fill(layout=layout)


def in_layout(x: Expr, layout: str) -> Expr:
    """What a builder that was told `layout` takes `x` for."""
    return ops.relayout(x, x.layout, layout) if isinstance(x, LaidOutVar) and x.layout else x


def convert_layouts(body: Expr, desired: Mapping[str, Sequence[str]]) -> Expr:
    """Move the named layers to `[data layout, kernel layout]`; "default" picks the latter."""

    def convert(node: Call, mover: _Mover) -> Expr | None:
        current = _layouts_of(node.op)
        if node.op.label not in desired or not current:
            return None
        data, *rest = desired[node.op.label]
        wanted = [data]
        if len(current) > 1:
            named = rest and rest[0] != "default"
            wanted.append(rest[0] if named else _default_kernel_layout(node, data))
        moved = list(map(mover.relayout, node.args, current, wanted))
        result = Call(
            _with_layouts(node.op, *wanted), [*moved, *node.args[len(moved) :]], node.name
        )
        return mover.leave(result, data, current[0])

    for name, wanted in desired.items():
        if isinstance(wanted, str) or not wanted:
            raise ConfigError(f"give {name} a list of layouts, such as ['NHWC', 'default']")
    return _Mover().run(body, convert)


def alter_layouts(body: Expr) -> Expr:
    """Replace each call by what `hook(attrs, inputs, input types, result type)` returns for it."""

    def alter(node: Call, mover: _Mover) -> Expr | None:
        hook = op_attr(node.op.label, "FTVMAlterOpLayout")
        if not hook:
            return None
        current = _layouts_of(node.op)
        inputs = list(map(LaidOutVar, node.args, current + [""] * len(node.args)))
        result = hook(node.attrs, inputs, [x.checked_type for x in inputs], node.checked_type)
        if result is None:
            return None
        operands: dict[Expr, Expr] = dict(zip(inputs, node.args, strict=True))

        def attach(inner: Expr, args: list[Expr]) -> Expr:
            match inner:
                case Call(ops.LayoutTransform(source, target), (LaidOutVar() as x,)):
                    return mover.relayout(operands[x], source, target)
            return operands.get(inner) or inner.with_args(args)

        layout = _result_layout(result) if current else None
        result = rebuild(result, attach)
        if isinstance(result, Call):
            result = result.named(result.name or node.name)
        if layout:
            result = mover.leave(result, layout, current[0])
        checked_replacement(node, result)
        return result

    return _Mover().run(body, alter)


@dataclass(frozen=True)
class _Move:
    """A value that is computed in layout `new`, where the graph had it in `old`."""

    new: str
    old: str

    def axes(self, old_axes: Sequence[int]) -> tuple[int, ...]:
        letters = {parse_layout(self.old)[axis][0].upper() for axis in old_axes}
        return tuple(i for i, (x, _) in enumerate(parse_layout(self.new)) if x.upper() in letters)


class _Mover:
    def __init__(self) -> None:
        self._exits: dict[Expr, _Move] = {}  # transforms back to the old layout
        self._entries: dict[tuple[Expr, str, str], Expr] = {}

    def run(self, body: Expr, change: Callable[[Call, "_Mover"], Expr | None]) -> Expr:
        def visit(node: Expr, args: list[Expr]) -> Expr:
            node = node.with_args(args)
            if not isinstance(node, Call):
                return node
            return change(node, self) or self._follow(node) or node

        return rebuild(body, visit)

    def relayout(self, x: Expr, source: str, target: str) -> Expr:
        if (move := self._exits.get(x)) and move.old == source:
            x, source = x.args[0], move.new
        return self._entries.setdefault((x, source, target), ops.relayout(x, source, target))

    def leave(self, x: Expr, new: str, old: str) -> Expr:
        result = ops.relayout(x, new, old)
        if result is not x:
            self._exits[result] = _Move(new, old)
        return result

    def _follow(self, node: Call) -> Expr | None:
        """`node` in the new layout of an operand, if it can work there."""
        moved = next((arg for arg in node.args if arg in self._exits), None)
        if moved is None or node.op.kind is Kind.OPAQUE or not self._exits[moved].old.isupper():
            return None
        move = self._exits[moved]
        if isinstance(node.op, ops.BiasAdd | ops.BatchNorm) and not move.new.isupper():
            return self._follow_expansion(node)
        op = _moved_op(node.op, move)
        if op is None or moved.type.rank != node.type.rank or not _has_whole_blocks(node, move):
            return None
        if isinstance(op, ops.Pad) and node.args[1].type.rank:
            return None
        whole = 1 if isinstance(op, ops.BiasAdd | ops.BatchNorm | ops.Pad) else len(node.args)
        args = [*(self._operand(x, move) for x in node.args[:whole]), *node.args[whole:]]
        result = Call(op, args, node.name)
        return self.leave(result, _layout_for(node, move), move.old)

    def _follow_expansion(self, node: Call) -> Expr:
        operands = [Var("operand", arg.type) for arg in node.args]
        expansion = node.op.expand(*operands)
        assert expansion is not None
        real: dict[Expr, Expr] = dict(zip(operands, node.args, strict=True))

        def visit(inner: Expr, args: list[Expr]) -> Expr:
            inner = real.get(inner) or inner.with_args(args)
            return (self._follow(inner) or inner) if isinstance(inner, Call) and args else inner

        return rebuild(expansion, visit)

    def _operand(self, x: Expr, move: _Move) -> Expr:
        if x.type.rank == 0:
            return x
        x = ops.reshape(x, (1,) * (len(move.old) - x.type.rank) + x.shape)
        return self.relayout(x, move.old, _layout_for(x, move))


def _layout_for(x: Expr, move: _Move) -> str:
    """The new layout, with blocks of 1 along the axes on which `x` broadcasts."""
    sizes = dict(zip(move.old, x.shape, strict=True))
    return "".join(
        f"{1 if sizes[letter.upper()] == 1 else block}{letter}" if block else letter
        for letter, block in parse_layout(move.new)
    )


def _has_whole_blocks(node: Call, move: _Move) -> bool:
    """True if the blocks of the new layout divide the axes of `node`."""
    sizes = dict(zip(move.old, node.shape, strict=True))
    blocks = ((sizes[x.upper()], block) for x, block in parse_layout(move.new) if block)
    return all(size == 1 or size % block == 0 for size, block in blocks)


def _moved_op(op: Op, move: _Move) -> Op | None:
    """The operator that does the work of `op` on operands in the new layout."""
    match op:
        case ops.Take():
            return None
        case ops.Reduce() | ops.Mean():
            return dataclasses.replace(op, axes=move.axes(op.axes))
        case ops.Pool() | ops.AvgPool() if _layouts_of(op) == [move.old]:
            return _with_layouts(op, move.new)
        case ops.BiasAdd() | ops.BatchNorm() | ops.Concatenate() | ops.Softmax():
            axis, *blocks = move.axes([op.axis])
            return None if blocks else dataclasses.replace(op, axis=axis)
        case ops.Pad(before, after) if move.new.isupper():
            order = [move.old.index(letter) for letter in move.new]
            return ops.Pad(tuple(before[i] for i in order), tuple(after[i] for i in order))
    return op if isinstance(op, _BROADCASTING) else None


def _layouts_of(op: Op) -> list[str]:
    """The layouts of a layer's data and, if it has them, its weights."""
    if isinstance(op, ops.QnnLayer):
        return _layouts_of(op.layer)
    if isinstance(op, _CONVOLUTIONS):
        kernel = layouts(op.kernel_layout, _leading_axes(op), op.strides)
        return [layouts(op.data_layout, "NC", op.strides)[0], kernel[0]]
    return [layouts(op.layout, "NC", op.window.strides)[0]] if isinstance(op, _POOLS) else []


def _with_layouts(op: Op, data: str, kernel: str = "") -> Op:
    if isinstance(op, ops.QnnLayer):
        return ops.QnnLayer(_with_layouts(op.layer, data, kernel))
    if isinstance(op, _POOLS):
        plain = layouts("", "NC", op.window.strides)[0]
        return dataclasses.replace(op, layout="" if data == plain else data)
    assert isinstance(op, _CONVOLUTIONS)
    plain_data, plain_kernel = _layouts_of(
        dataclasses.replace(op, data_layout="", kernel_layout="")
    )
    return dataclasses.replace(
        op,
        data_layout="" if data == plain_data else data,
        kernel_layout="" if kernel == plain_kernel else kernel,
    )


def _default_kernel_layout(node: Call, data: str) -> str:
    op = node.op.layer if isinstance(node.op, ops.QnnLayer) else node.op
    assert isinstance(op, _CONVOLUTIONS)
    spatial = ops.layout.SPATIAL_AXES[len(op.strides)]
    if not data.endswith("C"):
        return _leading_axes(op) + spatial
    is_depthwise = op.groups > 1 and op.groups == node.attrs.channels
    return spatial + ("OI" if is_depthwise else "IO")


def _leading_axes(op: Op) -> str:
    return "IO" if isinstance(op, ops.ConvTranspose) else "OI"


def _result_layout(result: Expr) -> str | None:
    match result:
        case Call(ops.LayoutTransform(_, target)):
            return target
        case Call(op) if found := _layouts_of(op):
            return found[0]
    return None
