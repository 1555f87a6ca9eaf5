"""The operators. Importing this package registers each of them by name."""

from gq.ops.base import Composite
from gq.ops.convolution import Conv, ConvTranspose
from gq.ops.copies import pad_from_itself, repeat, repeat_along
from gq.ops.elementary import (
    Atan,
    Cos,
    FloorMod,
    HardSigmoid,
    IsNan,
    Power,
    Sin,
    Softplus,
    TanhGelu,
    TruncatedMod,
)
from gq.ops.functions import (
    Approximable,
    Clip,
    Erf,
    Exp,
    Gelu,
    HardSwish,
    Log,
    Relu,
    RoundAway,
    Sigmoid,
    Silu,
    Tanh,
)
from gq.ops.layers import (
    BatchFlatten,
    BiasAdd,
    Dropout,
    GlobalAvgPool,
    GroupNorm,
    InstanceNorm,
    L2Normalize,
    LeakyRelu,
    LogSoftmax,
    PRelu,
    Variance,
)
from gq.ops.layout import LayoutTransform, relayout
from gq.ops.matrix import BatchMatmul, Dense, MatrixOp
from gq.ops.movement import (
    Arange,
    BroadcastTo,
    Concatenate,
    Gather,
    Pad,
    Reshape,
    Sizes,
    Slice,
    StopFusion,
    Transpose,
    along_axis,
    broadcast_to,
    concatenate,
    pad,
    reshape,
    size_value,
    slice_axis,
    swap_last_axes,
    transpose,
    window,
)
from gq.ops.normalization import BatchNorm, LayerNorm, Softmax
from gq.ops.onnx_nodes import AfterSizes, OnnxNodes
from gq.ops.ordering import Scan, Scatter, TopK
from gq.ops.points import Point
from gq.ops.pooling import AvgPool, Pool, with_ceil_mode
from gq.ops.prequantized import (
    QnnArithmetic,
    QnnDequantize,
    QnnLayer,
    QnnOp,
    QnnQuantize,
    QnnRequantize,
)
from gq.ops.quantized import Dequantize, Lookup, Quantize, Requantize
from gq.ops.reduction import ArgReduce, Mean, Reduce, reduce
from gq.ops.regions import CompilerBegin, CompilerEnd, Marker, Offloaded
from gq.ops.resize import Resize
from gq.ops.scalar import (
    Abs,
    Add,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    Cast,
    Ceil,
    Divide,
    Equal,
    Floor,
    LeftShift,
    Less,
    LessEqual,
    Maximum,
    Minimum,
    MulAdd,
    MulAddHigh,
    Multiply,
    Negative,
    Primitive,
    Reinterpret,
    RightShift,
    RoundEven,
    Sqrt,
    Subtract,
    Take,
    Where,
)
from gq.ops.windows import Window, same_padding
