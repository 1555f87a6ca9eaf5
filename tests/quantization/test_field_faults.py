"""The kinds of fault that users report of other int8 tools."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import gq
from gq import ops
from gq.ir import Op, TupleType
from tests.quantization import networks
from tests.quantization.networks import (
    conv,
    dense,
    float_layers,
    image,
    normal,
    run,
    samples,
    sqnr,
    worst_sqnr,
)
from tests.support import assert_same_bits

relu = gq.nn.relu


def dead_channels(rng):
    weight = (
        normal(rng, 8, 1, 3, 3) * np.float32([0, 1e-30, 1e-9, 1, 1, 1, 1, 1])[:, None, None, None]
    )
    x = gq.nn.conv2d(image(8), gq.const(weight), padding=1, groups=8) + normal(rng, 8, 1, 1)
    return conv(rng, relu(x), 8, 1)


def zero_activation(rng):
    x = image()
    return conv(rng, relu(conv(rng, x, 8, 1) - 100), 8) + conv(rng, x, 8) * 0.1


def grouped_and_dilated(rng):
    x = relu(conv(rng, image(6), 18, groups=6, dilation=(2, 1), padding=(2, 1)))
    return conv(rng, x, 10, groups=2)


def flatten(rng):
    return dense(rng, gq.nn.batch_flatten(relu(conv(rng, image(3, 4), 8))), 10)


def intermediate_outputs(rng):
    before = conv(rng, image(), 8)
    after = relu(before)
    return gq.Tuple([conv(rng, after, 8) + before, before, after])


def odd_channel_counts(rng):
    return conv(rng, relu(conv(rng, relu(conv(rng, image(1, 7), 5)), 17, 1)), 1)


def clashing_names(rng):
    x = relu(conv(rng, image(name="a#2"), 8, name="a")).named("a#2")
    return conv(rng, relu(conv(rng, x, 8, name="a") * 30).named("a#2"), 4, name="a#2")


def shared_weights(rng):
    weight, bias = gq.const(normal(rng, 8, 4, 3, 3)), gq.const(normal(rng, 8, 1, 1, scale=0.1))
    small, large = gq.tanh(image()) * 0.05, image(name="y") * 20
    return gq.Tuple([gq.nn.conv2d(x, weight) + bias for x in (small, large)])


def padded_pools_of_negative_values(rng):
    x, window = conv(rng, image(), 8, 1) - 3, {"pool_size": 3, "strides": 2, "padding": 1}
    pools = [gq.nn.max_pool2d(x, ceil_mode=True, **window)]
    pools += [gq.nn.avg_pool2d(x, count_include_pad=flag, **window) for flag in (False, True)]
    return gq.Tuple([conv(rng, pooled, 4) for pooled in pools])


def uneven_padding_off_centre(rng):
    return conv(rng, gq.sigmoid(image(8)) * 4 + 1, 8, padding=(0, 1, 2, 3), strides=(2, 1))


def unlike_ranges_joined_before_a_layer(rng):
    x = image()
    boxes, scores = gq.sigmoid(conv(rng, x, 4)) * 640, gq.sigmoid(conv(rng, x, 4))
    weight = normal(rng, 6, 8, 3, 3) / np.float32([640] * 4 + [1] * 4)[:, None, None]
    return gq.nn.conv2d(gq.concatenate([boxes, scores], 1), gq.const(weight), padding=1)


def shuffle_split_and_upsample(rng):
    x = relu(conv(rng, image(), 8))
    grouped = ops.transpose(ops.reshape(x, (x.shape[0], 2, 4, 8, 8)), (0, 2, 1, 3, 4))
    left, right = gq.split(ops.reshape(grouped, x.shape), 2, axis=1)
    coarse = gq.nn.upsampling(gq.nn.max_pool2d(left, pool_size=2, strides=2), 2, 2)
    return conv(rng, gq.concatenate([coarse, gq.clip(conv(rng, right, 4), -0.5, 1)], 1), 4)


def other_convolutions(rng):
    line = gq.nn.conv1d(
        gq.var("x", shape=("batch", 4, 9)), gq.const(normal(rng, 6, 4, 3)), padding=1
    )
    solid = ops.reshape(relu(line), (line.shape[0], 2, 3, 3, 3))
    solid = gq.nn.conv3d(solid, gq.const(normal(rng, 4, 2, 3, 3, 3)), padding=1)
    flat = ops.reshape(solid, (line.shape[0], 12, 3, 3))
    return gq.nn.conv2d_transpose(flat, gq.const(normal(rng, 12, 4, 2, 2)), strides=2)


def channels_last(rng):
    x = gq.var("x", shape=("batch", 6, 6, 4))
    for channels in (8, 4):
        weight = gq.const(normal(rng, 3, 3, x.shape[3], channels))
        x = gq.nn.conv2d(x, weight, padding=1, data_layout="NHWC", kernel_layout="HWIO")
        x = relu(x + normal(rng, channels))
    return x


def constant_on_the_left(rng):
    tokens = gq.var("x", shape=("batch", 5, 12))
    return ops.BatchMatmul()(gq.const(normal(rng, 1, 7, 12)), tokens)


def tensor_times_itself(rng):
    features = dense(rng, gq.var("x", shape=("batch", 5, 12)), 8)
    return ops.BatchMatmul()(features, features)


KINDS = [
    dead_channels,
    zero_activation,
    grouped_and_dilated,
    flatten,
    intermediate_outputs,
    odd_channel_counts,
    clashing_names,
    shared_weights,
    padded_pools_of_negative_values,
    uneven_padding_off_centre,
    unlike_ranges_joined_before_a_layer,
    shuffle_split_and_upsample,
    other_convolutions,
    channels_last,
    constant_on_the_left,
    tensor_times_itself,
]


@pytest.mark.parametrize("kind", KINDS)
def test_the_kind_is_accurate_with_every_layer_in_int8(rng, kind):
    graph = kind(rng)
    model = gq.quantize(graph, dataset=samples(rng, graph))
    assert float_layers(model) == []
    assert worst_sqnr(graph, model, samples(rng, graph, 5)) > 30


def test_a_mask_of_the_lowest_float_enters_no_range(rng):
    graph = networks.encoder(rng, mask=gq.var("mask", shape=("batch", "tokens")))
    data = {"x": normal(rng, 40, 6, 16), "mask": np.arange(6) < rng.integers(1, 7, (40, 1))}
    data["mask"] = data["mask"].astype(np.float32)
    model = gq.quantize(graph, dataset={name: array[:32] for name, array in data.items()})
    assert float_layers(model) == []
    assert worst_sqnr(graph, model, {name: array[32:] for name, array in data.items()}) > 30


def test_boxes_and_scores_in_one_output_both_survive(rng):
    x = relu(conv(rng, image(), 8))
    graph = gq.concatenate([gq.sigmoid(conv(rng, x, 4)) * 640, gq.sigmoid(conv(rng, x, 4))], 1)
    model, inputs = gq.quantize(graph, dataset=samples(rng, graph)), samples(rng, graph, 4)
    assert sqnr(run(graph, inputs)[0][:, 4:], run(model, inputs)[0][:, 4:]) > 40


@pytest.mark.parametrize("preset", ["default", "relay"])
def test_an_operator_with_several_results_reads_a_layer(rng, preset):
    @dataclass(frozen=True)
    class Twice(Op):
        def infer(self, x):
            return TupleType((x, x))

        def reference(self, x):
            return x, 2 * x

    graph = conv(rng, Twice()(conv(rng, conv(rng, image(), 4), 4))[1] * 0.1, 4)
    model = gq.quantize(graph, dataset=samples(rng, graph), config=gq.qconfig(preset=preset))
    assert worst_sqnr(graph, model, samples(rng, graph, 4)) > 15


def test_a_float16_model_keeps_its_types_and_fuses(rng):
    x = gq.var("x", shape=("batch", 4, 6, 6), dtype="float16")
    for channels in (8, 4):
        weight = gq.const(normal(rng, channels, x.shape[1], 3, 3).astype(np.float16))
        x = relu(gq.nn.conv2d(x, weight, padding=1) + normal(rng, channels, 1, 1).astype("f2"))
    inputs = {"x": normal(rng, 32, 4, 6, 6).astype(np.float16)}
    model = gq.quantize(x, dataset=inputs)
    assert len(networks.find(model, ops.Requantize)) == 1
    assert run(model, inputs)[0].dtype == np.float16
    assert worst_sqnr(x, model, inputs) > 30


@pytest.mark.parametrize(
    "device", ["reference", "cpu", pytest.param("emulator", marks=pytest.mark.slow)]
)
def test_the_shared_field_cases(shared, device):
    folders = sorted((shared / "conformance" / "field").iterdir())
    assert folders
    for folder in folders:
        case, model = json.loads((folder / "case.json").read_text()), gq.load(folder / "model.onnx")
        model = gq.quantize(model, dataset=folder / "calibration.npz")
        inputs, expected = dict(np.load(folder / "input.npz")), np.load(folder / "expected.npz")
        outputs = gq.build(model, device=device).run(inputs)
        pairs = [(expected[name], actual) for name, actual in outputs.items()]
        for axis, start, stop in case.get("slices", []):
            pairs.append(tuple(side.take(range(start, stop), axis) for side in pairs[0]))
        assert float_layers(model) == [], folder.name
        assert min(sqnr(*pair) for pair in pairs) >= case["min_sqnr_db"], folder.name
        for actual, wanted in zip(outputs.values(), run(model, inputs), strict=True):
            assert_same_bits(actual, wanted)
