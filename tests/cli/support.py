"""A small image classifier with its data, and the command line run in this process."""

from typing import NamedTuple

import numpy as np
import onnx
from PIL import Image

from gq.cli import run_command

GRAPH = """
<ir_version: 9, opset_import: ["" : 17]>
classifier (float[batch, 3, 16, 16] input) => (float[batch, 10] logits) {
    a = Conv <pads = [1, 1, 1, 1]> (input, w1)
    b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1]> (b, w2)
    d = Relu(c)
    e = GlobalAveragePool(d)
    f = Flatten(e)
    logits = Gemm <transB = 1> (f, w3)
}
"""
WEIGHTS = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (10, 16)}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def invoke(capsys, *arguments):
    try:
        run_command([str(argument) for argument in arguments])
    except SystemExit as exit:
        return Outcome(exit.code, *capsys.readouterr())
    raise AssertionError("a command always exits")


def classifier(layer_names=("conv1", "conv2", "fc")):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(GRAPH)
    for name, shape in WEIGHTS.items():
        values = rng.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    layers = (node for node in model.graph.node if node.op_type in ("Conv", "Gemm"))
    for node, name in zip(layers, layer_names, strict=True):
        node.name = name
    return model


def write_samples(folder):
    """model.onnx, calibration.npz, images.npz, photos/ and photo.jpg."""
    rng = np.random.default_rng(1)
    onnx.save(classifier(), folder / "model.onnx")
    for name, count in ("calibration", 32), ("images", 10):
        np.savez(folder / f"{name}.npz", input=rng.standard_normal((count, 3, 16, 16), np.float32))
    (folder / "photos").mkdir()
    for path in [folder / "photo.jpg", *(folder / "photos" / f"{n}.jpg" for n in range(8))]:
        Image.fromarray(rng.integers(0, 256, (20, 24, 3), np.uint8)).save(path)
