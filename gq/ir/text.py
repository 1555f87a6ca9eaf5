"""The text form of a graph: one line for each call."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gq.ir.expr import Call, Constant, Expr, Op, Tuple, TupleGetItem
from gq.ir.traversal import post_order

if TYPE_CHECKING:
    from gq.ir.module import Function


def astext(functions: Mapping[str, Function], show_meta_data: bool = False) -> str:
    printer = Printer()
    for name, function in functions.items():
        printer.function(f"def @{_quote(name)}", function, indent="")
    if show_meta_data:
        arrays = (np.asarray(node.data) for node in printer.constants)
        printer.lines += [f"meta[{index}] = {array!r}" for index, array in enumerate(arrays)]
    return "\n".join(printer.lines)


class Printer:
    """Collects `lines`, and the line (from 1) on which each node stands."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.line_of: dict[Expr, int] = {}
        self.constants: dict[Constant, int] = {}
        self._numbers = itertools.count()

    def function(self, heading: str, function: Function, indent: str) -> None:
        names: dict[Expr, str] = {param: f"%{_quote(param.name)}" for param in function.params}
        signature = [f"{names[param]}: {param.checked_type}" for param in function.params]
        signature += [f"{key}={_attribute(value)}" for key, value in function.attrs.items()]
        self.lines.append(f"{indent}{heading}({', '.join(signature)}) -> {function.ret_type} {{")
        for node in post_order(function.body):
            if isinstance(node, Constant):
                names[node] = self._constant(node)
            elif node not in names:
                value = self._value(node, [names[arg] for arg in node.args], indent + "  ")
                names[node] = f"%{next(self._numbers)}"
                source = f" {json.dumps(node.name, ensure_ascii=False)}" if node.name else ""
                self.lines.append(
                    f"{indent}  {names[node]} = {value} /* ty={node.checked_type}{source} */;"
                )
                self.line_of[node] = len(self.lines)
        self.lines += [f"{indent}  {names[function.body]}", f"{indent}}}"]

    def _constant(self, node: Constant) -> str:
        if node.data.ndim == 0:
            return f"{node.data[()]!s}f" if node.dtype == "float32" else f"{node.data[()]!s}"
        return f"meta[{self.constants.setdefault(node, len(self.constants))}]"

    def _value(self, node: Expr, args: list[str], indent: str) -> str:
        if isinstance(node, TupleGetItem):
            return f"{args[0]}.{node.index}"
        if isinstance(node, Tuple):
            return f"({', '.join(args)})"
        assert isinstance(node, Call)
        callee: Any = node.op
        if hasattr(callee, "body"):
            name = f"%{next(self._numbers)}"
            self.function(f"{name} = fn ", callee, indent)
            return f"{name}({', '.join(args)})"
        return f"{callee.label}({', '.join(args + _attributes(callee))})"


def _attributes(op: Op) -> list[str]:
    return [
        f"{field.name}={_attribute(getattr(op, field.name))}"
        for field in dataclasses.fields(op)
        if field.repr and getattr(op, field.name) != field.default
    ]


def _attribute(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_attribute, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else str(value)


def _quote(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name) else json.dumps(name, ensure_ascii=False)
