"""The three matrix kernels in TOPS, on each device that this machine has.

    pytest bench/test_kernels.py

pytest-benchmark times whole calls, transfers included. The TOPS table is from the device's own
clock, with the inputs already there. The emulator keeps no time, so it is not among the devices.
"""

import statistics

import numpy as np
import pytest

import gq
from gq import workloads
from gq.backends.cuda.driver.detection import gpu_present

BATCHES = {"cpu": [1, 8], "cuda": [1, 8, 128] if gpu_present() else []}
LAYERS = [
    "conv2d:c=3,h=224,k=64,r=7,stride=2",
    "conv2d:c=64,h=56,k=64,r=3",
    "conv2d:c=256,h=14,k=256,r=3",
    "conv2d:c=256,h=14,k=1024,r=1",
    "conv2d:c=144,h=56,k=144,r=3,groups=144",
    "dense:m=1,n=1000,k=2048",
    "dense:m=128,n=3072,k=768",
    "dense:m=197,n=768,k=3072",
    "batch_matmul:b=12,m=128,n=128,k=64",
    "batch_matmul:b=12,m=197,n=64,k=197",
]


@pytest.fixture(scope="module")
def table(request):
    rows = []
    yield rows
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(f"\n\n{'layer':42}{'device':>7}{'batch':>7}{'ms':>10}{'TOPS':>10}", *rows, sep="\n")


@pytest.mark.benchmark(max_time=0.2)
@pytest.mark.parametrize(("device", "batch"), [(d, n) for d in BATCHES for n in BATCHES[d]])
@pytest.mark.parametrize("layer", LAYERS)
def test_kernel(benchmark, table, layer, device, batch):
    model = workloads.parse_layer(layer)
    engine = gq.build(model, device)
    inputs = workloads.random_inputs(model.main, {"batch": batch})
    last_sample = {name: array[-1:] for name, array in inputs.items()}
    expected = gq.build(model, "reference").run(last_sample)["output"]
    np.testing.assert_array_equal(engine.run(inputs)["output"][-1:], expected)

    benchmark.group = f"{layer.partition(':')[0]} on {device}"
    benchmark(engine.run, inputs)
    seconds = statistics.median(engine.time(inputs, 30))
    tops = 2 * batch * gq.inspect(model).macs / seconds / 1e12
    benchmark.extra_info["tops"] = tops
    table.append(f"{layer:42}{device:>7}{batch:>7}{seconds * 1e3:>10.4f}{tops:>10.3f}")
