"""Neural network layers. A weight that is a variable without a shape gets the one it needs."""

from gq.nn.activations import (
    dropout,
    fast_softmax,
    gelu,
    hardswish,
    leaky_relu,
    log_softmax,
    prelu,
    relu,
    silu,
    softmax,
)
from gq.nn.convolutions import (
    conv1d,
    conv1d_transpose,
    conv2d,
    conv2d_transpose,
    conv3d,
    conv3d_transpose,
)
from gq.nn.linear import batch_matmul, bias_add, dense, matmul
from gq.nn.movement import batch_flatten, pad, upsampling
from gq.nn.norms import batch_norm, group_norm, instance_norm, l2_normalize, layer_norm
from gq.nn.pools import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    global_avg_pool1d,
    global_avg_pool2d,
    global_avg_pool3d,
    global_max_pool1d,
    global_max_pool2d,
    global_max_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
