from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import gq
from gq import ops
from gq.formats.datasets.images import read_image
from gq.ir import Function, Op, TensorType, Tuple
from tests.support import var

pytestmark = pytest.mark.parametrize("device", ["reference", "cpu", "emulator"])


def doubling(device, shape=("n", 3, 4, 5)):
    return gq.build(var("x", shape) * 2, device)


def test_outputs_keep_their_names_and_order_and_share_no_memory(device):
    x = var("x", (3,))
    y = x + 1
    outputs = Tuple([y, x, y, gq.Constant(np.arange(2))])
    engine = gq.build(Function([x], outputs, output_names=["z", "a", "again", "fixed"]), device)
    given = np.zeros(3, "float32")
    first = engine.run({"x": given})
    assert list(first) == ["z", "a", "again", "fixed"]
    for array in first.values():
        array += 10
    assert [array.tolist() for array in engine(given)] == [[1] * 3, [0] * 3, [1] * 3, [0, 1]]
    assert first["z"].tolist() == [11] * 3


def test_ordinary_arrays_just_work(device, rng):
    engine, x = doubling(device), rng.standard_normal((2, 3, 4, 5)).astype("float32")
    frozen = x.copy()
    frozen.flags.writeable = False
    for given in (x.astype("float64"), np.asfortranarray(x), frozen, x.astype(">f4"), x.tolist()):
        np.testing.assert_array_equal(engine(given), x * 2, strict=True)
    assert engine(x[:0]).shape == (0, 3, 4, 5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'x' is missing"),
        ({"x": 0, "y": 0}, "no input 'y'"),
        ({"x": np.zeros((3, 4, 5))}, "batch axis"),
        ({"x": np.zeros((1, 4, 5, 3))}, "channels-last"),
        ({"x": np.zeros((1, 3, 4, 6))}, r"\(1, 3, 4, 6\).*\(n, 3, 4, 5\)"),
        ({"x": np.zeros((1, 3, 4, 5), "uint8")}, "uint8.*float32"),
    ],
)
def test_wrong_inputs_are_named(device, inputs, message):
    with pytest.raises(gq.InputError, match=message):
        doubling(device).run(inputs)


def test_a_dict_is_sent_to_run(device):
    with pytest.raises(gq.InputError, match=r"engine\.run"):
        doubling(device)({"x": np.ones((1, 3, 4, 5))})


def test_threads_may_be_a_numpy_integer(device):
    assert gq.build(var("x", (1,)) * 2, device, threads=np.int64(2))(np.ones(1)) == 2


def test_inputs_must_agree_on_a_named_size(device):
    engine = gq.build(var("a", ("n",)) + var("b", ("n",)), device)
    with pytest.raises(gq.InputError, match="n is already 2"):
        engine(np.zeros(2), np.zeros(3))


def test_a_size_that_the_layers_cannot_take(device):
    engine = gq.build(
        ops.Conv()(var("x", (1, 1, "h", 5)), np.ones((1, 1, 3, 3), "float32")), device
    )
    with pytest.raises(gq.InputError, match=r"h = 2.*does not fit"):
        engine(np.zeros((1, 1, 2, 5)))


def test_an_index_out_of_range_is_refused_wherever_it_comes_from(device):
    table, ids = np.arange(4, dtype="float32"), var("ids", ("n",), "int64")
    direct, computed = (gq.build(ops.Gather(0)(table, index), device) for index in (ids, ids + 1))
    positions = ops.Gather(0)(table, ops.Arange(ids.shape[0])()) + ids.astype("float32")
    assert direct([3, -4]).tolist() == [3, 0]
    assert computed([2]).tolist() == [3]
    for engine, bad in [(direct, [2**32]), (computed, [3]), (gq.build(positions, device), [0] * 5)]:
        with pytest.raises(gq.InputError, match="index"):
            engine(bad)


@dataclass(frozen=True)
class Positives(Op):
    name = "test.positives"

    def infer(self, x):
        return TensorType(["found"], x.dtype)

    def reference(self, x):
        return x[x > 0]


def test_a_host_operator_may_decide_a_size(device):
    x = var("x", (4,))
    engine = gq.build(ops.Mean((0,))(Positives()(x - 1) * 2) + x, device)
    assert engine([0, 1, 2, 4]).tolist() == [4, 5, 6, 8]
    assert engine([0, 0, 0, 2]).tolist() == [2, 2, 2, 4]


def test_a_tensor_past_the_limit_is_refused(device):
    outer = var("a", ("n", 1)) * var("b", (1, "n"))
    with pytest.raises(gq.LimitError, match="smaller batch"):
        gq.build(outer, device)(np.zeros((50_000, 1)), np.zeros((1, 50_000)))


@pytest.mark.parametrize("bgr", [False, True])
def test_uint8_pixels_give_the_bits_of_the_image_file(device, rng, tmp_path, bgr):
    model = gq.with_normalization(gq.load(var("x", ("n", 3, 4, 5)) * 2), "imagenet", bgr=bgr)
    pixels = rng.integers(0, 256, (1, 4, 5, 3), "uint8")
    Image.fromarray(pixels[0]).save(tmp_path / "photo.png")
    engine = gq.build(model, device)
    expected = engine(read_image(tmp_path / "photo.png", model))
    for given in (pixels, pixels.transpose(0, 3, 1, 2)):
        np.testing.assert_array_equal(engine(given), expected)
