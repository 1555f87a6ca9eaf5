"""A whole quantized model, given what production will give it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import gq
from gq.formats.native import container, from_bytes

SAVED = Path(__file__).parents[1] / "formats" / "saved" / "version_1.gq"
DEVICES = ["cpu", pytest.param("emulator", marks=pytest.mark.slow)]
MARK = 'GQ_MARK */ "); \n'


@pytest.fixture
def inputs():
    with np.load(SAVED.with_suffix(".npz")) as arrays:
        return {name: arrays[name] for name in ("image", "ids")}


def assert_same_outputs(actual, expected):
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_nan_and_infinity_have_one_result(device, inputs):
    inputs["image"][:, 1, 2, 3] = np.nan, np.inf, -np.inf
    expected = gq.build(gq.load(SAVED), "reference").run(inputs)
    assert np.isfinite(expected["logits"]).all()
    assert_same_outputs(gq.build(gq.load(SAVED), device).run(inputs), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_ordinary_arrays_just_work(device, inputs):
    engine = gq.build(gq.load(SAVED), device)
    expected = engine.run(inputs)
    image = np.asfortranarray(inputs["image"], np.float64)
    ids = inputs["ids"].astype(np.int32).repeat(2, axis=1)[:, ::2]
    image.flags.writeable = False
    assert_same_outputs(engine.run({"image": image, "ids": ids}), expected)
    empty = engine.run({name: array[:0] for name, array in inputs.items()})
    assert_same_outputs(empty, {name: array[:0] for name, array in expected.items()})


@pytest.mark.parametrize("index", [12, -13, 2**32])
def test_an_embedding_index_out_of_range_is_refused(inputs, index):
    inputs["ids"][2, 4] = index
    with pytest.raises(gq.InputError, match=f"'ids' asks for index {index}"):
        gq.build(gq.load(SAVED), "cpu").run(inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_no_text_from_a_file_reaches_generated_source(device, inputs):
    """Each string in the graph is replaced in turn; what still loads is then replaced at once."""
    graph, tensors = container.unpack(SAVED.read_bytes(), "")
    text = json.dumps(graph["nodes"])
    for word in sorted(set(re.findall(r'"[a-z][^"]*"(?=[,\]}])', text))):
        edited = text.replace(word, json.dumps(MARK + word[1:-1]))
        try:
            model = from_bytes(container.pack(graph | {"nodes": json.loads(edited)}, tensors))
        except gq.FormatError:
            continue
        text = edited
    assert all(name.startswith(MARK) for name in model.main.input_types)
    source = gq.build(model, device).get_source({MARK + name: x for name, x in inputs.items()})
    assert source
    assert "GQ_MARK" not in source
