"""What users attach to operators by name, for passes to look up."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from gq.ir import Call, Expr, rebuild, require
from gq.ir.types import compatible

_REGISTERED: dict[tuple[str, str], Any] = {}
_TEMPORARY: ContextVar[Mapping[tuple[str, str], Any]] = ContextVar(
    "temporary_op_attrs", default=MappingProxyType({})
)


def register_op_attr(op_name: str, attr_key: str, value: Any = None, level: int = 10) -> Any:
    """Attach `value` to an operator, or decorate it. The last one wins, whatever its `level`."""

    def register(value: Any) -> Any:
        _REGISTERED[op_name, attr_key] = value
        return value

    return register if value is None else register(value)


@contextmanager
def TempOpAttr(op_name: str, attr_key: str, attr_value: Any) -> Iterator[None]:
    """Attach a value to an operator for one `with` block, in this thread alone."""
    token = _TEMPORARY.set({**_TEMPORARY.get(), (op_name, attr_key): attr_value})
    try:
        yield
    finally:
        _TEMPORARY.reset(token)


def op_attr(op_name: str, attr_key: str) -> Any:
    """The attached value, or None."""
    return _TEMPORARY.get().get((op_name, attr_key), _REGISTERED.get((op_name, attr_key)))


def legalize(body: Expr, attr_key: str) -> Expr:
    """Replace each call, once, by what `hook(attrs, inputs, types)` returns for it, unless None."""

    def visit(node: Expr, args: list[Expr]) -> Expr:
        node = node.with_args(args)
        hook: Callable[..., Expr | None] | None = None
        if not isinstance(node, Call) or not (hook := op_attr(node.op.label, attr_key)):
            return node
        result = hook(node.attrs, args, [x.checked_type for x in (*args, node)])
        return node if result is None else checked_replacement(node, result)

    return rebuild(body, visit)


def checked_replacement(node: Expr, result: Expr) -> Expr:
    """`result`, which a user's hook made to stand for `node`, under the node's name."""
    fits = isinstance(result, Expr) and compatible(result.checked_type, node.checked_type)
    require(fits, f"a hook turned {node!r} into {result!r}")
    return result.named(result.name or node.name) if isinstance(result, Call) else result
