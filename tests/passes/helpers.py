"""What the tests of passes share."""

import numpy as np

import gq
from gq.ir import flatten
from tests.support import random_array, run_on

counts = gq.analysis.list_op_freqs


def weights(*shape, seed=0):
    return gq.const(np.random.default_rng([seed, *shape]).uniform(-1, 1, shape))


def image(channels=4, name="x"):
    return gq.var(name, shape=(1, channels, 6, 6))


def conv(x, channels=4, seed=0, **options):
    inputs = x.shape[1] // options.get("groups", 1)
    return gq.nn.conv2d(x, weights(channels, inputs, 3, 3, seed=seed), padding=1, **options)


def batch_norm(x, axis=1):
    gamma, beta, mean, spread = (weights(x.shape[axis], seed=seed) for seed in range(4))
    return gq.nn.batch_norm(x, gamma, beta, mean, gq.const(spread.data + 1.5), axis)[0]


def outputs_of(module, named_size=2):
    rng = np.random.default_rng(1)
    inputs = {
        name: random_array(rng, [n if isinstance(n, int) else named_size for n in t.shape], t.dtype)
        for name, t in module.main.input_types.items()
    }
    return run_on(module, "reference", inputs)


def assert_same_outputs(before, after, tolerance=1e-5):
    assert [x.type for x in flatten(after.main.body)] == [x.type for x in flatten(before.main.body)]
    for actual, expected in zip(outputs_of(after), outputs_of(before), strict=True):
        reach = tolerance * max(np.abs(expected).max(), 1) if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, expected, rtol=0, atol=reach, strict=True)


def apply(graph, *passes, tolerance=1e-5):
    """The module after `passes`, which must keep its outputs and leave their input as it was."""
    module = result = gq.IRModule.from_expr(graph)
    text = module.astext(show_meta_data=True)
    for step in passes:
        result = step(result)
    assert module.astext(show_meta_data=True) == text
    assert_same_outputs(module, result, tolerance)
    return result
