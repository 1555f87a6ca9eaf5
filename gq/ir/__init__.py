"""The graph: types, nodes, functions, and the ways to walk, rewrite and evaluate them."""

from gq.ir.attrs import Attrs, Span
from gq.ir.dims import Dim, Shape, SymbolicDim
from gq.ir.equality import assert_structural_equal, structural_equal, structural_hash
from gq.ir.evaluation import evaluate, trace
from gq.ir.expr import Call, Constant, Expr, Kind, Literal, Op, Operand, Tuple, TupleGetItem, Var
from gq.ir.module import Function, GlobalVar, IRModule, flatten, pack
from gq.ir.traversal import calls, find_users, free_vars, post_order, rebuild, rewrite, substitute
from gq.ir.types import FuncType, TensorType, TupleType, Type, broadcast_shapes, require
