"""Writing arithmetic, activations and roundings."""

import numpy as np

from gq import ops
from gq.formats.onnx.exporter.table import nearest, on_floats, wide, writes
from gq.formats.onnx.exporter.writer import Writer
from gq.formats.onnx.schemas import element_type
from gq.ir import Call, Constant, Expr, Op
from gq.ir.types import BYTE_DTYPES
from gq.ops.base import limits

_ARITHMETIC = {
    ops.Add: "Add",
    ops.Subtract: "Sub",
    ops.Multiply: "Mul",
    ops.Divide: "Div",
    ops.Maximum: "Max",
    ops.Minimum: "Min",
    ops.Negative: "Neg",
    ops.Abs: "Abs",
}
_COMPARISONS = {ops.Equal: "Equal", ops.Less: "Less", ops.LessEqual: "LessOrEqual"}
_LOGIC = {ops.BitwiseAnd: "And", ops.BitwiseOr: "Or", ops.BitwiseXor: "Xor"}
_FLOAT_FUNCTIONS = {
    ops.Atan: "Atan",
    ops.Ceil: "Ceil",
    ops.Cos: "Cos",
    ops.Erf: "Erf",
    ops.Exp: "Exp",
    ops.Floor: "Floor",
    ops.Gelu: "Gelu",
    ops.HardSwish: "HardSwish",
    ops.IsNan: "IsNaN",
    ops.Log: "Log",
    ops.Power: "Pow",
    ops.Relu: "Relu",
    ops.RoundEven: "Round",
    ops.Sigmoid: "Sigmoid",
    ops.Sin: "Sin",
    ops.Softplus: "Softplus",
    ops.Sqrt: "Sqrt",
    ops.Tanh: "Tanh",
}


@writes(*_ARITHMETIC)
def arithmetic(out: Writer, op: Op, *operands: Expr) -> str:
    match op, operands:
        case ops.Add(), (Call(ops.Conv()) as conv, addend) if bias := _bias(out, conv, addend):
            return out.add_like(conv, bias)
        case ops.Maximum(), (Constant() as floor, x) if x.type.is_float:
            return out.add("Where", out.add("Less", floor, x), x, floor)  # NaN gives the floor
    dtype = operands[0].dtype
    result = out.add(nearest(_ARITHMETIC, op), *(out.cast(x, dtype, wide(dtype)) for x in operands))
    return out.cast(result, wide(dtype), dtype)


def _bias(out: Writer, conv: Call, addend: Expr) -> str | None:
    """The addend as a convolution's third operand. A runtime would round a float one to int32."""
    if addend.shape != conv.shape[1:2] + (1,) * (conv.type.rank - 2):
        return None
    match addend:
        case Constant(values) if isinstance(conv.args[1], Constant):
            return out.name(values.ravel())
        case Call(ops.Reshape(), (Call(ops.Dequantize()) as vector,)) if vector.type.rank == 1:
            return out.name(vector)
    return None


@writes(*_COMPARISONS)
def comparison(out: Writer, op: Op, *operands: Expr) -> str:
    widened = (out.cast(x, x.dtype, wide(x.dtype)) for x in operands)
    return out.add(nearest(_COMPARISONS, op), *widened)


@writes(*_LOGIC)
def logic(out: Writer, op: Op, a: Expr, b: Expr) -> str:
    return out.add(("" if a.dtype == "bool" else "Bitwise") + nearest(_LOGIC, op), a, b)


@writes(ops.LeftShift, ops.RightShift)
def shift(out: Writer, op: Op, x: Expr, count: Expr) -> str:
    """ONNX shifts only unsigned integers, so a negative one is complemented on the way right."""
    bits, value = (out.cast(operand, x.dtype, "uint64") for operand in (count, x))
    if isinstance(op, ops.LeftShift):
        return out.cast(out.add("BitShift", value, bits, direction="LEFT"), "uint64", x.dtype)
    is_signed = x.dtype.startswith("int")
    signs = out.add("BitShift", value, np.uint64(63 if is_signed else 64), direction="RIGHT")
    mask = out.add("Mul", signs, np.uint64(2**64 - 1))
    shifted = out.add("BitShift", out.add("BitwiseXor", value, mask), bits, direction="RIGHT")
    return out.cast(out.add("BitwiseXor", shifted, mask), "uint64", x.dtype)


@writes(ops.MulAdd)
def multiply_add(out: Writer, op: Op, a: Expr, b: Expr, c: Expr) -> str:
    return out.add("Add", out.add("Mul", a, b), c)


@writes(ops.MulAddHigh)
def multiply_add_high(out: Writer, op: Op, addend: Expr, *pairs: Expr) -> str:
    total = out.name(addend)
    for pair in zip(pairs[::2], pairs[1::2], strict=True):
        product = out.add("Mul", *(out.cast(x, "int32", "int64") for x in pair))
        total = out.add("Add", total, product)
    return out.cast(out.floor_divide(total, out.name(np.int64(2**32))), "int64", "int32")


@writes(ops.Where)
def where(out: Writer, op: Op, condition: Expr, a: Expr, b: Expr) -> str:
    choices = (out.cast(x, x.dtype, wide(x.dtype)) for x in (a, b))
    return out.cast(out.add("Where", condition, *choices), wide(a.dtype), a.dtype)


@writes(ops.Cast)
def cast(out: Writer, op: ops.Cast, x: Expr) -> str:
    return out.add("Cast", x, to=element_type(op.dtype))


@writes(*_FLOAT_FUNCTIONS, when=on_floats)
def float_function(out: Writer, op: Op, *operands: Expr) -> str:
    return out.add(nearest(_FLOAT_FUNCTIONS, op), *operands)


@writes(ops.Silu)
def silu(out: Writer, op: Op, x: Expr) -> str:
    return out.add("Mul", x, out.add("Sigmoid", x))


@writes(ops.TanhGelu)
def tanh_gelu(out: Writer, op: Op, x: Expr) -> str:
    return out.add("Gelu", x, approximate="tanh")


@writes(ops.HardSigmoid)
def hard_sigmoid(out: Writer, op: ops.HardSigmoid, x: Expr) -> str:
    return out.add("HardSigmoid", x, alpha=float(op.slope), beta=float(op.offset))


@writes(ops.Clip, when=lambda op, x: x.dtype == "float32" and op.a_min <= op.a_max)
def clip(out: Writer, op: ops.Clip, x: Expr) -> str:
    with np.errstate(over="ignore"):
        return out.add("Clip", x, np.float32(op.a_min), np.float32(op.a_max))


@writes(ops.Dequantize, when=lambda op, q, *rest: _linear_parameters(q, q.dtype, *rest))
def dequantize(out: Writer, op: Op, q: Expr, scale: Expr, zero_point: Expr) -> str:
    *parameters, axis = _linear_parameters(q, q.dtype, scale, zero_point)
    return out.add("DequantizeLinear", q, *parameters, axis=axis)


@writes(ops.Quantize)
def quantize(out: Writer, op: ops.Quantize, x: Expr, scale: Expr, zero_point: Expr) -> str:
    if op.dtype not in BYTE_DTYPES or op.ties_away:
        return _spelled_out(out, op, x, scale, zero_point)
    divisor, steps = scale, out.name(x)
    if op.reciprocal or not _linear_parameters(x, op.dtype, scale, zero_point):
        is_one = isinstance(scale, Constant) and scale.shape == () and scale.data == 1
        steps = steps if is_one else out.add("Mul" if op.reciprocal else "Div", x, scale)
        divisor = Constant(np.float32(1))
    if not (found := _linear_parameters(x, op.dtype, divisor, zero_point)):
        return _spelled_out(out, op, x, scale, zero_point)
    *parameters, axis = found
    q = out.add("QuantizeLinear", steps, *parameters, axis=axis)
    if (op.low, op.high) == limits(op.dtype):
        return q
    return out.add("Clip", q, np.array(op.low, op.dtype), np.array(op.high, op.dtype))


def _spelled_out(out: Writer, op: ops.Quantize, x: Expr, scale: Expr, zero_point: Expr) -> str:
    steps = out.cast(out.add("Mul" if op.reciprocal else "Div", x, scale), "float32", "float64")
    if op.ties_away:
        steps = out.add("Mul", steps, np.float64(1 + 2**-40))  # moves only ties past a half
    shifted = out.add("Add", out.add("Round", steps), out.cast(zero_point, "int32", "float64"))
    clipped = out.add("Clip", shifted, np.float64(op.low), np.float64(op.high))
    return out.cast(clipped, "float64", op.dtype)


def _linear_parameters(x: Expr, dtype: str, scale: Expr, zero_point: Expr) -> tuple:
    """The scale, zero point and axis of a QuantizeLinear or its inverse, if there is one."""
    if not isinstance(scale, Constant) or not isinstance(zero_point, Constant):
        return ()
    scales, zeros = np.broadcast_arrays(scale.data, zero_point.data)
    low, high = limits(dtype) if dtype in BYTE_DTYPES else (0, 0)
    is_bias = dtype == "int32" and isinstance(x, Constant)
    if not (dtype in BYTE_DTYPES or is_bias) or scale.dtype != "float32" or not scales.size:
        return ()
    if zeros.min() < low or zeros.max() > high or scales.ndim > x.type.rank:
        return ()
    if scales.size == 1:
        return scales.reshape(()), zeros.reshape(()).astype(dtype), None
    axis = int(np.argmax(scales.shape)) + x.type.rank - scales.ndim
    return (
        (scales.ravel(), zeros.ravel().astype(dtype), axis) if x.shape[axis] == scales.size else ()
    )
