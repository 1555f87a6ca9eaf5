import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gq import ops
from gq.ir import Constant, TensorType, Var, calls, evaluate
from gq.ops.zero_points import centred_product, split_product

DTYPES = st.sampled_from(["int8", "uint8", "int16", "uint16"])
# An operator, its operands' shapes, and the shapes that their zero points may have.
LAYERS = [
    (ops.Conv((2, 1), (1, 0, 2, 1)), (2, 3, 5, 4), (4, 3, 3, 2), [(3, 1, 1)], [(4, 1, 1, 1)]),
    (ops.Conv(padding=(1,) * 4, groups=2), (1, 4, 4, 4), (6, 2, 3, 3), [(4, 1, 1)], [(6, 1, 1, 1)]),
    (ops.Conv((1,), (1, 1), (2,), 3), (1, 3, 7), (3, 1, 3), [(3, 1)], [(3, 1, 1)]),
    (ops.Dense(), (2, 3, 5), (4, 5), [(5,), (2, 3, 1)], [(4, 1)]),
    (ops.BatchMatmul(), (2, 3, 5), (2, 4, 5), [(5,), (2, 3, 1)], [(4, 1), (2, 4, 1)]),
]


def random_integers(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@settings(max_examples=150)
@given(st.sampled_from(LAYERS), DTYPES, DTYPES, st.data())
def test_it_equals_the_product_of_centred_operands(layer, x_dtype, w_dtype, data):
    op, x_shape, w_shape, *zero_shapes = layer
    rng = np.random.default_rng(0)
    shapes = [x_shape, w_shape, *(data.draw(st.sampled_from([(), *s])) for s in zero_shapes)]
    arrays = list(map(random_integers, [rng] * 4, shapes, [x_dtype, w_dtype] * 2))
    nodes = [
        Constant(a)
        if i and data.draw(st.booleans())
        else Var(f"v{i}", TensorType(a.shape, a.dtype))
        for i, a in enumerate(arrays)
    ]
    result = centred_product(op, *nodes)
    x, w, x_zero, w_zero = (array.astype(np.int64) for array in arrays)
    expected = op.reference(x - x_zero, w - w_zero).astype(np.int32)
    np.testing.assert_array_equal(evaluate(result, dict(zip(nodes, arrays, strict=True))), expected)
    for layer in (call for call in calls(result) if isinstance(call.op, ops.MatrixOp)):
        assert layer.args[0].type.itemsize == 1 and layer.args[1].dtype == "int8"


def test_weights_that_fit_int8_once_centred_need_one_kernel_and_a_constant(rng):
    x = Var("x", TensorType(["batch", 3, 8, 8], "uint8"))
    weight = Constant(random_integers(rng, (4, 3, 3, 3), "uint8"))
    zeros = Constant(np.int32(7)), Constant(np.int32(128))
    sums, offset = split_product(ops.Conv(padding=(1,) * 4), x, weight, *zeros)
    assert calls(sums) == [sums] and isinstance(offset, Constant)
