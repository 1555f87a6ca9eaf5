"""Operators on integers that are quantized already, and stand for `scale * (q - zero_point)`."""

from gq.qnn import op, transform
from gq.qnn.op import (
    add,
    batch_matmul,
    concatenate,
    conv2d,
    dense,
    dequantize,
    mul,
    quantize,
    requantize,
    subtract,
)
from gq.qnn.shifting import shift_quantize
