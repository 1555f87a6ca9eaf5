"""Functions, and the modules that hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from gq.errors import GraphError
from gq.ir.evaluation import evaluate
from gq.ir.expr import Expr, Op, Tuple, Var
from gq.ir.sizes import match_sizes
from gq.ir.text import astext
from gq.ir.traversal import free_vars, substitute
from gq.ir.types import FuncType, TensorType, TupleType, Type, compatible, require


class Function(Op):
    """A graph with named inputs and outputs. It is also an operator, so a graph can call it."""

    params: tuple[Var, ...]
    body: Expr
    attrs: Mapping[str, Any]
    output_names: tuple[str, ...]
    type_params = ()

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        params: Sequence[Var],
        body: Expr,
        ret_type: Type | None = None,
        type_params: Sequence[object] | None = (),
        attrs: Mapping[str, Any] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        result = body.checked_type
        require(compatible(ret_type or result, result), f"the body is a {result}, not a {ret_type}")
        require(not type_params, "a function cannot have type parameters")
        declared = set(params)
        unbound = [var.name for var in free_vars(body) if var not in declared]
        require(not unbound, f"the function reads {unbound}, which are not its parameters")
        count = _count_tensors(result)
        if output_names is None:
            output_names = ["output"] if count == 1 else [f"output_{i}" for i in range(count)]
        require(len(set(output_names)) == count, f"{count} outputs need as many distinct names")
        vars(self).update(
            params=tuple(params),
            body=body,
            attrs=MappingProxyType(dict(attrs or {})),
            output_names=tuple(output_names),
        )

    @property
    def label(self) -> str:
        return "fn"

    @property
    def ret_type(self) -> Type:
        return self.body.checked_type

    @property
    def checked_type(self) -> FuncType:
        return FuncType([param.checked_type for param in self.params], self.ret_type)

    @property
    def input_types(self) -> dict[str, TensorType]:
        repeated = [name for name, n in Counter(p.name for p in self.params).items() if n > 1]
        require(not repeated, f"inputs need distinct names, but {repeated} repeat")
        return {param.name: param.type for param in self.params}

    @property
    def outputs(self) -> list[Expr]:
        """The tensors of the result, in the order of `output_names`."""
        return flatten(self.body)

    def with_body(self, body: Expr, params: Sequence[Var] | None = None) -> Function:
        if body is self.body and params is None:
            return self
        params = self.params if params is None else params
        return Function(params, body, attrs=self.attrs, output_names=self.output_names)

    def with_attr(self, key: str | Mapping[str, Any], value: object = None) -> Function:
        attrs = {**self.attrs, **({key: value} if isinstance(key, str) else key)}
        return Function(self.params, self.body, attrs=attrs, output_names=self.output_names)

    def inline(self, *args: Expr) -> Expr:
        """The body, over `args` in place of the parameters."""
        return substitute(self.body, dict(zip(self.params, args, strict=True)))

    def infer(self, *args: Type) -> Type:
        expected = TupleType(tuple(param.checked_type for param in self.params))
        require(compatible(expected, TupleType(args)), f"it takes {expected}")
        return self.ret_type

    def reference(self, *args: Any) -> Any:
        given = dict(zip(self.params, args, strict=True))
        tensors = [param for param in given if isinstance(param.checked_type, TensorType)]
        declared = {f"{index}": param.type for index, param in enumerate(tensors)}
        return evaluate(self.body, given, match_sizes(declared, [given[p].shape for p in tensors]))

    def astext(self, show_meta_data: bool = False) -> str:
        return astext({"main": self}, show_meta_data)

    def __str__(self) -> str:
        return self.astext()

    def __repr__(self) -> str:
        return f"<Function({', '.join(p.name for p in self.params)}) -> {self.ret_type}>"


class GlobalVar(Op):
    """A call to the module's function of this name.

    It gets `ret_type` when a function is stored under it, so only recursion needs that up front.
    """

    name_hint: str
    ret_type: Type | None
    foldable = False

    def __init__(self, name_hint: str, ret_type: Type | None = None) -> None:
        vars(self).update(name_hint=name_hint, ret_type=ret_type)

    @property
    def label(self) -> str:
        return f"@{self.name_hint}"

    def infer(self, *args: Type) -> Type:
        if self.ret_type is None:
            raise GraphError("store its function in a module first, or give it a ret_type")
        return self.ret_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GlobalVar) and other.name_hint == self.name_hint

    def __hash__(self) -> int:
        return hash(self.name_hint)

    def __repr__(self) -> str:
        return self.label


class IRModule:
    """A model: functions by name, of which `main` is the entry, and JSON-like `attrs`."""

    def __init__(
        self,
        functions: Mapping[Any, Function] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.functions: dict[str, Function] = {}
        for key, function in (functions or {}).items():
            self[key] = function
        self.attrs: Mapping[str, Any] = MappingProxyType(dict(attrs or {}))

    @classmethod
    def from_expr(cls, graph: Expr | Function | IRModule) -> IRModule:
        """A module whose `main` is `graph`; free variables become its inputs."""
        if isinstance(graph, IRModule):
            return graph
        if isinstance(graph, Expr):
            graph = Function(free_vars(graph), graph)
        if not isinstance(graph, Function):
            raise GraphError(f"expected a model, not {type(graph).__name__}; see gq.load")
        return cls({"main": graph})

    @property
    def main(self) -> Function:
        return self["main"]

    def with_main(self, main: Function) -> IRModule:
        return IRModule({**self.functions, "main": main}, self.attrs)

    def with_attrs(self, **attrs: object) -> IRModule:
        return IRModule(self.functions, {**self.attrs, **attrs})

    def get_global_var(self, name: str) -> GlobalVar:
        return GlobalVar(name, self[name].ret_type)

    def get_global_vars(self) -> list[GlobalVar]:
        return [self.get_global_var(name) for name in self.functions]

    def astext(self, show_meta_data: bool = False) -> str:
        """The module as text; `show_meta_data` appends the values of its constants."""
        return astext(self.functions, show_meta_data)

    def show(self) -> None:
        print(self.astext())

    def __str__(self) -> str:
        return self.astext()

    def __getitem__(self, key: str | GlobalVar) -> Function:
        name = key if isinstance(key, str) else key.name_hint
        require(name in self.functions, f"the module has no function {name!r}")
        return self.functions[name]

    def __setitem__(self, key: str | GlobalVar, function: Function) -> None:
        require(isinstance(function, Function), f"a module holds functions, not {function!r}")
        if isinstance(key, GlobalVar) and key.ret_type is None:
            vars(key).update(ret_type=function.ret_type)
        self.functions[key if isinstance(key, str) else key.name_hint] = function

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)


def flatten(value: Expr) -> list[Expr]:
    """The tensors in a value, which may be a nested tuple."""
    if isinstance(value.checked_type, TensorType):
        return [value]
    return [tensor for field in value for tensor in flatten(field)]


def pack(tensors: Sequence[Expr]) -> Expr:
    """One tensor as it is, several as a tuple."""
    return tensors[0] if len(tensors) == 1 else Tuple(tensors)


def _count_tensors(type: Type) -> int:
    return 1 if isinstance(type, TensorType) else sum(map(_count_tensors, type.fields))
