"""Fusion, layout and lowering keep every bit of random graphs, on each device."""

import numpy as np
import pytest

from gq import ops
from gq.ir import Constant, IRModule, Tuple
from gq.runtime.lowering import lower
from tests.support import assert_matches_reference, random_array, var


def random_graph(rng, length):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    def axis(x):
        return int(rng.integers(x.type.rank))

    def narrow(x):
        return ops.Quantize("int8", -127, 127)(x, np.float32(0.05), np.int32(0))

    def widen(x):
        return x.astype("float32") * np.float32(0.01 if x.dtype == "int8" else 1e-4)

    def partner(x):
        alike = [y for y in values if y.shape == x.shape]
        shape = [pick([1, size]) for size in x.shape]
        return pick([pick(alike), pick(alike), Constant(random_array(rng, shape, "float32"))])

    def conv(x):
        if x.type.rank != 4:
            return x
        size = pick([1, 3])
        weight = random_array(rng, (pick([x.shape[1], 6]), x.shape[1], size, size), "int8")
        return widen(ops.Conv(padding=(size // 2,) * 4)(narrow(x), weight))

    def regroup(x):
        head = x.shape[: axis(x)]
        rest = x.type.size // int(np.prod(head))
        return ops.reshape(x, (*head, 2, -1) if rest % 2 == 0 and len(head) < 4 else (*head, -1))

    def product(x):
        if x.type.rank < 2 or x.shape[-2] > 40:
            return x
        return widen(ops.BatchMatmul()(narrow(x), narrow(x + partner(x))))

    window = ops.Window((2, 2), (1, 1), (1, 1, 0, 0), (1, 1))
    moves = [
        conv,
        conv,
        regroup,
        product,
        lambda x: widen(ops.Dense()(narrow(x), random_array(rng, (4, x.shape[-1]), "int8"))),
        lambda x: ops.Pool("max", window)(x) if x.type.rank == 4 else x,
        lambda x: x + partner(x),
        lambda x: partner(x) * x,
        lambda x: x * ops.Sigmoid(fast=True)(x),
        lambda x: widen(narrow(x)),
        lambda x: x - ops.Mean((axis(x),))(x),
        lambda x: ops.reduce(pick(["sum", "max"]), x, [axis(x), axis(x)], keepdims=True),
        lambda x: ops.Softmax(axis=axis(x))(x),
        lambda x: ops.transpose(x, rng.permutation(x.type.rank)),
        lambda x: ops.slice_axis(x, axis(x), None, None, pick([-1, 2])),
        lambda x: ops.concatenate([x, -(x + partner(x))], axis(x)),
        lambda x: ops.pad(x, rng.integers(0, 2, x.type.rank).tolist(), [0] * x.type.rank, 1),
        lambda x: ops.Gather(axis(x))(x, np.array([0, -1, 0])),
        lambda x: ops.StopFusion()(x),
        lambda x: ops.slice_axis(x, axis(x), -2, None),
    ]
    values = [var("x", (2, 6, 4, 5)), var("y", (2, 6, 4, 5))]
    for _ in range(length):
        result = pick(moves)(pick(values[-3:]))
        values += [result] if result.type.size < 20_000 else []
    return Tuple([values[-1], values[-2], pick(values)])


def random_joins(rng):
    lists, joins = [[var("x", (2, 3, 2), "int32")]], []
    for _ in range(7):
        start = lists[rng.integers(len(lists))]
        part = [*start, *joins][rng.integers(len(start) + len(joins))]
        forms = part, -part, ops.reduce("sum", part, [1], keepdims=True)
        parts = [*start, forms[rng.integers(3)]]
        joins.append(ops.concatenate(parts, 1))
        lists += [parts, joins[-1:]]
    return Tuple([joins[n] for n in rng.permutation(7)[:4]])


@pytest.mark.parametrize("seed", range(4))
def test_random_graph(device, seed):
    assert_matches_reference(random_graph(np.random.default_rng(seed), 14), device)


def test_many_random_graphs_lower_correctly():
    for seed in range(300):
        assert_matches_reference(random_graph(np.random.default_rng(seed), 20), "interpreter")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 60))
def test_more_random_graphs(device, seed):
    assert_matches_reference(random_graph(np.random.default_rng(seed), 20), device)


@pytest.mark.parametrize("seed", range(3))
def test_concatenations_that_share_their_first_parts(device, seed):
    assert_matches_reference(random_joins(np.random.default_rng(seed)), device)


def test_no_concatenation_writes_what_it_reads():
    for seed in range(200):
        graph = random_joins(np.random.default_rng(seed))
        assert_matches_reference(graph, "interpreter")
        for step in lower(IRModule.from_expr(graph).main).steps:
            assert {view.buffer for view in step.reads}.isdisjoint(v.buffer for v in step.outputs)
