import numpy as np
import pytest

import gq
from gq import nn
from gq import transform as T
from gq.dataflow_pattern import (
    DFPatternCallback,
    is_constant,
    is_expr,
    is_op,
    is_tuple_get_item,
    rewrite,
    wildcard,
)
from gq.ir import calls
from gq.op import contrib
from gq.op.annotation import compiler_begin, compiler_end
from gq.ops.regions import BACKENDS
from tests.passes.helpers import apply, batch_norm, conv, counts, image, outputs_of, weights

CONV = is_op("nn.conv2d")(wildcard(), wildcard())
CONV_RELU = is_op("nn.relu")(CONV.optional(lambda x: x + is_constant()))
PARTITION = T.AnnotateTarget("lib"), T.MergeCompilerRegions(), T.PartitionGraph()


@pytest.fixture
def backend(monkeypatch):
    """Registers "lib" for some operators, and returns the list of the functions it compiled."""
    monkeypatch.setitem(BACKENDS, "lib", None)
    compiled = []

    def register(*names, compile=lambda function: function.reference):
        contrib.register_backend("lib", lambda f: compiled.append(f) or compile(f), names)
        return compiled

    return register


def composites(module):
    functions = (call.op for call in calls(module.main.body) if isinstance(call.op, gq.Function))
    return [function.attrs["Composite"] for function in functions]


def regions(module):
    return [counts(f) for f in module.functions.values() if f.attrs.get("Compiler") == "lib"]


def test_earlier_patterns_win_and_a_check_can_refuse():
    graph = nn.relu(conv(nn.relu(weights(4, 1, 1) + conv(image())), strides=2))
    table = [("fused", CONV_RELU), ("alone", CONV)]
    assert composites(apply(graph, T.MergeComposite(table))) == ["fused", "fused"]
    assert composites(apply(graph, T.MergeComposite(table[::-1]))) == ["alone", "alone"]
    table[0] += (lambda relu: relu.args[0].op.name == "add",)
    assert composites(apply(graph, T.MergeComposite(table))) == ["fused", "alone"]


def test_a_match_whose_inside_is_read_elsewhere_stays():
    y = conv(image())
    assert not composites(apply(nn.relu(y) + y, T.MergeComposite([("fused", CONV_RELU)])))


def test_patterns_test_attributes_types_and_sameness():
    x, any_node = image(), wildcard()
    assert CONV.has_attr({"kernel_size": [3, 3], "data_layout": "NCHW"}).match(conv(x))
    assert not CONV.has_attr({"strides": [2, 2]}).match(conv(x))
    assert CONV.has_shape((1, 4, 6, 6)).match(conv(x)) and not CONV.has_dtype("int8").match(conv(x))
    assert (any_node * any_node).match(x * x) and not (any_node * any_node).match(x * -x)
    assert is_tuple_get_item(is_op("nn.batch_norm")(None), 0).match(batch_norm(x))


def test_a_callback_rewrites_until_nothing_matches():
    class DropOnes(DFPatternCallback):
        def __init__(self):
            super().__init__()
            self.x = wildcard()
            self.pattern = self.x * is_expr(gq.const(1.0))

        def callback(self, pre, post, node_map):
            return node_map[self.x][0]

    x = image()
    assert gq.structural_equal(rewrite(DropOnes(), 1 * (x * 2 * 1)), x * 2)


def test_only_supported_operators_are_marked(backend):
    backend("exp")
    marked = apply(gq.tanh(gq.exp(image())), T.AnnotateTarget("lib"))
    names = ["annotation.compiler_begin", "exp", "annotation.compiler_end", "tanh"]
    assert [call.op.name for call in calls(marked.main.body)] == names


@pytest.mark.parametrize(("non_calls", "count"), [(True, 1), (False, 2)])
def test_a_stray_tuple_can_stay_on_the_host(backend, non_calls, count):
    backend("exp", "tanh")
    graph = gq.Tuple([gq.exp(x := image()), gq.tanh(x)])
    assert len(regions(apply(graph, T.AnnotateTarget("lib", non_calls), *PARTITION[1:]))) == count


def test_a_supported_chain_is_one_region_unless_that_makes_a_cycle(backend):
    backend("exp", "add", "negative")
    x = image()
    y = -gq.exp(x)
    assert regions(apply(y + x, *PARTITION)) == [{"exp": 1, "negative": 1, "add": 1}]
    assert len(regions(apply(y + x, PARTITION[0], PARTITION[2]))) == 3
    assert regions(apply(y + gq.tanh(y), *PARTITION)) == [{"exp": 1, "negative": 1}, {"add": 1}]


@pytest.mark.parametrize(("bind", "parameters"), [(True, 2), (False, 3)])
def test_a_region_with_several_outputs_and_mixed_operands(backend, bind, parameters):
    compiled = backend("add", "multiply")
    y = image() + weights(6)
    graph = gq.Tuple([gq.tanh(y), y * image(name="other")])
    result = apply(graph, *PARTITION[:2], T.PartitionGraph(bind_constants=bind))
    (function,) = compiled
    assert len(function.params) == parameters and len(function.ret_type.fields) == 2
    assert counts(result.main) == {"tanh": 1}


def test_later_passes_leave_a_region_alone_and_it_can_be_saved(backend, tmp_path):
    backend("nn.batch_norm")
    partitioned = apply(gq.exp(batch_norm(image())), *PARTITION)
    optimized = apply(partitioned, lambda module: gq.optimize(module)[0], T.DefuseOps())
    assert counts(optimized) == {"nn.batch_norm": 1, "exp": 1}
    for module in (partitioned, gq.build(partitioned, "reference").module):
        gq.save(module, tmp_path / "model.gq")
        gq.ir.assert_structural_equal(gq.load(tmp_path / "model.gq"), module)


def test_a_region_is_compiled_once_for_every_size_and_gets_the_sizes_it_needs(backend, rng):
    compiled = backend("reshape", "exp")
    x = gq.var("x", shape=("batch", 6))
    flat = gq.tanh(gq.transpose(gq.tile(x, (2, 1))))
    engine = gq.build(T.Sequential(PARTITION)(gq.exp(gq.reshape(flat, (-1, 4)))), "reference")
    for batch in (1, 3):
        data = rng.random((batch, 6), np.float32)
        expected = np.exp(np.tanh(np.tile(data, (2, 1)).T).reshape(-1, 4))
        np.testing.assert_allclose(engine(data), expected, rtol=1e-5)
    assert len(compiled) == len(set(compiled))


def test_regions_marked_by_hand_run_even_without_their_backend(caplog):
    x = image()
    y = compiler_end(gq.exp(compiler_begin(x, "lib")) + compiler_begin(weights(6), "lib"), "lib")
    assert regions(apply(y * x, T.PartitionGraph())) == [{"exp": 1, "add": 1}]
    assert "no backend 'lib' is registered" in caplog.text
    inside = gq.exp(compiler_begin(x, "lib"))
    loop = inside + compiler_begin(gq.tanh(compiler_end(inside, "lib")), "lib")
    with pytest.raises(gq.PassError, match="both feeds and reads"):
        T.PartitionGraph()(compiler_end(loop, "lib"))


def test_a_wrong_result_from_a_backend_is_refused(backend):
    backend("exp", compile=lambda function: lambda x: x.astype("float64"))
    with pytest.raises(gq.DeviceError, match=r"'lib' returned a Tensor.*float64"):
        outputs_of(T.Sequential(PARTITION)(gq.exp(image())))


def test_conv_batch_norm_relu_is_one_offloaded_call(backend):
    backend()
    contrib.register_pattern_table("lib", lambda: contrib.epilogue_patterns("lib"))
    graph = nn.relu(batch_norm(conv(image())))
    result = apply(graph, lambda module: contrib.partition_for(module, "lib"))
    (call,) = calls(result.main.body)
    assert composites(gq.IRModule.from_expr(result[call.op])) == ["lib.conv2d_bias_relu"]
