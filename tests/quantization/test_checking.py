"""The final check, mending, and `min_sqnr`."""

import logging

import numpy as np
import pytest

import gq
from tests.quantization import networks
from tests.quantization.networks import dense, float_layers, normal, samples, worst_sqnr


def with_cancellation(rng, common=300):
    """Five layers, of which "fragile" takes differences of large and nearly equal inputs."""
    x = gq.var("x", shape=("batch", 8, 16))
    hidden = dense(rng, gq.nn.relu(dense(rng, x, 16, "first")), 16, "second")
    hidden = hidden + gq.sum(x, axis=2, keepdims=True) * common
    weight = normal(rng, 16, 16)
    y = gq.nn.dense(hidden, gq.const(weight - weight.mean(1, keepdims=True))).named("fragile")
    return dense(rng, gq.nn.relu(dense(rng, y, 16, "fourth")), 4, "last")


def test_the_check_holds_samples_out_where_there_are_enough(rng):
    graph = networks.resnet(rng)
    few, many = (gq.quantize(graph, dataset=samples(rng, graph, n)) for n in (20, 96))
    assert not few.attrs["quantization"]["held_out"]
    record = many.attrs["quantization"]
    assert (record["held_out"], record["checked_samples"]) == (True, 8)
    unseen = worst_sqnr(graph, many, samples(rng, graph, 32))
    assert record["sqnr_db"]["output"] == pytest.approx(unseen, abs=3)


def test_a_collapsed_model_is_mended_by_its_guilty_layer_alone(rng, caplog):
    graph = with_cancellation(rng, common=3000)
    with caplog.at_level(logging.WARNING):
        model = gq.quantize(graph, dataset=samples(rng, graph))
    assert float_layers(model) == list(model.attrs["quantization"]["float_layers"]) == ["fragile"]
    assert "fragile" in caplog.text
    assert worst_sqnr(graph, model, samples(rng, graph)) > 20


def test_without_mending_a_collapse_is_a_warning(rng, caplog):
    graph = with_cancellation(rng, common=3000)
    model = gq.quantize(graph, dataset=samples(rng, graph), config=gq.qconfig(mend=False))
    assert float_layers(model) == []
    assert "collapsed" in caplog.text


def test_a_higher_target_leaves_more_layers_in_float(rng):
    graph = networks.resnet(rng)
    data, counts = samples(rng, graph, 16), []
    for target in (20, 45, 150):
        model = gq.quantize(graph, dataset=data, config=gq.qconfig(min_sqnr=target))
        assert model.attrs["quantization"]["sqnr_db"]["output"] >= target
        counts.append(len(float_layers(model)))
    assert 0 == counts[0] < counts[1] < counts[2] == 7


def test_one_freak_value_does_not_take_the_range(rng, caplog):
    graph = networks.resnet(rng)
    data = samples(rng, graph, 40)
    data["x"][2, 1, 2, 2] = 1e4
    model = gq.quantize(graph, dataset=data)
    assert float_layers(model) == []
    assert "sample 2 of input 'x'" in caplog.text
    assert worst_sqnr(graph, model, samples(rng, graph)) > 30


def test_a_few_large_samples_do_not_hide_a_collapse(rng):
    graph = networks.conv(rng, networks.image(), 4)
    data = samples(rng, graph, 8)
    data["x"][:2] *= 1000
    model = gq.quantize(graph, dataset=data)
    assert worst_sqnr(graph, model, samples(rng, graph)) > 20


def test_labels_are_checked_by_the_scores_behind_them(rng):
    graph = gq.argmax(with_cancellation(rng, common=3000), axis=2)
    assert float_layers(gq.quantize(graph, dataset=samples(rng, graph))) == ["fragile"]


def test_a_layer_that_reads_infinities_stays_float(rng):
    x = gq.var("x", shape=("batch", 8))
    masked = gq.where(x < 2, x, gq.const(np.float32(-3e38)))
    graph = gq.Tuple([gq.tanh(dense(rng, masked, 4, "masked") * 1e-3), dense(rng, x, 4, "plain")])
    model = gq.quantize(graph, dataset=samples(rng, graph))
    assert float_layers(model) == ["masked"]
    assert "mask" in model.attrs["quantization"]["float_layers"]["masked"]
