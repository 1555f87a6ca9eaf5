import numpy as np
import pytest

import gq
from gq import ops
from gq.ir import Call, Function, IRModule, Tuple, calls, evaluate, post_order, rewrite
from tests.support import var


def test_an_ill_typed_call_names_the_operator_and_the_shapes():
    with pytest.raises(
        gq.GraphError, match=r"nn.conv2d.*\(n, 3, 8, 8\).*\(4, 5, 3, 3\).*5 channels"
    ):
        ops.Conv()(var("x", ("n", 3, 8, 8)), var("w", (4, 5, 3, 3)))


def test_a_python_number_takes_the_dtype_of_the_tensor_or_is_refused():
    assert (var("x", (2,), "int8") + 3).dtype == "int8"
    for number in (0.5, 200):
        with pytest.raises(gq.GraphError, match="not a value of int8"):
            var("x", (2,), "int8") * number


def test_nodes_cannot_be_changed():
    node = var("x", (2,)) + np.ones(2, "float32")
    with pytest.raises(AttributeError):
        node.name = "other"
    with pytest.raises(ValueError, match="read-only"):
        node.args[1].data[0] = 2


def test_post_order_visits_a_shared_node_once_and_from_the_left():
    x, y = var("x", ()), var("y", ())
    shared = x * y
    total = shared + shared
    assert post_order(Tuple([total, x]))[:-1] == [x, y, shared, total]


def test_rewriting_settles_and_passes_names_on():
    x = var("x", (3,))
    expanded = rewrite(ops.Silu()(x).named("act"), lambda node: node.op.expand(*node.args))
    assert all(
        isinstance(call.op, ops.Primitive) and call.name == "act" for call in calls(expanded)
    )


def test_a_faulty_rule_is_reported():
    x = var("x", (3,))
    with pytest.raises(gq.GraphError, match="never settles"):
        rewrite(x + 1, lambda node: Call(node.op, node.args[::-1]))
    with pytest.raises(gq.GraphError, match="turned"):
        rewrite(x + 1, lambda node: x.astype("int8"))


def test_a_function_must_declare_what_it_reads():
    with pytest.raises(gq.GraphError, match="'y'"):
        Function([x := var("x", ())], x + var("y", ()))


def test_text_quotes_unusual_names():
    x = var('a "b"\n', ("n", 2))
    assert IRModule.from_expr(ops.Relu()(x * 2).named("act")).astext().splitlines() == [
        r'def @main(%"a \"b\"\n": Tensor[(n, 2), float32]) -> Tensor[(n, 2), float32] {',
        r'  %0 = multiply(%"a \"b\"\n", 2.0f) /* ty=Tensor[(n, 2), float32] */;',
        '  %1 = nn.relu(%0) /* ty=Tensor[(n, 2), float32] "act" */;',
        "  %1",
        "}",
    ]


def test_evaluation_can_start_from_any_node():
    middle = var("x", ()) + 1
    assert evaluate(middle * 2, {middle: np.float32(4)}) == 8
