import numpy as np
import pytest

import gq
from bench.deep_graph import STAGES, deep_graph
from gq import nn
from gq.contrib.graph_executor import GraphModule
from gq.ir import post_order
from gq.testing import create_workload, synthetic


def test_free_vars_come_in_order_of_first_use():
    a, b, c = (gq.var(name, "float32") for name in "abc")
    assert gq.analysis.free_vars(c * a + b * c) == [c, a, b]
    assert gq.analysis.free_vars(gq.Function([a], a)) == []


def test_structural_equal_ignores_names_but_not_sharing_values_or_attributes():
    def function(name, build):
        return gq.Function([x := gq.var(name, shape=(2,))], build(x))

    builds = [
        lambda x: (y := gq.exp(x)) + y,
        lambda x: gq.exp(x) + gq.exp(x),
        lambda x: x + 1,
        lambda x: x + 2,
        lambda x: gq.clip(x, 0, 1),
        lambda x: gq.clip(x, 0, 2),
        lambda x: function("inner", gq.exp)(x),
        lambda x: function("inner", gq.tanh)(x),
        lambda x: gq.TupleGetItem(gq.Tuple([x, x]), 0),
        lambda x: gq.TupleGetItem(gq.Tuple([x, x]), 1),
    ]
    for first in builds:
        assert len({gq.ir.structural_hash(function(name, first)) for name in "xy"}) == 1
        for second in builds:
            assert gq.structural_equal(function("x", first), function("y", second)) == (
                first is second
            )
    x, y = gq.var("x", "int8"), gq.var("y", "int8")
    assert not gq.structural_equal(-x, -y) and gq.structural_equal(-x, -y, map_free_vars=True)
    assert not gq.structural_equal(gq.Function([x, y], x - y), gq.Function([y, x], x - y))


def test_show_prints_the_text(capsys):
    module, _ = synthetic.get_workload()
    module.show()
    assert capsys.readouterr().out == module.astext() + "\n" and "nn.batch_norm(" in str(module)


def test_create_workload_repeats_and_follows_the_names():
    (module, params), (_, again) = synthetic.get_workload(), synthetic.get_workload()
    assert list(module.main.input_types) == ["data", *params]
    assert all(np.array_equal(params[name], again[name]) for name in params)
    assert 0.8 < abs(params["conv_weight"].numpy()).max() / (6 / (27 + 27)) ** 0.5 <= 1
    assert params["batch_norm_moving_var"].all() and not params["batch_norm_beta"].any()
    with pytest.raises(gq.ConfigError, match="'x' has no default value"):
        create_workload(nn.relu(gq.var("x", shape=(1,))))


def test_parameters_survive_as_bytes():
    params = {"matrix": np.arange(6.0).reshape(2, 3).T, "scalar": np.int8(3)}
    loaded = gq.load_param_dict(gq.save_param_dict(params))
    for name, value in params.items():
        np.testing.assert_array_equal(loaded[name].numpy(), value, strict=True)
    with pytest.raises(gq.FormatError, match="not from gq"):
        gq.load_param_dict(b"something else")


def test_attributes_make_the_call_again():
    x = gq.var("x", shape=(1, 4, 6, 6))
    for build, call in [
        (nn.conv2d, nn.conv2d(x, gq.var("w"), 2, 1, channels=2, kernel_size=3, groups=2)),
        (nn.conv2d_transpose, nn.conv2d_transpose(x, gq.var("w"), 2, channels=2, kernel_size=3)),
        (nn.dense, nn.dense(x, gq.var("w"), 3)),
        (nn.avg_pool2d, nn.avg_pool2d(x, 3, padding=1, layout="NHWC", count_include_pad=True)),
        (nn.softmax, nn.softmax(x, 1)),
        (gq.mean, gq.mean(x, 1, keepdims=True)),
        (gq.clip, gq.clip(x, 0, 6)),
    ]:
        assert call.op.name.endswith(build.__name__)
        assert gq.structural_equal(build(*call.args, **call.attrs), call)


def test_an_operand_must_be_a_node_an_array_or_a_number():
    with pytest.raises(gq.GraphError, match="None is not a node"):
        nn.relu(None)
    assert (gq.var("x", "int32") + gq.const(2)).args[1].data.numpy() == 2


def test_a_workload_may_have_several_inputs_named_data():
    a, b = (gq.var("data", shape=(1, 2)) for _ in range(2))
    module, params = create_workload(nn.dense(a * b, gq.var("weight"), 3))
    assert (list(module.main.input_types), list(params)) == (
        ["data", "data_1", "weight"],
        ["weight"],
    )


@pytest.mark.parametrize("mode", ["global_scale", "kl_divergence", "percentile"])
def test_the_synthetic_network_quantizes_in_every_mode(rng, mode):
    module, params = synthetic.get_workload()
    dataset = [{"data": rng.random((1, 3, 24, 12), np.float32)} for _ in range(3)]
    with gq.qconfig(preset="relay", calibrate_mode=mode, skip_conv_layers=[]):
        int8 = gq.quantize(module, params, dataset)
    expected = gq.create_executor(mod=module, params=params).evaluate()(**dataset[0])
    actual = gq.create_executor(mod=int8).evaluate()(**dataset[0])
    assert "int8" in int8.astext() and abs(actual - expected).max() < 0.15


@pytest.mark.parametrize("options", [{}, {"preset": "relay", "weight_scale": "max"}])
def test_a_built_simulation_equals_the_built_integer_model(rng, options):
    x = gq.var("data", shape=(4, 16))
    module, params = create_workload(nn.dense(x, gq.var("weight"), 5))
    data = rng.normal(size=(4, 16)).astype(np.float32)
    configs = (
        gq.qconfig(do_simulation=on, skip_dense_layer=False, **options) for on in (False, True)
    )
    engines = (gq.build(gq.quantize(module, params, data, c), "reference") for c in configs)
    np.testing.assert_array_equal(*(engine(data) for engine in engines))


def test_the_resnet_has_the_well_known_cost():
    network = gq.testing.resnet.get_net(1, 1000, num_layers=18)
    assert gq.analysis.get_total_mac_number(network) == 1_814_073_344


def test_an_executor_evaluates_values_and_nested_tuples():
    x = gq.var("x", "int32")
    executor = gq.create_executor("graph", device="reference")
    assert executor.evaluate(gq.const(2) * 3).numpy() == 6
    assert executor.evaluate(x + 1, binds={x: gq.const(4)}) == 5
    nested = executor.evaluate(gq.Function([x], gq.Tuple([x, gq.Tuple([-x, x * x])])))
    assert nested(np.int32(3)) == nested(x=gq.nd.array(np.int32(3))) == [3, [-3, 9]]
    with pytest.raises(gq.InputError, match="both by position and by name"):
        nested(1, x=1)


def test_a_built_and_a_reloaded_model_give_the_executors_output(rng, tmp_path):
    x = gq.var("data", shape=(1, 4, 5, 5))
    for index in range(3):
        x = nn.relu(gq.testing.layers.conv2d(x, name=f"c{index}", channels=4, kernel_size=1))
    module, params = create_workload(x)
    text, data = module.astext(), rng.random((1, 4, 5, 5), np.float32)
    library = gq.build(module, target="llvm -mcpu=core-avx2", params=params)
    runner = GraphModule(library["default"](gq.cpu()))
    runner.set_input("data", gq.nd.array(data), **params)
    runner.run()
    expected = gq.create_executor(mod=module).evaluate()(data, **params)
    np.testing.assert_allclose(runner.get_output(0).numpy(), expected, atol=1e-6)
    gq.save(library.module, tmp_path / "model.gq")
    assert (gq.build(gq.load(tmp_path / "model.gq"), "cpu")(data) == runner.get_output(0)).all()
    assert library.get_source() and len(library.tasks()) < 3 and module.astext() == text


def test_clip_bounds_survive_export_with_an_unknown_batch(tmp_path):
    x = gq.var("x", shape=(gq.Any(), 3))
    gq.export(
        gq.IRModule.from_expr(gq.clip(gq.clip(x, -np.inf, 6), -1, np.inf)), tmp_path / "m.onnx"
    )
    result = gq.build(gq.load(tmp_path / "m.onnx"), "reference")(np.float32([[-9, 2, 9]] * 2))
    assert result.tolist() == [[-1, 2, 6]] * 2


def test_a_graph_10000_nodes_deep_goes_through_everything():
    module = deep_graph(10_000)
    assert len(post_order(module.main.body)) > 10_000
    for stage in STAGES.values():
        module = stage(module)
    assert "int8" in module.astext()
