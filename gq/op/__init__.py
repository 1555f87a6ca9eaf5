"""The tensor operators, which `gq` itself also exports, and the hooks that operators carry."""

from gq import nn
from gq.frontend.elementwise import (
    abs, add, atan, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, cast, cast_like, ceil, clip,
    copy, cos, divide, equal, erf, exp, floor, floor_divide, floor_mod, greater, greater_equal,
    isnan, left_shift, less, less_equal, log, log2, logical_and, logical_not, logical_or,
    logical_xor, maximum, minimum, mod, multiply, negative, not_equal, power, reinterpret,
    right_shift, round, rsqrt, sigmoid, sign, sin, sqrt, subtract, tanh, trunc, where,
)  # fmt: skip
from gq.frontend.reductions import (
    all, any, argmax, argmin, max, mean, mean_variance, min, prod, std, sum, variance,
)  # fmt: skip
from gq.frontend.shapes import (
    broadcast_to, broadcast_to_like, concatenate, expand_dims, layout_transform, repeat, reshape,
    reshape_like, reverse, slice_like, split, squeeze, stack, strided_slice, take, tile, transpose,
)  # fmt: skip
from gq.frontend.values import (
    arange, full, full_like, ones, ones_like, shape_of, zeros, zeros_like,
)  # fmt: skip
