"""From a graph to a program: fix the sizes, fuse, choose layouts, and list the steps."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gq import ops
from gq.ir import (
    Call,
    Constant,
    Expr,
    Function,
    Kind,
    Tuple,
    calls,
    find_users,
    flatten,
    post_order,
    rewrite,
)
from gq.ir.evaluation import evaluate_node
from gq.ir.sizes import specialize
from gq.passes.expansion import expand_to_primitives
from gq.passes.folding import fold_call
from gq.passes.grouping import Group, find_groups
from gq.runtime.body import Body, compile_body, copy_formula
from gq.runtime.formula import Formula
from gq.runtime.program import (
    ConvStep,
    Geometry,
    MapStep,
    MatmulStep,
    PoolStep,
    Program,
    RowStep,
    Step,
)
from gq.runtime.storage import (
    Order,
    apply_view,
    channels_last,
    choose_storage,
    longest_joins,
    order_of,
    suits_readers,
)
from gq.runtime.views import Buffer, View, dense_strides, merged_shape


def lower(function: Function, sizes: Mapping[str, int] | None = None) -> Program:
    """The program for any function without host operators."""
    return lower_primitives(function.with_body(expand_to_primitives(function.body)), sizes or {})


def lower_primitives(function: Function, sizes: Mapping[str, int]) -> Program:
    """`lower` for a function that is already expanded, which an engine does once for all sizes."""
    params, body = specialize(function.params, Tuple(function.outputs), sizes)
    if any(isinstance(call.op, ops.Resize | ops.Scan) for call in calls(body)):
        body = expand_to_primitives(body)  # these expand only once their sizes are known
    body = rewrite(body, fold_call, _fold_empty)
    inputs = {param: View.allocate(param.dtype, param.type.concrete_shape) for param in params}
    lowering = _Lowering(body, inputs)
    for group in find_groups(body):
        lowering.add(group)
    outputs = lowering.deliver(flatten(body))
    return Program(tuple(inputs.values()), tuple(lowering.steps), outputs)


def _fold_empty(node: Call) -> Expr | None:
    """Empty tensors, and sums over nothing, are constants: no kernel meets a size of 0."""
    if 0 in node.shape:
        return Constant(np.empty(node.type.concrete_shape, node.dtype))
    if node.op.kind is Kind.JOIN or all(0 not in arg.shape for arg in node.args):
        return None
    if isinstance(node.op, ops.Reduce | ops.Pool):
        return Constant(evaluate_node(node, [np.empty(node.args[0].shape, node.dtype)], {}))
    return Constant(np.zeros(node.type.concrete_shape, node.dtype))


class _Lowering:
    def __init__(self, body: Expr, inputs: Mapping[Any, View]) -> None:
        order = post_order(body)
        self.users, self.hosts = find_users(order), longest_joins(order)
        self.joins: dict[Expr, tuple[View, int]] = {}  # each host's view, and its filled length
        self.views: dict[Expr, View] = dict(inputs)
        self.taken = {view.buffer for view in inputs.values()}
        self.copies: dict[tuple[View, Order], View] = {}
        self.steps: list[Step] = []
        self.name = ""

    def add(self, group: Group) -> None:
        leader = group.leader
        named = ([leader] if leader else []) + group.nodes[::-1]
        self.name = next((node.name for node in named if node.name), "")
        match leader:
            case None:
                self._add_map(group)
            case Call(ops.Reduce(_, axes)):
                self._add_rows(group, axes)
            case Call(ops.Conv() | ops.Dense() | ops.Pool()):
                self._add_window(group, leader)
            case Call(ops.BatchMatmul()):
                self._add_matmul(group, leader)
            case Call(ops.Concatenate(axis)):
                self._add_join(group, leader, axis)
            case _:
                source = self._view(leader.args[0])
                self.views[leader] = apply_view(leader, source) or self._reshaped(leader, source)

    def deliver(self, nodes: Sequence[Expr]) -> tuple[View, ...]:
        """A whole, row-major buffer of its own for each of the model's outputs."""
        outputs = []
        for node in nodes:
            view, self.name = self._view(node), node.name
            whole = view.is_dense and view.size == view.buffer.size
            if not whole or view.buffer in self.taken or view.buffer.data is not None:
                view = self._copy_into(View.allocate(view.dtype, view.shape), view)
            self.taken.add(view.buffer)
            outputs.append(view)
        return tuple(outputs)

    def _reshaped(self, node: Call, source: View) -> View:
        """A copy, which stays channels-last if `source` is, as in upsampling."""
        shape = node.type.concrete_shape
        image = View.allocate(node.dtype, shape, channels_last(len(shape)))
        target = image.reshape(source.shape)
        if target and source.buffer.data is None and len(shape) == 4:
            is_natural = (1, 1) in zip(source.strides, target.strides, strict=True)
            if is_natural and suits_readers(node, image, self.users):
                self._copy_into(target, source)
                return image
        return _surely(self._dense(source).reshape(shape))

    def _add_map(self, group: Group) -> None:
        body = compile_body(group.nodes, group.outputs)
        inputs = self._inputs(body, group.outputs[0])
        natural = order_of(inputs, len(group.shape))
        outputs = [self._store(node, natural) for node in group.outputs]
        self._emit_map(body.formula, inputs, self._tables(body), outputs)

    def _add_join(self, group: Group, node: Call, axis: int) -> None:
        bodies = {part: compile_body(group.nodes[:-1], [part]) for part in node.args}
        inputs = {part: self._inputs(body, part) for part, body in bodies.items()}
        rank, host = node.type.rank, self.hosts[node]
        natural = order_of([view for views in inputs.values() for view in views], rank)
        whole, filled = self.joins.get(host) or (choose_storage(host, self.users, natural), 0)
        ends = itertools.accumulate(part.type.concrete_shape[axis] for part in node.args)
        parts = list(zip(node.args, ends, strict=True))
        missing = [(part, end) for part, end in parts if end > filled]
        read = (x for part, _ in missing for x in (*bodies[part].inputs, *bodies[part].tables))
        if any(self._view(x).buffer is whole.buffer for x in read):  # no step may write its input
            whole, missing = choose_storage(node, self.users, natural), parts
        elif missing:
            self.joins[host] = whole, missing[-1][1]
        self.views[node] = whole.slice([0] * rank, node.type.concrete_shape, [1] * rank)
        for part, end in missing:
            shape = part.type.concrete_shape
            begin = [end - size if n == axis else 0 for n, size in enumerate(shape)]
            target = whole.slice(begin, shape, [1] * rank)
            self._emit_map(bodies[part].formula, inputs[part], self._tables(bodies[part]), [target])

    def _add_rows(self, group: Group, axes: tuple[int, ...]) -> None:
        assert group.leader is not None
        body = compile_body(group.nodes, group.outputs)
        space = group.leader.args[0].type.concrete_shape
        inputs = self._inputs(body, group.leader.args[0])
        natural = order_of(inputs, len(space))
        outer = [axis for axis in natural if axis not in axes]
        order = (*outer, *axes)
        shape = (*(space[axis] for axis in outer), math.prod(space[axis] for axis in axes))

        def as_rows(view: View) -> View | None:
            return view.broadcast(space).transpose(order).reshape(shape)

        outputs = []
        for node in group.outputs:
            fits = as_rows(View.allocate(node.dtype, node.type.concrete_shape, natural))
            stored = self._store(node, natural if fits else order, lambda v: bool(as_rows(v)))
            outputs.append(_surely(as_rows(stored)))
        inputs = [self._arranged(view, order, as_rows) for view in inputs]
        merged = (*merged_shape(inputs + outputs, range(len(outer))), shape[-1])
        self.steps.append(RowStep(**self._parts(body, _as(merged, inputs), _as(merged, outputs))))

    def _add_window(self, group: Group, node: Call) -> None:
        is_dense = isinstance(node.op, ops.Dense)
        order = tuple(range(node.type.rank)) if is_dense else channels_last(4)
        image = self._dense(self._view(node.args[0]), order).transpose(order)
        *leading, channels = (node.type.concrete_shape[axis] for axis in order)
        batch = math.prod(leading[:-1]) if is_dense else leading[0]
        shape = (batch, math.prod(leading) // batch, channels)
        if is_dense:
            image = _surely(image.reshape((batch, 1, shape[1], image.shape[-1])))
        body = compile_body(group.nodes, group.outputs)
        inputs = [self._columns(view, order, shape) for view in self._inputs(body, node)]
        for output in group.outputs:
            self.views[output] = View.allocate(output.dtype, node.type.concrete_shape, order)
        outputs = _as(shape, [self.views[output].transpose(order) for output in group.outputs])
        parts = self._parts(body, inputs, outputs)
        parts.update(image=image, geometry=_geometry(node, shape[1]))
        if isinstance(node.op, ops.Pool):
            self.steps.append(PoolStep(**parts, reducer=node.op.reducer))
            return
        weights, *fill = (arg for arg in node.args[1:] if isinstance(arg, Constant))
        border = fill[0].data if fill and fill[0].data.any() else None
        groups = node.op.groups if isinstance(node.op, ops.Conv) else 1
        self.steps.append(ConvStep(**parts, weights=weights, groups=groups, fill=border))

    def _add_matmul(self, group: Group, node: Call) -> None:
        *batch, rows, columns = node.type.concrete_shape
        order = tuple(range(node.type.rank))
        folded = (math.prod(batch[:-1]), math.prod(batch[-1:]))

        def matrices(operand: Expr, either_way: bool) -> View:
            view = self._view(operand)

            def arrange(view: View) -> View | None:
                usable = view.is_contiguous(-1) or (either_way and view.strides[-2] == 1)
                return view.reshape(folded + view.shape[-2:]) if usable else None

            return self._arranged(view.broadcast((*batch, *view.shape[-2:])), order, arrange)

        def writable(view: View) -> bool:
            return view.is_contiguous(-1) and view.reshape(shape) is not None

        shape = (*folded, rows, columns)
        a, b = matrices(node.args[0], False), matrices(node.args[1], True)
        body = compile_body(group.nodes, group.outputs)
        inputs = [self._columns(view, order, shape) for view in self._inputs(body, node)]
        outputs = _as(shape, [self._store(output, order, writable) for output in group.outputs])
        self.steps.append(MatmulStep(**self._parts(body, inputs, outputs), a=a, b=b))

    def _emit_map(
        self, formula: Formula, inputs: list[View], tables: tuple[View, ...], outputs: list[View]
    ) -> None:
        if outputs[0].size == 0:
            return
        order = order_of(outputs[:1], len(outputs[0].shape))
        views = [view.transpose(order) for view in inputs + outputs]
        merged = _as(merged_shape(views, range(len(order))), views)
        reads, writes = merged[: len(inputs)], merged[len(inputs) :]
        self.steps.append(
            MapStep(name=self.name, formula=formula, inputs=reads, tables=tables, outputs=writes)
        )

    def _parts(self, body: Body, inputs: Sequence[View], outputs: Sequence[View]) -> dict[str, Any]:
        return {
            "name": self.name,
            "formula": body.formula,
            "inputs": tuple(inputs),
            "tables": self._tables(body),
            "outputs": tuple(outputs),
        }

    def _view(self, node: Expr) -> View:
        if isinstance(node, Constant) and node not in self.views:
            self.views[node] = View.of_constant(node)
        return self.views[node]

    def _inputs(self, body: Body, like: Expr) -> list[View]:
        return [self._view(node).broadcast(like.type.concrete_shape) for node in body.inputs]

    def _tables(self, body: Body) -> tuple[View, ...]:
        dense = (self._dense(self._view(node)) for node in body.tables)
        return tuple(_surely(view.reshape((view.size,))) for view in dense)

    def _store(
        self, node: Expr, natural: Order, writable: Callable[[View], bool] = lambda view: True
    ) -> View:
        self.views[node] = choose_storage(node, self.users, natural, writable)
        return self.views[node]

    def _columns(self, view: View, order: Order, shape: Sequence[int]) -> View:
        """An epilogue's operand, with a last stride of 0 or 1."""

        def arrange(view: View) -> View | None:
            arranged = view.transpose(order).reshape(shape)
            return arranged if arranged and arranged.strides[-1] in (0, 1) else None

        return self._arranged(view, order, arrange)

    def _arranged(self, view: View, order: Order, arrange: Callable[[View], View | None]) -> View:
        """`arrange(view)`, after the smallest copy into `order` that lets it succeed."""
        if arranged := arrange(view):
            return arranged
        sizes = [
            size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)
        ]
        compact = View(view.buffer, view.offset, tuple(sizes), view.strides)
        trial = View.allocate(view.dtype, sizes, order).broadcast(view.shape)
        source = compact if arrange(trial) else view
        return _surely(arrange(self._dense(source, order).broadcast(view.shape)))

    def _dense(self, view: View, order: Order | None = None) -> View:
        """`view` stored without gaps in `order`, copied if it is not."""
        order = tuple(range(len(view.shape))) if order is None else order
        strides = dense_strides(view.shape, order)
        if view.strides == strides:
            return view
        if (view, order) not in self.copies:
            if view.buffer.data is None:
                copy = self._copy_into(View.allocate(view.dtype, view.shape, order), view)
            else:
                data = view.over(view.buffer.data).transpose(order).flatten()
                copy = View(Buffer(view.dtype, data.size, data), 0, view.shape, strides)
            self.copies[view, order] = copy
        return self.copies[view, order]

    def _copy_into(self, target: View, source: View) -> View:
        self._emit_map(copy_formula(source.dtype), [source], (), [target])
        return target


def _geometry(node: Call, pixels: int) -> Geometry:
    if isinstance(node.op, ops.Dense):
        return Geometry((1, 1), (1, 1), (0, 0), (1, 1), (1, pixels))
    assert isinstance(node.op, ops.Conv | ops.Pool)
    window = node.op.window if isinstance(node.op, ops.Pool) else node.op.window(node.args[1].shape)
    pairs: Any = window.size, window.strides, window.before, window.dilation, node.shape[2:]
    return Geometry(*pairs)


def _as(shape: Sequence[int], views: Sequence[View]) -> tuple[View, ...]:
    return tuple(_surely(view.reshape(shape)) for view in views)


def _surely(view: View | None) -> View:
    assert view is not None
    return view
