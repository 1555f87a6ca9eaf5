"""The graphs that Relay's own tests quantize, under `preset="relay"`."""

import numpy as np
import pytest

import gq
from gq import ops
from gq.ir import Constant, calls
from gq.quantization import annotate, calibrate
from tests.quantization.networks import find, layers, normal, run, worst_sqnr
from tests.support import assert_same_bits

SHAPE = (1, 16, 8, 8)
WEIGHT = np.random.default_rng(1).uniform(-0.2, 0.2, (16, 16, 3, 3)).astype(np.float32)


def conv(x):
    return gq.nn.conv2d(x, gq.const(WEIGHT), padding=1)


def conv_relu(x=None):
    return gq.nn.relu(conv(x or gq.var("x", shape=SHAPE)))


def gate():
    return gq.sigmoid(gq.var("g", shape=(1, 16, 1, 1)))


def quantize(graph, dataset=None, **options):
    with gq.qconfig(preset="relay", **{"skip_conv_layers": [], **options}):
        return gq.quantize(graph, dataset=dataset)


def inputs_of(rng, model):
    return {param.name: normal(rng, *param.shape) for param in model.main.params}


def listing(model):
    """Each call as its operator, its dtype and its scalar constants."""
    return [
        (call.op.label, call.dtype, *(x.data.item() for x in call.args if is_scalar(x)))
        for call in calls(model.main.body)
    ]


def is_scalar(node):
    return isinstance(node, Constant) and node.data.ndim == 0


def dtypes(model, op_type):
    return [call.dtype for call in find(model, op_type)]


def to_steps(x, factor):
    return np.clip(np.trunc(x * factor + np.copysign(0.5, x), dtype="f8"), -127, 127).astype("i8")


def integer_conv(x, weight):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    return np.einsum("nchwij,ocij->nohw", windows, weight)


def test_graph_a_has_the_published_types_and_constants():
    assert listing(quantize(conv_relu() * gate())) == [
        ("quantize", "int8", 16, 0),
        ("nn.conv2d", "int32"),
        ("nn.relu", "int32"),
        ("requantize", "int8", 256, 9, 1),
        ("annotation.stop_fusion", "int8"),
        ("cast", "int32"),
        ("sigmoid", "float32"),
        ("quantize", "int8", 16, 0),
        ("cast", "int32"),
        ("multiply", "int32"),
        ("requantize", "int8", 8, 4, 1),
        ("annotation.stop_fusion", "int8"),
        ("dequantize", "float32", 1 / 16, 0),
    ]


@pytest.mark.parametrize("device", ["reference", "cpu", "emulator"])
def test_graph_a_equals_its_arithmetic_in_numpy(rng, device):
    x, g = normal(rng, *SHAPE, scale=3), normal(rng, 1, 16, 1, 1)
    x[0, 0, 0, :4] = np.array([2.5, -2.5, 0.5, -200]) / 16
    sums = np.maximum(integer_conv(to_steps(x, 16), to_steps(WEIGHT, 512)), 0)
    product = np.clip((sums + 256) >> 9, -127, 127) * to_steps(1 / (1 + np.exp(-g)), 16)
    expected = np.clip((product + 8) >> 4, -127, 127).astype(np.float32) / 16
    assert_same_bits(run(quantize(conv_relu() * gate()), {"x": x, "g": g}, device)[0], expected)


def test_graph_b_multiplies_two_stored_tensors_and_does_not_narrow(rng):
    y = conv_relu()
    graph = y * gq.nn.global_avg_pool2d(y)
    model = quantize(graph)
    assert dtypes(model, ops.StopFusion) == ["int8", "int8", "int32"]
    assert dtypes(model, ops.Mean) == dtypes(model, ops.Multiply) == ["int32"]
    assert listing(model)[3] == ("requantize", "int8", 256, 9, 1)
    assert listing(model)[-1] == ("dequantize", "float32", 1 / 256, 0)
    assert worst_sqnr(graph, model, inputs_of(rng, model)) > 25


@pytest.mark.parametrize(
    ("skipped", "convolutions", "product"),
    [
        ([], ["int32", "int32"], "int32"),
        ([0], ["float32", "int32"], "int32"),
        ([1], ["int32", "float32"], "float32"),
        ([0, 1], ["float32", "float32"], "float32"),
    ],
)
def test_graph_c_follows_skip_conv_layers(skipped, convolutions, product):
    model = quantize(conv_relu(conv_relu()) * gate(), skip_conv_layers=skipped)
    assert dtypes(model, ops.Conv) == convolutions
    assert dtypes(model, ops.Multiply) == [product]


def test_graph_d_stops_at_the_global_pool_and_says_so():
    graph = conv_relu(gq.nn.global_avg_pool2d(conv_relu())) * gate()
    model = quantize(graph)
    assert dtypes(model, ops.Conv) == ["int32", "float32"]
    assert (dtypes(model, ops.Mean), dtypes(model, ops.Multiply)) == (["int32"], ["float32"])
    (reason,) = model.attrs["quantization"]["float_layers"].values()
    assert "global pool" in reason
    assert dtypes(quantize(graph, stop_at_global_pool=False), ops.Conv) == ["int32", "int32"]


def test_graph_e_flattens_in_int8_and_multiplies_in_int32():
    flat = gq.nn.batch_flatten(conv(gq.var("x", shape=SHAPE)))
    assert dtypes(quantize(flat), ops.Reshape) == ["int8"]
    other = gq.sigmoid(gq.var("g", shape=(2, 4, 64)))
    model = quantize(gq.nn.batch_matmul(gq.reshape(flat, (1, 16, 64)), other))
    assert dtypes(model, ops.BatchMatmul) == ["int32"]
    assert listing(model)[-1] == ("dequantize", "float32", 1 / 256, 0)


def test_defaults_skip_the_first_convolution_and_dense_layers(rng):
    flat = gq.nn.batch_flatten(conv_relu(conv_relu()))
    graph = gq.nn.dense(flat, gq.const(normal(rng, 4, 1024)))

    def kinds(**options):
        model = gq.quantize(graph, config=gq.qconfig(preset="relay", **options))
        return [layer.dtype for layer in layers(model)]

    assert kinds() == ["float32", "int32", "float32"]
    assert kinds(skip_k_conv=0, skip_dense_layer=False) == ["int32"] * 3
    assert kinds(skip_k_conv=2, skip_dense_layer=False) == ["float32", "float32", "int32"]
    assert kinds(skip_conv_layers=None) == kinds(skip_conv_layers=[7])


def test_store_lowbit_output_narrows_before_going_back_to_float():
    assert listing(quantize(conv_relu()))[-1][2] == 1 / 16
    assert listing(quantize(conv_relu(), store_lowbit_output=False))[-1][2] == 1 / 16 / 512


def test_round_for_shift_drops_the_half_step():
    assert ("requantize", "int8", 0, 9, 1) in listing(quantize(conv_relu(), round_for_shift=False))


@pytest.mark.parametrize(("rounding", "expected"), [("UPWARD", [2, -1]), ("TONEAREST", [2, -2])])
def test_rounding_settles_the_ties_of_fixed_point_multiplies(rounding, expected):
    # The weight 48 is 127 steps of 3/8; the second channel is then 4 steps, and 4 * 3/8 is a tie.
    weight = np.array([48, 1.5], np.float32).reshape(2, 1, 1, 1)
    graph = gq.nn.conv2d(gq.var("x", shape=(1, 1, 1, 2)), gq.const(weight))
    model = quantize(graph, weight_scale="max", rounding=rounding)
    x = np.array([1, -1], np.float32).reshape(1, 1, 1, 2) / 16
    assert (run(model, {"x": x})[0][0, 1, 0] * 16).tolist() == expected


def test_debug_enabled_ops_leaves_the_others_in_float(rng):
    graph = conv_relu() * gate()
    model = quantize(graph, debug_enabled_ops=["nn.conv2d"])
    assert (dtypes(model, ops.Conv), dtypes(model, ops.Multiply)) == (["int32"], ["float32"])
    assert worst_sqnr(graph, model, inputs_of(rng, model)) > 30
    assert dtypes(quantize(graph, debug_enabled_ops=["nn.relu"]), ops.Conv) == ["float32"]


def test_an_int16_accumulator_is_used_only_where_it_cannot_overflow(rng):
    narrow = {"nbit_activation": 16, "dtype_activation": "int16"}
    assert dtypes(quantize(conv_relu(), **narrow), ops.Conv) == ["int32"]
    model = quantize(conv_relu(), nbit_input=4, nbit_weight=4, global_scale=3, **narrow)
    assert dtypes(model, ops.Conv) == ["int16"]
    assert worst_sqnr(conv_relu(), model, inputs_of(rng, model)) > 10


def test_sixteen_bit_operands(rng):
    wide = {"nbit_input": 12, "nbit_weight": 12, "dtype_input": "int16", "dtype_weight": "int16"}
    model = quantize(conv_relu(), **wide)
    assert worst_sqnr(conv_relu(), model, inputs_of(rng, model)) > 50


def awkward_graphs():
    x = gq.var("x", shape=SHAPE)
    y, z = conv_relu(x), conv(x * 0.5)
    pooled = gq.nn.global_avg_pool2d(y)
    return {
        "tiny bias": conv(x) + np.float32(1e-9) + y,
        "two quantized factors": y * gq.nn.avg_pool2d(z, pool_size=3, padding=1),
        "integer plus float after the stop": pooled + conv(pooled),
        "constant on the left": conv(gq.const(np.float32(0.5)) - y) * 0.3,
        "wide concatenate": gq.concatenate([y, z, x], 1),
        "pools": gq.nn.avg_pool2d(gq.nn.max_pool2d(gq.clip(z, -1, 2), pool_size=2), pool_size=2),
        "variable weight": gq.nn.conv2d(y, gq.var("w", shape=(4, 16, 1, 1))),
        "several outputs": gq.Tuple([y, conv(y) * 0.3, z + y]),
    }


@pytest.mark.parametrize("name", awkward_graphs())
@pytest.mark.parametrize("mode", ["global_scale", "percentile"])
def test_ordinary_graphs_keep_their_values_and_simulate_exactly(rng, name, mode):
    graph = gq.IRModule.from_expr(awkward_graphs()[name])
    inputs = inputs_of(rng, graph)
    dataset = [inputs] if mode == "percentile" else None
    model = quantize(graph, dataset, calibrate_mode=mode)
    assert worst_sqnr(graph, model, inputs) > 20
    simulated = quantize(graph, dataset, calibrate_mode=mode, do_simulation=True)
    assert all(call.type.is_float for call in calls(simulated.main.body))
    for actual, expected in zip(run(simulated, inputs), run(model, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("mode", ["enabled", "fully_integral"])
def test_partition_conversions_keeps_the_output(rng, mode):
    graph = gq.Tuple([conv_relu(x := gq.var("x", shape=SHAPE)), conv_relu(conv(x) + 0.3) + x])
    model, inputs = quantize(graph, partition_conversions=mode), {"x": normal(rng, *SHAPE)}
    assert set(model) == {"main", "quantize_inputs", "quantized_main", "dequantize_outputs"}
    assert all(call.type.is_integer for call in calls(model["quantized_main"].body))
    for actual, expected in zip(run(model, inputs), run(quantize(graph), inputs), strict=True):
        assert_same_bits(actual, expected)


def test_fully_integral_refuses_a_float_layer(rng):
    graph = conv_relu(gq.sigmoid(conv_relu()))
    with pytest.raises(gq.QuantizationError, match="not fully integral"):
        quantize(graph, partition_conversions="fully_integral")
    split = quantize(graph, partition_conversions="enabled", skip_conv_layers=[0, 1])
    assert worst_sqnr(graph, split, inputs_of(rng, split)) > 100


def input_threshold(batches, **options):
    config = gq.qconfig(preset="relay", skip_conv_layers=[], **options)
    table = calibrate(annotate(conv_relu(), config=config), iter(batches), config)
    return float(table.tensors["x"].scale) * 128


def test_percentile_takes_the_exact_rank(rng):
    batches = [{"x": normal(rng, *SHAPE)} for _ in range(300)]
    sizes = np.sort(np.abs([batch["x"] for batch in batches]), None)
    threshold = input_threshold(batches, calibrate_mode="percentile")
    assert threshold == sizes[int(0.99999 * sizes.size)] < sizes[-1]


def test_kl_divergence_clips_an_outlier_whatever_the_chunking(rng):
    batches = [{"x": normal(rng, *SHAPE)} for _ in range(30)]
    batches[0]["x"][0, 0, 0, 0] = 40
    threshold = input_threshold(batches, calibrate_mode="kl_divergence")
    assert 2.5 < threshold < 8
    assert (
        input_threshold(batches, calibrate_mode="kl_divergence", calibrate_chunk_by=1) == threshold
    )


@pytest.mark.parametrize("mode", ["global_scale", "percentile", "kl_divergence", "mse"])
def test_the_synthetic_network_quantizes_in_every_mode(rng, mode):
    module, params = gq.testing.synthetic.get_workload()
    dataset = [{"data": normal(rng, 1, 3, 24, 12)} for _ in range(4)]
    with gq.quantize.qconfig(preset="relay", calibrate_mode=mode, skip_dense_layer=False):
        model = gq.quantize.quantize(module, params, dataset)
    assert "int32" in {layer.dtype for layer in layers(model)}
    assert min(model.attrs["quantization"]["sqnr_db"].values()) > 10


def test_all_zero_data_and_weights_get_defined_scales():
    graph = gq.nn.conv2d(gq.var("x", shape=SHAPE), gq.const(0 * WEIGHT)) + 0.5
    zeros = {"x": np.zeros(SHAPE, np.float32)}
    model = quantize(graph, [zeros], calibrate_mode="percentile", weight_scale="max")
    np.testing.assert_allclose(run(model, zeros)[0], 0.5, rtol=0.01)
