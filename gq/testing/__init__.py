"""Small networks with repeatable weights, and shortcuts for the tests of passes."""

from numpy.testing import assert_allclose

from gq.analysis import list_op_freqs as count_ops
from gq.ir import Expr, Function, IRModule
from gq.passes.hooks import TempOpAttr
from gq.passes.manager import Pass
from gq.passes.standard import InferType
from gq.testing import init, layers, resnet, synthetic
from gq.testing.init import create_workload


def run_opt_pass(expr: Expr | Function, opt_pass: Pass | list[Pass]) -> Expr | Function:
    """An expression or a function after a pass or several, each of which runs at any level."""
    module = IRModule.from_expr(expr)
    for step in opt_pass if isinstance(opt_pass, list) else [opt_pass]:
        module = step(module)
    return module.main if isinstance(expr, Function) else module.main.body


def run_infer_type(expr: Expr | Function) -> Expr | Function:
    return run_opt_pass(expr, InferType())
