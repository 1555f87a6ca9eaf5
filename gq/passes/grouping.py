"""Deciding which operators share a kernel.

One pass in graph order. An elementwise call joins the group that computes an operand of its, so
a convolution keeps its sums in registers. A call whose operands are all stored anyway (inputs,
views, 8-bit tensors that it widens) waits instead, and is computed by the kernel that reads it.
A group runs after every group that it reads, which rules out cycles.
"""

import itertools
from dataclasses import dataclass, field

from gq.ir import Call, Expr, Kind, Shape, TensorType, find_users, post_order
from gq.ops import Reduce, Take

MAX_GROUP_SIZE = 256
_MAX_WAITING = 64
_CHEAP = 6  # so few calls that computing them again beats storing their result


@dataclass(eq=False)
class Group:
    """Calls in graph order, of which `outputs` are read outside. A view is a group of its own.

    `leader` is the call that is not elementwise, if there is one; for a row kernel, its first
    reduction. A cheap call may be in several groups, and is then an output of none.
    """

    shape: Shape
    leader: Call | None = None
    members: dict[Call, None] = field(default_factory=dict)
    outputs: list[Call] = field(default_factory=list)
    position: int = 0
    is_read: bool = False

    @property
    def nodes(self) -> list[Call]:
        return list(self.members)

    def accepts(self, node: Call) -> bool:
        leader = self.leader
        if node.op.kind is Kind.REDUCTION:
            return node.args[0].shape == self.shape and (leader is None or _same_rows(leader, node))
        if leader is None or leader.op.kind is Kind.ANCHOR:
            return node.shape == self.shape
        return leader.op.kind is Kind.REDUCTION and node.shape in (self.shape, leader.shape)


def find_groups(body: Expr) -> list[Group]:
    """The kernels that compute `body`, in an order in which they can run."""
    return _Grouping(body).finish()


class _Grouping:
    def __init__(self, body: Expr) -> None:
        self.body = body
        self.order = post_order(body)
        self.users = find_users(self.order)
        self.group_of: dict[Expr, Group] = {}
        self.waiting: dict[Expr, dict[Call, None]] = {}  # each with the waiting calls under it
        self.reduced_in: dict[Expr, Group] = {}  # so that a row's minimum and maximum share a pass
        self.clock = itertools.count(1)

    def finish(self) -> list[Group]:
        for node in self.order:
            if isinstance(node, Call):
                self._add(node)
            elif node.args:  # a tuple or a field: no kernel, but it keeps its place in the order
                self._place(Group(()), node, {}, self._producers([node]))
        groups = sorted(dict.fromkeys(self.group_of.values()), key=lambda group: group.position)
        read_outside = {self.body}
        for node in self.order:
            read_outside.update(() if isinstance(node, Call) else node.args)
        for group in groups:
            args = (arg for node in group.members for arg in node.args)
            read_outside.update(arg for arg in args if arg not in group.members)
        for group in groups:
            group.outputs = [node for node in group.members if node in read_outside]
        return [group for group in groups if group.members]

    def _add(self, node: Call) -> None:
        calls = {call: None for arg in node.args for call in self.waiting.get(arg, ())}
        calls[node] = None
        if self._can_wait(node, len(calls)):
            self.waiting[node] = calls
            return
        producers = self._producers(list(calls))
        group = self._host(node, calls, producers)
        if group is None:
            shaped = node.args[0] if node.op.kind is Kind.REDUCTION else node
            group = Group(shaped.shape if isinstance(shaped.checked_type, TensorType) else ())
        if group.leader is None and node.op.kind is not Kind.ELEMENTWISE:
            group.leader = node
        if node.op.kind is Kind.REDUCTION:
            read = (arg for call in calls for arg in call.args if arg.shape == group.shape)
            self.reduced_in.update(dict.fromkeys(read, group))
        self._place(group, node, calls, producers)

    def _place(
        self, group: Group, node: Expr, calls: dict[Call, None], producers: list[Group]
    ) -> None:
        for producer in producers:
            producer.is_read |= producer is not group
        if not group.is_read:
            group.position = next(self.clock)
        group.members.update(calls)
        self.group_of[node] = group

    def _producers(self, nodes: list[Expr]) -> list[Group]:
        return [self.group_of[arg] for node in nodes for arg in node.args if arg in self.group_of]

    def _can_wait(self, node: Call, count: int) -> bool:
        users = self.users[node]
        if node.op.kind is not Kind.ELEMENTWISE or count > _MAX_WAITING or not users:
            return False
        if any(self._is_in_registers(arg, node) for arg in node.args):
            return False
        if not all(isinstance(user, Call) and node in _inlinable_args(user) for user in users):
            return False
        user = users[0]
        assert isinstance(user, Call)
        repeats = len(users) > 1 or (user.op.kind is Kind.ELEMENTWISE and user.shape != node.shape)
        return not repeats or count <= _CHEAP

    def _is_in_registers(self, arg: Expr, node: Call) -> bool:
        """True if storing `arg` for `node` would be a waste."""
        if arg not in self.group_of or arg not in _inlinable_args(node) or arg.shape != node.shape:
            return False
        return self.group_of[arg].accepts(node) and not arg.type.itemsize == 1 < node.type.itemsize

    def _host(self, node: Call, calls: dict[Call, None], producers: list[Group]) -> Group | None:
        """The best group that `calls` can join: it runs last of their producers, or can move."""
        if node.op.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            return None
        reduces = node.op.kind is Kind.REDUCTION
        latest = max((group.position for group in producers), default=0)
        tables = {self.group_of.get(call.args[0]) for call in calls if isinstance(call.op, Take)}
        choices = [
            (not group.is_read, arg.type.itemsize, group.position, group)
            for call in calls
            for arg in call.args
            for group in (self.group_of.get(arg), self.reduced_in.get(arg) if reduces else None)
            if group
            and group.members
            and group not in tables
            and (group.position >= latest or not group.is_read)
            and len(group.members) + len(calls) <= MAX_GROUP_SIZE
            and group.accepts(node)
        ]
        return max(choices, key=lambda choice: choice[:3])[3] if choices else None


def _inlinable_args(node: Call) -> tuple[Expr, ...]:
    """The operands that a kernel for `node` can compute on the way."""
    if isinstance(node.op, Take):
        return () if node.args[0] is node.args[1] else node.args[1:]
    return node.args if node.op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.JOIN) else ()


def _same_rows(a: Call, b: Call) -> bool:
    return isinstance(a.op, Reduce) and isinstance(b.op, Reduce) and a.op.axes == b.op.axes
