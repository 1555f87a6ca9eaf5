"""What tests of every area share."""

import numpy as np

import gq
from gq.ir import IRModule, TensorType, Tuple, Var, calls, evaluate
from gq.ir.sizes import match_sizes
from gq.ops import MatrixOp
from gq.runtime.interpreter import run_program
from gq.runtime.lowering import lower


def var(name, shape, dtype="float32"):
    return Var(name, TensorType(shape, dtype))


def random_array(rng, shape, dtype):
    """Normal floats, or integers over the dtype's whole range."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def run_on(graph, device, inputs, threads=None):
    """The outputs as a list. The device "interpreter" runs the lowered steps in NumPy."""
    main = IRModule.from_expr(graph).main
    if device != "interpreter":
        return list(gq.build(graph, device=device, threads=threads).run(inputs).values())
    arrays = [inputs[param.name] for param in main.params]
    sizes = match_sizes(main.input_types, [array.shape for array in arrays])
    return run_program(lower(main, sizes), arrays)


def assert_same_bits(actual, expected):
    """Equal to the bit, signs of zero included; any NaN equals any other."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def assert_matches_reference(graph, device, **inputs):
    """Bit for bit, unless the graph has a float matrix layer. Inputs left out are random."""
    main = IRModule.from_expr(graph).main
    rng = np.random.default_rng(0)
    for param in main.params:
        if param.name not in inputs:
            inputs[param.name] = np.asarray(random_array(rng, param.shape, param.dtype))
    sizes = match_sizes(main.input_types, [inputs[param.name].shape for param in main.params])
    expected = evaluate(Tuple(main.outputs), {p: inputs[p.name] for p in main.params}, sizes)
    rounds = any(isinstance(call.op, MatrixOp) and call.type.is_float for call in calls(main.body))
    for actual, wanted in zip(run_on(graph, device, inputs), expected, strict=True):
        if rounds and wanted.dtype.kind == "f":
            tolerance = 200 * np.finfo(wanted.dtype).eps * np.abs(wanted).max(initial=0)
            np.testing.assert_allclose(actual, wanted, atol=tolerance, strict=True)
        else:
            assert_same_bits(actual, wanted)


def sums_near_ties(rng):
    """float32 `a`, `b`, `c` whose `a * b + c` is a hair off a tie, which float64 would hide."""
    steps = rng.integers(1, 9, 64) * 2.0**-23
    c = 1 + rng.integers(0, 2**23, 64) * 2.0**-23
    scale = rng.choice([1, -1, 2.0**-126, 2.0**90], 64)
    a, b = (1 + steps) * 2.0**-24 * rng.choice([1, -1], 64), (1 - steps) * scale
    return np.float32([a, b, c * scale])
