"""A quantizer that needs no calibration: it takes a power-of-two scale from the data as it runs."""

import numpy as np

from gq import ops
from gq.frontend.building import TupleWrapper, builder
from gq.ir import Constant, Expr, require
from gq.ops.base import limits


@builder
def shift_quantize(data: Expr, target_bits: int = 7) -> TupleWrapper:
    """Int32 `data` as int8; and the scalars `max|data|`, `min(data)` and `shift`.

    `shift = max(ceil(log2(max|data|)) - target_bits, 0)`, and the int8 values are `data / 2^shift`,
    truncated toward zero and clipped.
    """
    require(data.dtype == "int32", "it takes int32")
    require(1 <= target_bits <= 30, "target_bits must be from 1 to 30")
    lowest = ops.reduce("min", data, None)
    # In int64, because the lowest int32 has no negative.
    largest = ops.Maximum()(ops.reduce("max", data, None).astype("int64"), -lowest.astype("int64"))
    powers = Constant(1 << np.arange(target_bits, 32, dtype=np.int64))
    shift = ops.reduce("sum", (powers < largest).astype("int32"), None)
    narrow = ops.Clip(*limits("int8"))(data / ops.LeftShift()(1, shift)).astype("int8")
    return TupleWrapper(
        [narrow, ops.Clip(*limits("int32"))(largest).astype("int32"), lowest, shift]
    )
