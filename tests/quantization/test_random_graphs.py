"""Random graphs keep their values, and their simulation keeps their bits."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import gq
from gq import ops
from gq.quantization import annotate, calibrate, realize
from tests.quantization.networks import conv, dense, image, normal, run, samples, worst_sqnr

WINDOW = {"pool_size": 3, "padding": 1}


def per_channel(rng):
    return rng.uniform(0.5, 2, (4, 1, 1)).astype(np.float32) * rng.choice(
        np.float32([-1, 1]), (4, 1, 1)
    )


def shuffled(x):
    halves = ops.reshape(x, (x.shape[0], 2, 2, 4, 4))
    return ops.reshape(ops.transpose(halves, (0, 2, 1, 3, 4)), x.shape)


# Each makes a tensor of shape [batch, 4, 4, 4] from two earlier ones.
STEPS = [
    lambda rng, x, y: conv(rng, x, 4),
    lambda rng, x, y: conv(rng, x, 4, 1),
    lambda rng, x, y: conv(rng, x, 4, groups=4),
    lambda rng, x, y: conv(rng, gq.concatenate([x, y], 1), 4),
    lambda rng, x, y: conv(rng, ops.window(x, 1, 1, 2), 4) + conv(rng, ops.window(x, 1, 2, 2), 4),
    lambda rng, x, y: conv(rng, ops.pad(x, (0, 0, 1, 1), (0, 0, 1, 1), 0.5), 4, padding=0),
    lambda rng, x, y: dense(rng, x, 4),
    lambda rng, x, y: ops.BatchMatmul()(gq.tanh(x), y) * 0.5,
    lambda rng, x, y: gq.nn.relu(x),
    lambda rng, x, y: gq.clip(x, -1, 2),
    lambda rng, x, y: gq.nn.silu(x),
    lambda rng, x, y: x + y,
    lambda rng, x, y: x - y * 0.5,
    lambda rng, x, y: normal(rng, 4, 1, 1) - x,
    lambda rng, x, y: x * per_channel(rng),
    lambda rng, x, y: x / per_channel(rng),
    lambda rng, x, y: x * gq.sigmoid(conv(rng, gq.nn.global_avg_pool2d(y), 4, 1)),
    lambda rng, x, y: gq.nn.max_pool2d(x, **WINDOW),
    lambda rng, x, y: gq.nn.avg_pool2d(x, count_include_pad=bool(rng.integers(2)), **WINDOW),
    lambda rng, x, y: ops.transpose(x, (0, 2, 3, 1)),
    lambda rng, x, y: ops.slice_axis(x, 1, None, None, -1),
    lambda rng, x, y: shuffled(x),
]
CONFIGS = [
    gq.qconfig(),
    gq.qconfig(dtype_input="int8", channel_scales=False, rounding="TONEAREST"),
    gq.qconfig(preset="relay", calibrate_mode="percentile", skip_conv_layers=[]),
    gq.qconfig(preset="relay", calibrate_mode="percentile", stop_at_global_pool=False),
]


def random_graph(rng):
    values = [conv(rng, image(4, 4), 4)]
    for _ in range(8):
        step = STEPS[rng.integers(len(STEPS))]
        values.append(step(rng, values[-1], values[rng.integers(len(values))]))
    return gq.Tuple([conv(rng, values[-1], 4), values[rng.integers(len(values))]])


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(CONFIGS))
def test_random_graphs(seed, config):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng)
    data, marked = samples(rng, graph, 16), annotate(graph, config=config)
    table = calibrate(marked, data, config)
    model = realize(marked, table, config)
    assert worst_sqnr(graph, model, data) > 18
    simulated = realize(marked, table, gq.qconfig(**{**vars(config), "do_simulation": True}))
    for actual, expected in zip(run(simulated, data), run(model, data), strict=True):
        np.testing.assert_array_equal(actual, expected)
