"""Small random networks, and ways to measure them."""

import numpy as np

import gq
from gq import ops
from gq.ir import calls


def normal(rng, *shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def conv(rng, x, channels, size=3, *, name="", groups=1, bias=True, **options):
    fan_in = x.shape[1] // groups
    weight = normal(rng, channels, fan_in, size, size, scale=(2 / fan_in / size**2) ** 0.5)
    options.setdefault("padding", size // 2)
    y = gq.nn.conv2d(x, gq.const(weight), groups=groups, **options).named(name)
    return y + normal(rng, channels, 1, 1, scale=0.2) if bias else y


def dense(rng, x, units, name=""):
    weight = normal(rng, units, x.shape[-1], scale=x.shape[-1] ** -0.5)
    return gq.nn.dense(x, gq.const(weight)).named(name) + normal(rng, units, scale=0.2)


def image(channels=4, side=8, name="x"):
    return gq.var(name, shape=("batch", channels, side, side))


def resnet(rng):
    """A stem, a plain and a downsampling residual block, and a classifier."""
    x = gq.nn.relu(conv(rng, image(3), 16, name="stem"))
    x = gq.nn.max_pool2d(x, pool_size=3, strides=2, padding=1)
    x = gq.nn.relu(conv(rng, gq.nn.relu(conv(rng, x, 16, name="a1")), 16, name="a2") + x)
    main = conv(rng, gq.nn.relu(conv(rng, x, 32, name="b1", strides=2)), 32, name="b2")
    x = gq.nn.relu(main + conv(rng, x, 32, 1, name="shortcut", strides=2))
    return dense(rng, gq.nn.batch_flatten(gq.nn.global_avg_pool2d(x)), 10, "classifier")


def mobile_block(rng):
    """Depthwise convolution, SiLU, squeeze-and-excitation and a linear residual."""
    x = conv(rng, image(3), 8, name="stem")
    wide = gq.nn.silu(conv(rng, x, 24, 1, name="expand"))
    wide = gq.nn.silu(conv(rng, wide, 24, groups=24, name="depthwise"))
    squeezed = gq.nn.silu(conv(rng, gq.nn.global_avg_pool2d(wide), 6, 1, name="squeeze"))
    gated = wide * gq.sigmoid(conv(rng, squeezed, 24, 1, name="excite"))
    return conv(rng, conv(rng, gated, 8, 1, name="project") + x, 4, 1, name="head")


def encoder(rng, mask=None):
    """One transformer block of two heads, on `[batch, tokens, 16]`."""
    x = gq.var("x", shape=("batch", "tokens", 16))
    batch, tokens, _ = x.shape

    def norm(y):
        return ops.LayerNorm((2,))(y, 1 + normal(rng, 16, scale=0.2), normal(rng, 16, scale=0.2))

    normed = norm(x)
    q, k, v = (
        ops.transpose(ops.reshape(dense(rng, normed, 16, n), (batch, tokens, 2, 8)), (0, 2, 1, 3))
        for n in "qkv"
    )
    scores = ops.BatchMatmul()(q, k).named("scores") * 8**-0.5
    if mask is not None:
        scores = scores + (1 - ops.reshape(mask, (batch, 1, 1, tokens))) * np.finfo("f4").min
    mixed = ops.BatchMatmul()(gq.nn.softmax(scores), ops.swap_last_axes(v)).named("mix")
    x = x + dense(rng, ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), x.shape), 16, "out")
    return x + dense(rng, gq.nn.gelu(dense(rng, norm(x), 32, "up")), 16, "down")


def samples(rng, graph, count=32):
    """Normal values for each input; a named dimension past the first has size 6."""
    params = gq.IRModule.from_expr(graph).main.params
    return {
        p.name: normal(rng, count, *(n if isinstance(n, int) else 6 for n in p.shape[1:]))
        for p in params
    }


def run(model, inputs, device="reference"):
    return list(gq.build(model, device=device).run(inputs).values())


def sqnr(exact, actual):
    noise = np.square(exact - actual, dtype=np.float64).sum()
    return 10 * np.log10(np.square(exact, dtype=np.float64).sum() / max(noise, 1e-60))


def worst_sqnr(graph, quantized, inputs):
    return min(map(sqnr, run(graph, inputs), run(quantized, inputs)))


def layers(model):
    return [call for call in calls(model.main.body) if isinstance(call.op, ops.MatrixOp)]


def float_layers(model):
    return [layer.name for layer in layers(model) if layer.type.is_float]


def find(model, op_type):
    return [call for call in calls(model.main.body) if isinstance(call.op, op_type)]
