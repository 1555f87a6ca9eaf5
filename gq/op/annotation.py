"""Calls that give their operand unchanged, and tell a pass something."""

from gq import ops
from gq.ir import Expr


def stop_fusion(data: Expr) -> Expr:
    """`data`, stored: no kernel spans it."""
    return ops.StopFusion()(data)


def compiler_begin(data: Expr, compiler: str) -> Expr:
    """`data`, as it enters a region for the backend `compiler`."""
    return ops.CompilerBegin(compiler)(data)


def compiler_end(data: Expr, compiler: str) -> Expr:
    """`data`, as it leaves a region for the backend `compiler`."""
    return ops.CompilerEnd(compiler)(data)
