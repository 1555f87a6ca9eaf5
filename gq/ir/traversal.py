"""Walking and rebuilding graphs. Nothing here recurses, so depth is no limit."""

from collections.abc import Callable, Container, Iterable, Mapping

from gq.errors import GraphError
from gq.ir.expr import Call, Expr, Var
from gq.ir.types import compatible

Rule = Callable[[Call], Expr | None]
_MAX_REWRITES_OF_A_NODE = 1000


def post_order(*roots: Expr, stop: Container[Expr] = ()) -> list[Expr]:
    """Every node once, operands first and from the left. Nodes in `stop` count as leaves."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, operands_done = stack.pop()
        if operands_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in stop:
                stack.extend((arg, False) for arg in reversed(node.args) if arg not in seen)
    return order


def calls(root: Expr) -> list[Call]:
    return [node for node in post_order(root) if isinstance(node, Call)]


def free_vars(root: Expr) -> list[Var]:
    """The variables under `root`, in order of first use."""
    return [node for node in post_order(root) if isinstance(node, Var)]


def find_users(order: Iterable[Expr]) -> dict[Expr, list[Expr]]:
    """The distinct readers of each node of a post-order."""
    users: dict[Expr, list[Expr]] = {}
    for node in order:
        users[node] = []
        for arg in dict.fromkeys(node.args):
            if arg in users:
                users[arg].append(node)
    return users


def rebuild(root: Expr, visit: Callable[[Expr, list[Expr]], Expr]) -> Expr:
    """Replace each node by `visit(original node, its new operands)`."""
    new: dict[Expr, Expr] = {}
    for node in post_order(root):
        new[node] = visit(node, [new[arg] for arg in node.args])
    return new[root]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    new = dict(replacements)
    for node in post_order(root, stop=replacements):
        if node not in new:
            new[node] = node.with_args([new[arg] for arg in node.args])
    return new[root]


def rewrite(root: Expr, *rules: Rule) -> Expr:
    """Apply `rules` bottom-up, to their own results too, until none matches.

    A rule returns a node of the same type, or None. New calls inherit the replaced call's name.
    """
    settled: dict[Expr, Expr] = {}
    replaced_by: dict[Expr, Expr] = {}
    stack = [(root, "", 0)]
    while stack:
        node, name, depth = stack[-1]
        if node in replaced_by:
            settled[node] = settled[replaced_by.pop(node)]
        if node in settled:
            stack.pop()
            continue
        if waiting := [arg for arg in reversed(node.args) if arg not in settled]:
            stack.extend((arg, name, depth) for arg in waiting)
            continue
        current = node.with_args([settled[arg] for arg in node.args])
        replacement = None
        if isinstance(node, Call) and isinstance(current, Call):
            current = current.named(current.name or name)
            replacement = _apply(rules, current)
        if replacement is None:
            settled[node] = settled[current] = current
            continue
        if depth > _MAX_REWRITES_OF_A_NODE or replacement is node:
            raise GraphError(f"rewriting {current!r} never settles")
        replaced_by[node] = replacement
        stack.append((replacement, current.name, depth + 1))
    return settled[root]


def _apply(rules: Iterable[Rule], node: Call) -> Expr | None:
    for rule in rules:
        result = rule(node)
        if result is not None and result is not node:
            if not compatible(result.checked_type, node.checked_type):
                rule_name = getattr(rule, "__name__", rule)
                raise GraphError(f"{rule_name} turned {node!r} into {result.checked_type}")
            return result
    return None
