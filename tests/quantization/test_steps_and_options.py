"""Options, and annotate, calibrate and realize one by one."""

import dataclasses
import json
import threading

import numpy as np
import pytest

import gq
from gq.quantization import Grid, ScaleTable, annotate, calibrate, realize
from tests.quantization import networks
from tests.quantization.networks import float_layers, run, samples, worst_sqnr
from tests.support import assert_same_bits


@pytest.fixture
def graph(rng):
    return gq.IRModule.from_expr(networks.resnet(rng))


def test_scopes_nest_and_do_not_inherit():
    with gq.qconfig(nbit_input=4):
        with gq.qconfig(nbit_weight=5) as inner:
            assert gq.current_qconfig() is inner
            assert (inner.nbit_input, inner.nbit_weight) == (8, 5)
        assert gq.current_qconfig().nbit_input == 4
        seen = []
        thread = threading.Thread(target=lambda: seen.append(gq.current_qconfig()))
        thread.start()
        thread.join()
        assert seen == [gq.qconfig()]
    with pytest.raises(dataclasses.FrozenInstanceError):
        gq.current_qconfig().nbit_input = 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_conv_layer": [0]}, "did you mean 'skip_conv_layers'"),
        ({"preset": "tvm"}, "'relay'"),
        ({"calibrate_mode": "entropy"}, "'kl_divergence'"),
        ({"weight_scale": "min"}, "'power2'"),
        ({"nbit_input": 9}, "from 2 to 8"),
        ({"nbit_weight": 4.5}, "whole number"),
        ({"global_scale": 0}, "positive"),
        ({"min_sqnr": float("nan")}, "finite"),
        ({"calibrate_chunk_by": 0}, "-1 or a positive"),
        ({"skip_conv_layers": [-1]}, "positions"),
        ({"skip_conv_layers": 1}, "a list"),
        ({"do_simulation": "yes"}, "True or False"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(gq.ConfigError, match=message):
        gq.qconfig(**options)


def test_the_default_scheme_refuses_to_guess_without_data(graph):
    with pytest.raises(gq.QuantizationError, match="needs a dataset"):
        gq.quantize(graph)
    with pytest.raises(gq.ConfigError, match="min_sqnr needs a dataset"):
        gq.quantize(graph, config=gq.qconfig(preset="relay", min_sqnr=20))


def test_samples_in_the_place_of_params_are_refused(rng, graph):
    data = samples(rng, graph, 2)
    for params in (data, data["x"], "calibration.npz"):
        with pytest.raises(gq.ConfigError, match="dataset="):
            gq.quantize(graph, params)


def test_layers_are_skipped_by_name(rng, graph):
    data = samples(rng, graph, 16)
    model = gq.quantize(graph, dataset=data, config=gq.qconfig(skip_layers=["a2", "classifier"]))
    assert float_layers(model) == ["a2", "classifier"]
    assert worst_sqnr(graph, model, data) > 30
    with pytest.raises(gq.ConfigError, match="did you mean 'classifier'"):
        gq.quantize(graph, dataset=data, config=gq.qconfig(skip_layers=["clasifier"]))


@pytest.mark.parametrize(
    "options",
    [
        {"calibrate_mode": "percentile"},
        {"calibrate_mode": "global_scale", "global_scale": 16},
        {"weight_scale": "power2"},
        {"weight_scale": "max", "rounding": "TONEAREST"},
        {"dtype_input": "int8"},
        {"channel_scales": False, "fast_math": False},
        {"placement": "sections"},
        {"partition_conversions": "enabled"},
    ],
)
@pytest.mark.parametrize("network", [networks.mobile_block, networks.encoder])
def test_options_combine_with_the_default_scheme(rng, network, options):
    graph = network(rng)
    model = gq.quantize(graph, dataset=samples(rng, graph, 16), config=gq.qconfig(**options))
    assert model.attrs["quantization"]["float_layers"] == {}
    assert worst_sqnr(graph, model, samples(rng, graph, 8)) > 14


def test_the_steps_add_up_to_quantize_and_change_no_input(rng, graph):
    text, data = graph.astext(show_meta_data=True), samples(rng, graph)
    annotated = annotate(graph)
    assert worst_sqnr(graph, annotated, data) > 100
    by_steps = realize(annotated, calibrate(annotated, data))
    with gq.transform.PassContext(opt_level=0):
        assert_same_bits(run(by_steps, data)[0], run(gq.quantize(graph, dataset=data), data)[0])
    assert graph.astext(show_meta_data=True) == text
    with pytest.raises(gq.QuantizationError, match="annotate"):
        calibrate(graph, data)


@pytest.mark.parametrize("network", [networks.resnet, networks.encoder])
def test_a_saved_table_gives_the_same_bits(rng, network, tmp_path):
    graph = network(rng)
    data = samples(rng, graph)
    table = calibrate(annotate(graph), data)
    table.save(tmp_path / "scales.json")
    loaded = ScaleTable.load(tmp_path / "scales.json")
    first, second = (run(realize(annotate(graph), t), data)[0] for t in (table, loaded))
    assert_same_bits(first, second)


def test_an_edited_table_takes_effect(rng, graph, tmp_path):
    annotated, data, path = annotate(graph), samples(rng, graph), tmp_path / "scales.json"
    calibrate(annotated, data).save(path)
    saved = json.loads(path.read_text())
    saved["tensors"]["x"].update(scale=0.5, zero_point=128)
    saved["float_layers"]["b1"] = "by hand"
    path.write_text(json.dumps(saved))
    model = realize(annotated, ScaleTable.load(path))
    assert float_layers(model) == ["b1"]
    assert model.attrs["quantization"]["layers"]["stem"]["input_scale"] == [0.5, 0.5]
    assert 15 < worst_sqnr(graph, model, data) < 33


def test_a_wrong_table_is_refused(rng, graph, tmp_path):
    annotated, path = annotate(graph), tmp_path / "scales.json"
    table = calibrate(annotated, samples(rng, graph, 2))
    for grid, message in [
        (Grid(np.ones(5)), "may vary only along axes"),
        (Grid(1, 500), "must hold zero"),
        (Grid(1, row_origin=0), "cannot take scales per row"),
        (None, "no Grid for tensor 'x'"),
    ]:
        with pytest.raises(gq.QuantizationError, match=message):
            realize(annotated, dataclasses.replace(table, tensors={**table.tensors, "x": grid}))
    with pytest.raises(gq.ConfigError, match="positive"):
        Grid(0)
    for text in ("[", "[]", '{"version": 1}', '{"version": 1, "tensors": {"x": {"scale": -1}}}'):
        path.write_text(text)
        with pytest.raises(gq.FormatError, match=r"scales\.json"):
            ScaleTable.load(path)
