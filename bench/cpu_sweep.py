"""Single int8 layers of awkward shapes on the CPU, against onnxruntime.

    python -m bench.cpu_sweep [--threads N] [--cli] [LAYER ...]

Both sides take and give channels-last bytes. `--cli` also times each layer by `gq bench`. The exit
status is 1 if any layer is under 0.8 of onnxruntime's speed.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import gq
from bench import peers
from bench.turns import median_seconds, print_header, print_row
from gq import ops, workloads
from gq.ir import Call, calls, evaluate

FLOOR = 0.8
LAYERS = [
    "conv2d:c=3,h=299,k=32,r=3,stride=2,pad=0",
    "conv2d:c=1,h=28,k=6,r=5",
    "conv2d:c=7,h=33,k=13,r=3",
    "conv2d:c=33,h=41,k=67,r=3",
    "conv2d:c=130,h=19,k=250,r=1",
    "conv2d:c=128,h=17,k=192,r=1,s=7",
    "conv2d:c=128,h=17,k=192,r=7,s=1",
    "conv2d:c=48,h=35,k=64,r=5",
    "conv2d:c=3,h=227,k=96,r=11,stride=4",
    "conv2d:c=256,h=33,k=256,r=3,dilation=2",
    "conv2d:c=320,h=33,k=128,r=3,dilation=12",
    "conv2d:c=128,h=56,k=128,r=3,groups=32",
    "conv2d:c=240,h=28,k=240,r=1,groups=3",
    "conv2d:c=32,h=56,k=64,r=3,groups=32",
    "conv2d:c=58,h=28,k=58,r=3,groups=58",
    "conv2d:c=8,h=128,k=8,r=3,groups=8",
    "conv2d:c=96,h=56,k=96,r=7,groups=96",
    "conv2d:c=256,h=32,k=256,r=3,groups=256,dilation=4",
    "conv2d:c=64,h=1,w=4000,k=64,r=1,s=31,groups=64",
    "conv2d:c=64,h=1,w=16000,k=64,r=1,s=9",
    "conv2d:c=4,h=4,k=4,r=3",
    "conv2d:c=512,h=2,k=512,r=3",
    "conv2d:c=16,h=720,w=1280,k=16,r=3",
    "conv2d:c=32,h=512,k=3,r=3",
    "conv2d:c=64,h=256,k=1,r=1",
    "conv2d:c=2048,h=10,k=512,r=3",
    "dense:m=1,n=4096,k=4096",
    "dense:m=1,n=10,k=64",
    "dense:m=3,n=1000,k=1001",
    "dense:m=16,n=64,k=50000",
    "dense:m=20000,n=1,k=256",
    "dense:m=20000,n=8,k=8",
    "dense:m=4096,n=4096,k=16",
    "dense:m=1000,n=1000,k=1000",
    "batch_matmul:b=12,m=128,n=128,k=64",
    "batch_matmul:b=32,m=1,n=512,k=128",
    "batch_matmul:b=512,m=7,n=7,k=32",
    "batch_matmul:b=1,m=513,n=515,k=517",
]


def onnx_twin(layer: gq.IRModule, inputs: peers.Batch) -> onnx.ModelProto:
    """The layer in onnxruntime's fused operators, with the same scales but no bias."""
    [requantize] = [c for c in calls(layer.main.body) if isinstance(c.op, ops.Requantize)]
    _, shift, product, multiplier = requantize.args
    scales = evaluate(multiplier, {}).ravel() / 2.0 ** evaluate(shift, {})
    constants = {"one": np.float32(1), "zero": np.uint8(0), "middle": np.uint8(128)}
    constants |= {"scales": scales.astype(np.float32), "zeros": np.zeros(len(scales), np.int8)}
    nodes = _nodes(product, constants)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    result = helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, None)
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "layer", declared, [result], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def _nodes(product: Call, constants: dict[str, np.ndarray]) -> list[onnx.NodeProto]:
    def operands(x: str, w: str) -> list[str]:
        return [x, "one", "zero", w, "scales", "zeros", "one", "middle"]

    if isinstance(product.op, ops.BatchMatmul):
        constants.update(scales=constants["scales"].mean(), zeros=np.int8(0))
        return [helper.make_node("QLinearMatMul", operands("a", "b"), ["y"])]
    weights, conv = product.args[1].data, product.op
    if isinstance(conv, ops.Dense):
        constants["w"] = weights.T
        return [helper.make_node("QLinearMatMul", operands("x", "w"), ["y"])]
    constants["w"] = weights
    window = {"strides": conv.strides, "pads": conv.padding, "dilations": conv.dilation}
    # onnxruntime computes channels-last, so its optimiser removes both transposes.
    return [
        helper.make_node("Transpose", ["x"], ["first"], perm=(0, 3, 1, 2)),
        helper.make_node("QLinearConv", operands("first", "w"), ["z"], group=conv.groups, **window),
        helper.make_node("Transpose", ["z"], ["y"], perm=(0, 2, 3, 1)),
    ]


def cli_seconds(text: str, threads: int) -> float:
    options = ["--device", "cpu", "--threads", str(threads), "--seconds", "0.1", "--json"]
    report = subprocess.check_output([sys.executable, "-m", "gq", "bench", text, *options])
    return json.loads(report)["timings"][0]["median_ms"] / 1e3


def compare(text: str, threads: int, scratch: Path) -> dict[str, float]:
    layer = workloads.parse_layer(text)
    inputs = workloads.random_inputs(layer.main, {"batch": 1})
    engine = gq.build(layer, device="cpu", threads=threads)
    [ours], [exact] = (
        e.run(inputs).values() for e in (engine, gq.build(layer, device="reference"))
    )
    np.testing.assert_array_equal(ours, exact)
    # ONNX takes a right-hand matrix the other way round.
    theirs = {name: x.mT.copy() if name == "b" else x for name, x in inputs.items()}
    onnx.save(onnx_twin(layer, theirs), scratch / "layer.onnx")
    peer = peers.open_model(scratch / "layer.onnx", threads)
    rows = (y.reshape(-1, y.shape[-1]).astype(float) for y in (ours, peer(theirs)))
    biases = np.subtract(*rows)
    assert np.median(np.abs(biases - np.median(biases, axis=0))) < 16, "the layers differ"
    rivals = {"gq": functools.partial(engine.run, inputs), "ort": functools.partial(peer, theirs)}
    return median_seconds(rivals, rounds=7, turn_seconds=0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=LAYERS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cli", action="store_true")
    options = parser.parse_args()
    print_header("Layer", "gq µs", "onnxruntime µs", "Speed-up", *["By the CLI"] * options.cli)
    ratios = []
    for text in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = compare(text, options.threads, Path(scratch)).values()
        found = [theirs / ours] + (
            [theirs / cli_seconds(text, options.threads)] if options.cli else []
        )
        print_row(text, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", *(f"{r:.2f}x" for r in found))
        ratios.append(min(found))
    print(f"\nWorst {min(ratios):.2f}x, geometric mean {np.exp(np.log(ratios).mean()):.2f}x")
    sys.exit(min(ratios) < FLOOR)


if __name__ == "__main__":
    main()
