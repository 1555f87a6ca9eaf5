import gc
import resource
from pathlib import Path

import numpy as np
import pytest

import gq
from gq import workloads

MODEL = workloads.dense(n=1024, k=64)
ROWS = np.ones((1200, 1, 64), np.uint8)


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=pytest.mark.slow)])
def test_ten_thousand_calls(device):
    engine = gq.build(MODEL, device)
    for _ in range(100):
        engine(ROWS[:2])
    before = resident_megabytes()
    for _ in range(10_000):
        engine(ROWS[:2])
    assert resident_megabytes() - before < 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=pytest.mark.slow)])
def test_a_thousand_shapes(device):
    engine = gq.build(MODEL, device)
    for batch in [*range(1, 70), *range(1100, 1200)]:
        engine(ROWS[:batch])
    before = resident_megabytes()
    for batch in range(100, 1100):
        engine(ROWS[:batch])
    assert resident_megabytes() - before < 30  # a plan kept for each would hold 600 MB
