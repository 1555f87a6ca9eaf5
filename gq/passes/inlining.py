"""Replacing calls to functions by their bodies."""

import logging
from collections.abc import Callable, Iterator

from gq.errors import UnsupportedError
from gq.ir import Call, Expr, Function, GlobalVar, IRModule, calls, rewrite
from gq.ops.regions import BACKENDS, Offloaded

log = logging.getLogger("gq")


def inline_local(body: Expr, chosen: Callable[[Function], bool]) -> Expr:
    """Dissolve the `chosen` functions that `body` calls directly, and those inside them."""

    def rule(node: Call) -> Expr | None:
        op = node.op
        return op.inline(*node.args) if isinstance(op, Function) and chosen(op) else None

    return rewrite(body, rule)


def inline_marked(module: IRModule) -> IRModule:
    """Substitute the global functions that have the attribute `Inline` and do not recurse."""
    marked = {
        name
        for name, function in module.functions.items()
        if function.attrs.get("Inline") and name not in reachable(module, name)
    }

    def rule(node: Call) -> Expr | None:
        if not isinstance(node.op, GlobalVar) or node.op.name_hint not in marked:
            return None
        callee = module[node.op]
        # An outside backend's function stays whole, as a local one.
        return callee(*node.args) if callee.attrs.get("Compiler") else callee.inline(*node.args)

    functions = {
        name: function.with_body(rewrite(function.body, rule))
        for name, function in module.functions.items()
    }
    called = {callee for function in functions.values() for callee in _callees(function)}
    gone = marked - called - {"main"}
    return IRModule({n: f for n, f in functions.items() if n not in gone}, module.attrs)


def inline_everything(module: IRModule) -> IRModule:
    """A module of `main` alone, with no call to a function that gq would run itself."""
    for name in reachable(module, "main"):
        if name in reachable(module, name):
            raise UnsupportedError(f"function {name!r} calls itself, and gq runs no recursion")

    def rule(node: Call) -> Expr | None:
        callee = module[node.op] if isinstance(node.op, GlobalVar) else node.op
        if not isinstance(callee, Function):
            return None
        compiler = callee.attrs.get("Compiler")
        if compiler in BACKENDS:
            return Offloaded(callee)(*node.args)
        if compiler:
            log.warning("no backend %r is registered, so gq runs its region itself", compiler)
        return callee.inline(*node.args)

    main = module.main.with_body(rewrite(module.main.body, rule))
    return IRModule({"main": main}, module.attrs)


def reachable(module: IRModule, name: str) -> set[str]:
    """The global functions that a call to `name` leads to."""
    found: set[str] = set()
    waiting = [name]
    while waiting:
        new = set(_callees(module[waiting.pop()])) - found
        found |= new
        waiting += new
    return found


def _callees(function: Function) -> Iterator[str]:
    waiting = [function]
    while waiting:
        for node in calls(waiting.pop().body):
            if isinstance(node.op, GlobalVar):
                yield node.op.name_hint
            elif isinstance(node.op, Function):
                waiting.append(node.op)
