"""Pre-activation ResNets for ImageNet-sized images, untrained."""

from collections.abc import Sequence

from gq import nn
from gq.errors import ConfigError
from gq.frontend.values import var
from gq.ir import Expr, Function, IRModule
from gq.ir.arrays import NDArray
from gq.testing import layers
from gq.testing.init import create_workload

_UNITS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


def get_net(
    batch_size: int,
    num_classes: int,
    num_layers: int = 50,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
) -> Function:
    if num_layers not in _UNITS:
        raise ConfigError(f"num_layers is one of {list(_UNITS)}, not {num_layers}")
    x = _conv(var("data", shape=(batch_size, *image_shape), dtype=dtype), "conv0", 64, 7, 2)
    x = nn.max_pool2d(_activate(x, "bn0"), pool_size=3, strides=2, padding=1)
    for stage, count in enumerate(_UNITS[num_layers]):
        width = 64 << stage
        plan = [(width, 3)] * 2 if num_layers < 50 else [(width, 1), (width, 3), (4 * width, 1)]
        for unit in range(count):
            x = _unit(x, f"stage{stage + 1}_unit{unit + 1}", plan, 2 if stage and not unit else 1)
    features = nn.batch_flatten(nn.global_avg_pool2d(_activate(x, "bn1")))
    logits = layers.dense_add_bias(features, units=num_classes, name="fc1")
    return IRModule.from_expr(nn.softmax(logits)).main


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    num_layers: int = 18,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
) -> tuple[IRModule, dict[str, NDArray]]:
    """The module and its parameters."""
    return create_workload(get_net(batch_size, num_classes, num_layers, image_shape, dtype))


def _unit(x: Expr, name: str, plan: list[tuple[int, int]], stride: int) -> Expr:
    """A residual unit, whose convolutions have the channels and kernel sizes in `plan`."""
    y = activated = _activate(x, f"{name}_bn1")
    for index, (channels, size) in enumerate(plan, 1):
        y = y if index == 1 else _activate(y, f"{name}_bn{index}")
        y = _conv(y, f"{name}_conv{index}", channels, size, stride if index == 1 else 1)
    return y + (x if x.shape == y.shape else _conv(activated, f"{name}_sc", plan[-1][0], 1, stride))


def _conv(x: Expr, name: str, channels: int, size: int, stride: int) -> Expr:
    geometry = {"kernel_size": size, "strides": stride, "padding": size // 2}
    return layers.conv2d(x, None, name=name, channels=channels, **geometry)


def _activate(x: Expr, name: str) -> Expr:
    return nn.relu(layers.batch_norm_infer(x, name=name, epsilon=2e-5))
