import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from gq.ir import dims

N, S = dims.as_dim("n"), dims.as_dim("s")
OPERATIONS = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    dims.minimum: min,
    dims.maximum: max,
}
STEPS = st.tuples(st.sampled_from(list(OPERATIONS)), st.sampled_from([N, S, N * S, 1, 2, 7]))


@settings(max_examples=500)
@given(
    steps=st.lists(st.tuples(STEPS, st.sampled_from([1, 1, 2, 3, N])), max_size=5),
    n=st.integers(1, 20),
    s=st.integers(1, 20),
)
def test_symbolic_arithmetic_agrees_with_integers(steps, n, s):
    sizes = {"n": n, "s": s}
    symbolic, plain = S, s
    for (operation, operand), divisor in steps:
        symbolic = operation(symbolic, operand) // divisor
        plain = OPERATIONS[operation](plain, dims.resolve(operand, sizes))
        plain //= dims.resolve(divisor, sizes)
    assert dims.resolve(symbolic, sizes) == plain


def test_equal_sizes_have_one_form():
    assert (N * S * 768) // (12 * S * N) == 64
    assert (S + 2 - 3) // 1 + 1 == S
    assert (N + 1) * (S + 1) == S * N + S + N + 1
    assert str(2 * N - 1) == "2*n - 1"
