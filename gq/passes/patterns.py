"""Patterns of nodes, to match and to wrap in functions. Add and multiply match in either order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gq import ops
from gq.errors import ConfigError
from gq.ir import (
    Call,
    Constant,
    Expr,
    Function,
    Op,
    TensorType,
    Tuple,
    TupleGetItem,
    Type,
    Var,
    find_users,
    post_order,
)
from gq.passes.outlining import Region, outline

# A pattern stands for one node wherever it occurs in a larger one.
type Bindings = Mapping[DFPattern, Expr]
type Check = Callable[[Any], object]


class DFPattern:
    """A pattern. `|` gives an alternative, and arithmetic the pattern of that operator."""

    def matches(self, node: Expr, bound: Bindings) -> Iterator[Bindings]:
        """Each way in which `node` matches, as `bound` extended."""
        if self not in bound:
            yield from ({**found, self: node} for found in self._matches(node, bound))
        elif bound[self] is node:
            yield bound

    def _matches(self, node: Expr, bound: Bindings) -> Iterator[Bindings]:
        raise NotImplementedError

    def match(self, expr: Expr) -> bool:
        return next(self.matches(expr, {}), None) is not None

    def partition[Graph: (Expr, Function)](
        self, expr: Graph, attrs: Mapping[str, Any] | None = None, check: Check = lambda _: True
    ) -> Graph:
        """Wrap each match that `check(its last node)` accepts in a function with `attrs`.

        No node but the last may be read outside a match.
        """
        if isinstance(expr, Function):
            return expr.with_body(self.partition(expr.body, attrs, check))
        order = post_order(expr)
        users = find_users(order)
        keys: dict[Expr, Expr] = {}
        embedded: set[tuple[Expr, Expr]] = set()
        for root in reversed(order):
            for found in () if root in keys else self.matches(root, {}):
                inside = {node for part, node in found.items() if part.is_interior and node.args}
                inner_users = (user for node in inside - {root} for user in users[node])
                is_closed = root in inside and inside.issuperset(inner_users)
                if is_closed and keys.keys().isdisjoint(inside) and check(root):
                    keys.update(dict.fromkeys(inside, root))
                    embedded.update((node, root) for part, node in found.items() if part.embeds)
                    break

        def as_op(function: Function, region: Region) -> Op:
            labels = (f"{node.op.label}_" for node in region.nodes if isinstance(node, Call))
            described = {"PartitionedFromPattern": "".join(labels), **(attrs or {})}
            return Function(function.params, function.body, attrs=described)

        return outline(expr, keys, as_op, lambda node, region: (node, region.key) in embedded)

    @property
    def is_interior(self) -> bool:
        """True if what it matches belongs to the match, and is not just an operand of it."""
        return False

    @property
    def embeds(self) -> bool:
        """True if a constant that it matches moves into the function."""
        return False

    def where(self, test: Check) -> DFPattern:
        """This pattern, for those of its matches whose last node passes `test`."""
        return _Guarded(self, test)

    def has_attr(self, attrs: Mapping[str, Any]) -> DFPattern:
        return self.where(lambda node: isinstance(node, Call) and _has_attrs(node, attrs))

    def has_type(self, ttype: Type) -> DFPattern:
        return self.where(lambda node: node.checked_type == ttype)

    def has_dtype(self, dtype: str) -> DFPattern:
        return self.where(lambda node: getattr(node.checked_type, "dtype", None) == dtype)

    def has_shape(self, shape: Sequence[int]) -> DFPattern:
        wanted = TensorType(shape).shape
        return self.where(lambda node: getattr(node.checked_type, "shape", None) == wanted)

    def optional(self, option_constructor: Callable[[DFPattern], DFPattern]) -> DFPattern:
        """This pattern, with or without what `option_constructor` puts after it."""
        return option_constructor(self) | self

    def __or__(self, other: DFPattern) -> DFPattern:
        return _Either(self, other)

    def __add__(self, other: DFPattern) -> DFPattern:
        return OpPattern(("add",))(self, other)

    def __sub__(self, other: DFPattern) -> DFPattern:
        return OpPattern(("subtract",))(self, other)

    def __mul__(self, other: DFPattern) -> DFPattern:
        return OpPattern(("multiply",))(self, other)

    def __truediv__(self, other: DFPattern) -> DFPattern:
        return OpPattern(("divide",))(self, other)


@dataclass(frozen=True)
class OpPattern:
    """Operators by name. Call it with a pattern for each operand, or with None for any operands."""

    names: tuple[str, ...]

    def __call__(self, *operands: DFPattern | None) -> DFPattern:
        def is_call(node: Expr) -> bool:
            return isinstance(node, Call) and node.op.label in self.names

        return NodePattern(is_call, None if operands == (None,) else _patterns(operands))

    def __or__(self, other: OpPattern) -> OpPattern:
        return OpPattern(self.names + other.names)


@dataclass(frozen=True, eq=False)
class LeafPattern(DFPattern):
    """An operand of the match that passes `test`."""

    test: Check
    is_fixed: bool = False

    @property
    def embeds(self) -> bool:
        return self.is_fixed

    def _matches(self, node: Expr, bound: Bindings) -> Iterator[Bindings]:
        if self.test(node):
            yield bound


@dataclass(frozen=True, eq=False)
class NodePattern(DFPattern):
    """A node of the match that passes `test`, and whose operands match too, unless None."""

    test: Check
    operands: tuple[DFPattern, ...] | None

    @property
    def is_interior(self) -> bool:
        return True

    def _matches(self, node: Expr, bound: Bindings) -> Iterator[Bindings]:
        if not self.test(node):
            return
        if self.operands is None:
            yield bound
        elif len(self.operands) == len(node.args):
            commutes = isinstance(node, Call) and isinstance(node.op, ops.Add | ops.Multiply)
            for args in (node.args, node.args[::-1])[: 1 + commutes]:
                ways = [bound]
                for pattern, arg in zip(self.operands, args, strict=True):
                    ways = [found for way in ways for found in pattern.matches(arg, way)]
                yield from ways


@dataclass(frozen=True, eq=False)
class _Either(DFPattern):
    first: DFPattern
    second: DFPattern

    def _matches(self, node: Expr, bound: Bindings) -> Iterator[Bindings]:
        yield from self.first.matches(node, bound)
        yield from self.second.matches(node, bound)


@dataclass(frozen=True, eq=False)
class _Guarded(DFPattern):
    pattern: DFPattern
    test: Check

    def _matches(self, node: Expr, bound: Bindings) -> Iterator[Bindings]:
        return (found for found in self.pattern.matches(node, bound) if self.test(node))


def wildcard() -> DFPattern:
    """Any node."""
    return LeafPattern(lambda _: True)


def is_op(op_name: str) -> OpPattern:
    """An operator, by the name that the text form gives it."""
    return OpPattern((op_name,))


def is_var(name: str = "") -> DFPattern:
    return LeafPattern(lambda node: isinstance(node, Var) and name in ("", node.name))


def is_constant() -> DFPattern:
    return LeafPattern(lambda node: isinstance(node, Constant), is_fixed=True)


def is_tuple(fields: Sequence[DFPattern] | None) -> DFPattern:
    operands = None if fields is None else _patterns(fields)
    return NodePattern(lambda node: isinstance(node, Tuple), operands)


def is_tuple_get_item(tuple_value: DFPattern, index: int | None = None) -> DFPattern:
    """A field of a tuple. A batch norm counts as its own field 0, which is all that it computes."""
    item = NodePattern(
        lambda node: isinstance(node, TupleGetItem) and index in (None, node.index), (tuple_value,)
    )
    if index not in (None, 0):
        return item
    return item | tuple_value.where(lambda node: isinstance(getattr(node, "op", 0), ops.BatchNorm))


def _patterns(operands: Sequence[Any]) -> tuple[DFPattern, ...]:
    for operand in operands:
        if not isinstance(operand, DFPattern):
            raise ConfigError(f"{operand!r} is not a pattern; use wildcard() or is_expr(...)")
    return tuple(operands)


def _has_attrs(node: Call, wanted: Mapping[str, Any]) -> bool:
    attrs = node.op.attrs if isinstance(node.op, Function) else node.attrs
    plain = ((k, tuple(v) if isinstance(v, list) else v) for k, v in wanted.items())
    return all(key in attrs and attrs[key] == value for key, value in plain)
