"""Pin, on a CPU in CI, the very bits that the GPU will give in production.

    pytest examples/test_pinned_bits.py

For a model of your own, keep its .gq file in the repository and change `MODEL`, `inputs` and
`DIGEST`. Pin the saved file's outputs, not the quantizer's: calibration runs in float, so it may
choose slightly different scales on another machine.
"""

import hashlib
from pathlib import Path

import pytest

import gq
from gq.demo import load_digits

MODEL = Path(__file__).with_name("digits.gq")
DIGEST = "6e53f82f96f70eaef5ca879b71d5fbc5dcf50a2a8734289b55d3bea1ded85737"


@pytest.fixture
def inputs():
    _, images, _ = load_digits()
    return images[:32]


def test_the_model_promises_identical_bits():
    assert gq.inspect(MODEL).identical_bits


@pytest.mark.parametrize("device", ["cpu", "auto"])  # "auto" is the GPU, where there is one
def test_the_outputs_have_not_changed(device, inputs):
    logits = gq.build(gq.load(MODEL), device)(inputs)
    assert hashlib.sha256(logits.tobytes()).hexdigest() == DIGEST
