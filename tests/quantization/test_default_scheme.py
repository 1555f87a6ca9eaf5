"""Default options: accuracy, cheap graphs, and independence of how samples arrive."""

import dataclasses

import numpy as np
import pytest

import gq
from gq import ops
from gq.formats.native import to_bytes
from gq.ir import calls
from gq.passes.expansion import expand_to_primitives
from gq.quantization import layer_errors
from gq.runtime.lowering import lower
from tests.quantization import networks
from tests.quantization.networks import (
    conv,
    dense,
    find,
    float_layers,
    image,
    layers,
    normal,
    run,
    samples,
    worst_sqnr,
)
from tests.support import assert_same_bits

NETWORKS = [networks.resnet, networks.mobile_block, networks.encoder]


def quantized(rng, graph, count=32, **options):
    return gq.quantize(graph, dataset=samples(rng, graph, count), config=gq.qconfig(**options))


def steps_of(model):
    return lower(model.main, {"batch": 2, "tokens": 6}).steps


@pytest.mark.parametrize("network", NETWORKS)
def test_every_layer_is_int8_and_close_to_float(rng, network):
    graph = network(rng)
    model, inputs = quantized(rng, graph), samples(rng, graph, 16)
    assert float_layers(model) == []
    assert worst_sqnr(graph, model, inputs) > 30
    one_by_one = [run(model, {"x": inputs["x"][index : index + 1]})[0] for index in range(3)]
    assert_same_bits(np.concatenate(one_by_one), run(model, inputs)[0][:3])


@pytest.mark.parametrize("network", NETWORKS)
def test_simulation_equals_the_realized_graph(network):
    graph = network(np.random.default_rng(0))
    model, simulated = (
        quantized(np.random.default_rng(1), graph, do_simulation=flag) for flag in (False, True)
    )
    assert all(call.type.is_float for call in calls(simulated.main.body))
    inputs = samples(np.random.default_rng(2), graph, 4)
    np.testing.assert_array_equal(run(simulated, inputs)[0], run(model, inputs)[0])


def test_a_relu_network_stores_only_bytes_and_uses_the_cheapest_requantize(rng):
    model = quantized(rng, networks.resnet(rng), row_scales=False)
    steps = steps_of(model)
    assert len(steps) == 1 + 7 + 2  # the input, the layers and the pools
    assert {view.dtype for step in steps[:-1] for view in step.outputs} == {"uint8"}
    assert len(find(model, ops.Quantize)) == 1
    assert all(len(layer.args) == 2 for layer in layers(model)[1:])  # no padding value
    primitives = calls(expand_to_primitives(model.main.body))
    assert not any(call.dtype == "int64" for call in primitives)


def test_squeeze_and_excitation_reads_the_stored_bytes(rng):
    steps = steps_of(quantized(rng, networks.mobile_block(rng), row_scales=False))
    images = [view for step in steps[:-2] for view in step.outputs if view.buffer.size > 2 * 24]
    assert {view.dtype for view in images} == {"uint8"}


def test_attention_is_quantized_ahead_of_its_views(rng):
    steps = steps_of(quantized(rng, networks.encoder(rng)))
    assert "MapStep" not in {type(step).__name__ for step in steps}


@pytest.mark.parametrize("row_scales", [False, True])
def test_a_joint_query_key_and_value_are_rounded_once(rng, row_scales):
    x = gq.var("x", shape=("batch", 6, 16))
    normed = ops.LayerNorm((2,))(x, np.ones(16, "f4"), np.zeros(16, "f4"))
    joint = ops.reshape(dense(rng, normed, 48), (x.shape[0], 6, 3, 2, 8))
    q, k, v = gq.split(ops.transpose(joint, (2, 0, 3, 1, 4)), 3)
    weights = gq.nn.softmax(ops.BatchMatmul()(q, k) * 0.3)
    graph = ops.BatchMatmul()(weights, ops.swap_last_axes(v * 50))
    model = quantized(rng, graph, row_scales=row_scales)
    (step,) = (step for step in steps_of(model) if type(step).__name__ == "ConvStep")
    assert [view.dtype for view in step.outputs] == ["int8"]
    assert worst_sqnr(graph, model, samples(rng, graph)) > 30


def test_the_result_does_not_depend_on_batching_or_chunking(rng):
    graph = networks.mobile_block(rng)
    x = samples(rng, graph, 50)["x"]
    expected = to_bytes(gq.quantize(graph, dataset=x))
    pieces = ({"x": piece.astype(np.float64)} for piece in np.split(x, [1, 8, 31]))
    assert to_bytes(gq.quantize(graph, dataset=pieces)) == expected
    in_chunks = gq.quantize(graph, dataset=x, config=gq.qconfig(calibrate_chunk_by=7))
    assert to_bytes(in_chunks) == expected


def test_samples_of_differing_sizes_and_a_single_sample(rng):
    graph = networks.encoder(rng)
    ragged = [{"x": normal(rng, 2, tokens, 16)} for tokens in (3, 9, 5, 12, 7)]
    model = gq.quantize(graph, dataset=ragged)
    assert model.attrs["quantization"]["sizes"]["tokens"] == 12
    assert worst_sqnr(graph, model, {"x": normal(rng, 4, 20, 16)}) > 28
    graph = networks.resnet(rng)
    assert worst_sqnr(graph, quantized(rng, graph, 1), samples(rng, graph)) > 15


@pytest.mark.parametrize("bits", [2, 4, 6])
def test_narrow_widths_keep_to_their_ranges(rng, bits):
    graph = conv(rng, gq.nn.relu(conv(rng, image(), 16)), 8)
    model = quantized(rng, graph, nbit_input=bits, nbit_weight=bits)
    assert float_layers(model) == []
    for layer in layers(model):
        assert np.abs(layer.args[1].data).max() == 2 ** (bits - 1) - 1
        assert layer.args[0].op.high - layer.args[0].op.low < 2**bits
    assert worst_sqnr(graph, model, samples(rng, graph)) > 6 * bits - 12


def gain_of(rng, graph, draw, **without):
    """How many dB the options that `without` switches off are worth."""
    calibration, inputs = draw(40), draw(40)
    default, plain = (
        gq.quantize(graph, dataset=calibration, config=gq.qconfig(mend=False, **options))
        for options in ({}, without)
    )
    return worst_sqnr(graph, default, {"x": inputs}) - worst_sqnr(graph, plain, {"x": inputs})


def test_channel_scales_cope_with_channels_of_unlike_ranges(rng):
    sizes = np.geomspace(1, 1000, 8, dtype=np.float32)
    graph = gq.nn.conv2d(image(8), gq.const(normal(rng, 8, 8, 1, 1) / sizes[:, None, None]))
    gain = gain_of(
        rng, graph, lambda n: normal(rng, n, 8, 8, 8) * sizes[:, None, None], channel_scales=False
    )
    assert gain > 20


def test_row_scales_cope_with_massive_rows(rng):
    graph = dense(rng, gq.var("x", shape=("batch", 20, 32)), 8)
    x = normal(rng, 60, 20, 32)
    x[:, 0] *= 300
    model = gq.quantize(graph, dataset=x[:40])
    exact, actual = (run(m, {"x": x[40:]})[0][:, 1:] for m in (graph, model))
    assert "per-row run-time scales" in model.attrs["quantization"]["applied"]
    assert networks.sqnr(exact, actual) > 15


def test_weight_rounding_uses_the_correlation_of_inputs(rng):
    graph = dense(rng, gq.var("x", shape=("batch", 64, 48)), 16)
    mixing = normal(rng, 4, 48)
    config = gq.qconfig(nbit_weight=4, row_scales=False)
    x = normal(rng, 60, 64, 4) @ mixing
    figures = [
        worst_sqnr(graph, gq.quantize(graph, dataset=x[:40], config=options), {"x": x[40:]})
        for options in (config, dataclasses.replace(config, compensate_rounding=False))
    ]
    assert figures[0] > figures[1] + 6


def test_bias_correction_removes_the_shift_of_the_mean(rng):
    graph = gq.nn.dense(gq.var("x", shape=("batch", 16, 32)), gq.const(normal(rng, 8, 32)))
    assert gain_of(rng, graph, lambda n: 10 + normal(rng, n, 16, 32), bias_correction=False) > 10


def test_normalised_pixels_lose_nothing(rng):
    mean, deviation = np.float32([[[0.485]], [[0.456]]]), np.float32([[[0.229]], [[0.224]]])
    x = (rng.integers(0, 256, (24, 2, 8, 8)).astype(np.float32) / 255 - mean) / deviation
    graph = gq.nn.conv2d(image(2), gq.const(np.eye(2, dtype=np.float32)[..., None, None]))
    assert worst_sqnr(graph, gq.quantize(graph, dataset=x[:20]), {"x": x[20:]}) > 80


def test_a_few_vectors_leave_room_for_the_next_ones():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        graph = dense(rng, gq.nn.relu(dense(rng, gq.var("x", shape=("batch", 12)), 12)), 4)
        assert worst_sqnr(graph, quantized(rng, graph), samples(rng, graph, 256)) > 28


def test_a_sum_too_long_for_int32_gets_coarser_weights():
    length = 80_000
    graph = gq.nn.dense(gq.var("x", shape=("batch", length)), gq.const(np.ones((1, length), "f4")))
    x = np.linspace(0, 1, 3, dtype=np.float32)[:, None] * np.ones(length, np.float32)
    config = gq.qconfig(compensate_rounding=False, channel_scales=False)
    (layer,) = layers(model := gq.quantize(graph, dataset=x, config=config))
    assert layer.dtype == "int32"
    assert np.abs(layer.args[1].data).sum() * 255 < 2**31
    assert worst_sqnr(graph, model, {"x": x}) > 30


def test_a_quantized_model_passes_through(rng):
    graph = networks.resnet(rng)
    model, inputs = quantized(rng, graph), samples(rng, graph, 2)
    assert_same_bits(run(gq.quantize(model), inputs)[0], run(model, inputs)[0])


@pytest.mark.parametrize("network", NETWORKS)
def test_layer_errors_name_each_layer(rng, network):
    graph = gq.IRModule.from_expr(network(rng))
    model = quantized(rng, graph)
    errors = layer_errors(graph, model, [samples(rng, graph, 4), samples(rng, graph, 2)])
    assert [error.name for error in errors] == [layer.name for layer in layers(model)]
    assert all(25 < error.own_sqnr_db < 70 and error.clipped < 0.05 for error in errors)
    assert errors[0].sqnr_db == pytest.approx(errors[0].own_sqnr_db, abs=0.5)
    assert 20 < errors[-1].sqnr_db < errors[-1].own_sqnr_db


def test_a_deep_graph_needs_no_recursion(rng):
    x = gq.var("x", shape=("batch", 4))
    for _ in range(350):
        x = gq.nn.relu(gq.nn.dense(x, gq.const(np.eye(4, dtype=np.float32))) + np.float32(0.01))
    model = gq.quantize(x, dataset=rng.random((1, 4)), config=gq.qconfig(mend=False))
    assert len(layers(model)) == 350
    assert float_layers(model) == []


@pytest.mark.parametrize("nan_as_zero", [False, True])
def test_a_softmax_is_rounded_in_two_walks(rng, nan_as_zero):
    x, mask = gq.var("x", shape=("n", 12, 16)), np.zeros((12, 12), np.float32)
    mask[:, 9:] = mask[: int(nan_as_zero)] = -np.inf  # the first row may see nothing
    weights = ops.Softmax(axis=2)(ops.BatchMatmul()(x, x * 0.2) + mask)
    weights = ops.Maximum()(0, weights) if nan_as_zero else weights
    graph = ops.BatchMatmul()(weights, ops.transpose(x + 1, (0, 2, 1)))
    samples = rng.standard_normal((64, 12, 16), np.float32)
    model = gq.quantize(graph, dataset=samples)
    folds = [call for call in calls(model.main.body) if isinstance(call.op, ops.Reduce)]
    assert [fold.op.reducer for fold in folds if fold.args[0].shape[-1] == 12] == ["max", "sum"]
    assert gq.inspect(model).int8_mac_fraction == 1
    expected, actual = (gq.build(m, device="cpu")(samples[:4]) for m in (graph, model))
    np.testing.assert_allclose(actual, expected, atol=0.12)


def test_row_scales_are_tried_before_float_layers(rng):
    graph = dense(rng, gq.var("x", shape=("batch", 50, 32)), 32, "tokens")
    loudness = np.exp(0.4 * rng.standard_normal((64, 50, 1), np.float32))
    data = rng.standard_normal((64, 50, 32), np.float32) * loudness

    def record(**options):
        return gq.quantize(graph, dataset=data, config=gq.qconfig(**options)).attrs["quantization"]

    [fixed], [by_row] = (record(row_scales_below=db)["sqnr_db"].values() for db in (None, 99))
    assert by_row > fixed + 4
    demanding = record(min_sqnr=fixed + 3)
    assert list(demanding["sqnr_db"].values()) == [by_row]
    assert not demanding["float_layers"]
