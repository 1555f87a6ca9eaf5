"""Each scalar primitive on each device, at the values where languages disagree."""

import numpy as np
import pytest

from gq import ops
from gq.ir import Constant, Tuple, substitute
from gq.ir.types import DTYPES, INTEGER_DTYPES
from tests.support import assert_matches_reference, random_array, sums_near_ties, var

UNIFORM = [
    ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Maximum, ops.Minimum, ops.Negative,
    ops.Abs, ops.Sqrt, ops.Floor, ops.Ceil, ops.RoundEven, ops.LeftShift, ops.RightShift,
    ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor, ops.Equal, ops.Less, ops.LessEqual, ops.MulAdd,
]  # fmt: skip


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGER_DTYPES:
        limits = np.iinfo(dtype)
        values = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, 8, 31, 32, 64, 100, limits.max]
        return np.array([value for value in values if value >= limits.min], dtype)
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, 0.5, 1.5, 2.5, 127.5, 256, 2**31, 2**63, limits.max]
    with np.errstate(over="ignore"):
        positive = np.array([*map(float, sizes), np.inf], dtype)
    return np.concatenate([positive, -positive, np.array([np.nan], dtype)])


@pytest.mark.parametrize("dtype", sorted(DTYPES))
def test_every_primitive_on_every_pair_of_edge_values(device, dtype):
    first, second = (grid.ravel() for grid in np.meshgrid(*[edge_values(dtype)] * 2))
    a, b = var("a", first.shape, dtype), var("b", first.shape, dtype)
    results = [op()(*(a, b, a)[: op.arity]) for op in UNIFORM if dtype in op.accepts]
    results += [ops.Where()(a < b, b, a), *(a.astype(other) for other in sorted(DTYPES))]
    # One stored parent puts them all in one kernel, which keeps compiling short.
    parent = ops.Where()(a < b, a, a)
    graph = Tuple([*(substitute(result, {a: parent}) for result in results)])
    assert_matches_reference(graph, device, a=first, b=second)


def test_mul_add_rounds_once(device, rng):
    inputs = dict(zip("abc", sums_near_ties(rng), strict=True))
    graph = ops.MulAdd()(*(var(name, x.shape) for name, x in inputs.items()))
    assert_matches_reference(graph, device, **inputs)


def test_functions_have_the_same_bits(device):
    x = np.concatenate([np.linspace(-95, 95, 997, dtype="float32"), edge_values("float32")])
    source = var("x", x.shape) * 1
    forms = [ops.Exp, ops.Erf, ops.Tanh, ops.Sigmoid, ops.Silu, ops.Gelu]
    results = [op(fast)(source) for op in forms for fast in (False, True)]
    results += [op()(source) for op in (ops.Log, ops.HardSwish, ops.RoundAway, ops.Relu)]
    assert_matches_reference(Tuple(results), device, x=x)


@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -127, 127)])
def test_quantize_takes_ties_nan_and_infinity(device, dtype, low, high):
    x = np.concatenate([np.arange(-600, 600, dtype="float32") / 4, edge_values("float32")])
    source, operands = var("x", x.shape), (np.float32(0.5), np.int32(3))
    forms = [{}, {"reciprocal": True}, {"ties_away": True}]
    results = [ops.Quantize(dtype, low, high, **form)(source, *operands) for form in forms]
    assert_matches_reference(Tuple(results), device, x=x)


@pytest.mark.parametrize(("bits", "shifts"), [(0, (0, 12)), (20, (24, 33)), (31, (38, 50))])
def test_requantize_in_each_of_its_lowered_forms(device, rng, bits, shifts):
    sums, residual = var("sums", (9, 37), "int32"), var("residual", (9, 37), "uint8")
    shift = rng.integers(*shifts, 37)
    multiplier = rng.integers(2**bits // 2, 2**bits, 37) | 1
    offset = (1 << shift >> 1) + rng.integers(-(2**bits), 2**bits, 37)
    terms = sums, multiplier, residual, np.minimum(1 << shift >> 1, 2**31 - 1)
    graph = ops.Requantize("int8", -100, 127)(offset, shift, *terms)
    values = random_array(rng, (9, 37), "int32") >> rng.integers(0, 30, (9, 37), "int32")
    assert_matches_reference(graph, device, sums=values)


def test_tables_and_gathers(device, rng):
    table, rows = Constant(random_array(rng, 256, "uint8")), var("rows", (11, 5, 3))
    graph = Tuple(
        [
            ops.Lookup()(var("q", (3, 50), "int8"), table),
            ops.Gather(1)(rows, var("picks", (2, 4), "int64")),
            ops.Take()(rows, var("anywhere", (40,), "int32")),
        ]
    )
    assert_matches_reference(graph, device, picks=rng.integers(-5, 5, (2, 4)))
