"""Tying each call to its line in the text form."""

from gq.ir import Call, Expr, IRModule, rebuild
from gq.ir.attrs import Span
from gq.ir.text import Printer


def annotate_spans(module: IRModule) -> IRModule:
    """Give each call of each global function its line in `module.astext()`."""
    printer = Printer()

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node, Call):
            return Call(node.op, args, node.name, span=Span(printer.line_of[node]))
        return node.with_args(args)

    functions = {}
    for name, function in module.functions.items():
        printer.function(name, function, indent="")
        functions[name] = function.with_body(rebuild(function.body, visit))
    return IRModule(functions, module.attrs)
