import numpy as np
import pytest

import gq
from gq.errors import ConfigError, UnsupportedError

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("torch")


def test_a_module_loads_in_evaluation_mode_with_a_dynamic_batch(torch):
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2)
    module = nn.Sequential(*layers)
    engine = gq.build(gq.load(module, np.zeros((1, 3, 4, 4))), "reference")
    assert module.training
    x = torch.randn(5, 3, 4, 4)
    np.testing.assert_allclose(engine(x), module.eval()(x).detach(), atol=1e-5)


def test_examples_by_name_keep_the_sequence_dynamic(torch):
    module = torch.nn.Embedding(9, 4)
    engine = gq.build(gq.load(module, {"input": torch.ones(2, 3, dtype=torch.long)}), "reference")
    ids = torch.arange(7)[None]
    assert str(engine.inputs["input"].shape) == "(batch, sequence)"
    np.testing.assert_array_equal(engine.run({"input": ids})["output"], module(ids).detach())


def test_mistakes_get_one_message(torch):
    with pytest.raises(ConfigError, match="example inputs"):
        gq.load(torch.nn.ReLU())
    with pytest.raises(UnsupportedError, match="cannot export Linear"):
        gq.load(torch.nn.Linear(3, 2), torch.ones(2, 5))
