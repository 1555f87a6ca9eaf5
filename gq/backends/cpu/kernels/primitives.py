"""The scalar primitives of `gq.ops.scalar` on vectors, with the reference's bits.

A bool is a vector of `i1`. Lanes past the end of an array hold junk, so nothing here may trap.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gq.backends.cpu.kernels.builder import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    Code,
    Value,
    element,
    vector,
)
from gq.ops import scalar

_PLAIN = {
    scalar.Add: ("add", "fadd"),
    scalar.Subtract: ("sub", "fsub"),
    scalar.Multiply: ("mul", "fmul"),
    scalar.Negative: ("neg", "fneg"),
    scalar.BitwiseAnd: ("and_", ""),
    scalar.BitwiseOr: ("or_", ""),
    scalar.BitwiseXor: ("xor", ""),
}
_FLOAT_FUNCTIONS = {
    scalar.Sqrt: "sqrt",
    scalar.Floor: "floor",
    scalar.Ceil: "ceil",
    scalar.RoundEven: "rint",
    scalar.Abs: "fabs",
}
_COMPARISONS = {scalar.Equal: "==", scalar.Less: "<", scalar.LessEqual: "<="}


def constant(code: Code, value: np.generic, lanes: int) -> Value:
    if value.dtype == bool:
        return code.splat(I1(int(value)), lanes)
    bits = f"int{8 * value.itemsize}"
    pattern = code.splat(element(bits)(int(value.view(bits))), lanes)
    return code.view(pattern, element(value.dtype.name))


def from_memory(code: Code, stored: Value, dtype: str) -> Value:
    return code.ir.icmp_unsigned("!=", stored, stored.type(None)) if dtype == "bool" else stored


def to_memory(code: Code, value: Value, dtype: str) -> Value:
    return code.widen(value, "uint8", I8) if dtype == "bool" else value


def apply(code: Code, op: scalar.Primitive, dtype: str, args: Sequence[Value]) -> Value:
    """`op(*args)`, where `dtype` is that of the last operand."""
    kind, is_float = type(op), dtype.startswith("float")
    if kind in _PLAIN:
        if kind is scalar.Negative and not is_float:
            return code.ir.sub(args[0].type(None), args[0])
        return getattr(code.ir, _PLAIN[kind][is_float])(*args)
    if kind in _COMPARISONS:
        return _compare(code, _COMPARISONS[kind], dtype, *args)
    if is_float and kind in _FLOAT_FUNCTIONS:
        return code.overloaded(_FLOAT_FUNCTIONS[kind], *args)
    match op:
        case scalar.Maximum():
            return code.ir.select(_compare(code, "<", dtype, *args), args[1], args[0])
        case scalar.Minimum():
            return code.ir.select(_compare(code, "<", dtype, *args[::-1]), args[1], args[0])
        case scalar.Abs():
            return args[0] if dtype[0] == "u" else code.overloaded("abs", args[0], I1(0))
        case scalar.Divide():
            return code.ir.fdiv(*args) if is_float else _divide(code, dtype, *args)
        case scalar.LeftShift() | scalar.RightShift():
            return _shift(code, kind is scalar.LeftShift, dtype, *args)
        case scalar.Where():
            return code.ir.select(*args)
        case scalar.Cast(dtype=target):
            return cast(code, args[0], dtype, target)
        case scalar.Reinterpret(dtype=target):
            return code.view(args[0], element(target))
        case scalar.MulAdd():
            return code.overloaded("fma", *args) if code.isa.has_fma else _mul_add(code, *args)
        case scalar.MulAddHigh():
            return _mul_add_high(code, *args)
    raise NotImplementedError(f"the CPU backend does not spell {op.name}")


def _compare(code: Code, symbol: str, dtype: str, a: Value, b: Value) -> Value:
    comparers = {"f": code.ir.fcmp_ordered, "i": code.ir.icmp_signed}
    return comparers.get(dtype[0], code.ir.icmp_unsigned)(symbol, a, b)


def _divide(code: Code, dtype: str, a: Value, b: Value) -> Value:
    ir, zero, one = code.ir, a.type(None), code.like(a, 1)
    by_zero = ir.icmp_signed("==", b, zero)
    divisor = ir.select(by_zero, one, b)
    if dtype[0] == "u":
        return ir.select(by_zero, zero, ir.udiv(a, divisor))
    negates = ir.icmp_signed("==", b, code.like(b, -1))
    quotient = ir.select(negates, ir.sub(zero, a), ir.sdiv(a, ir.select(negates, one, divisor)))
    return ir.select(by_zero, zero, quotient)


def _shift(code: Code, left: bool, dtype: str, x: Value, count: Value) -> Value:
    largest = code.like(x, x.type.element.width - 1)
    if not left and dtype[0] == "i":
        return code.ir.ashr(x, code.overloaded("umin", count, largest))
    shifted = code.ir.shl(x, count) if left else code.ir.lshr(x, count)
    return code.ir.select(code.ir.icmp_unsigned("<=", count, largest), shifted, x.type(None))


def cast(code: Code, x: Value, source: str, target: str) -> Value:
    ir, kind = code.ir, vector(element(target), x.type.count)
    if source == target:
        return x
    if source == "float16":
        return _from_half(code, x)
    if target == "float16":
        return _to_half(code, x)
    if target == "bool":
        differs = ir.fcmp_unordered if source[0] == "f" else ir.icmp_unsigned
        return differs("!=", x, x.type(None))
    if source[0] == target[0] == "f":
        return ir.fpext(x, kind) if target == "float64" else ir.fptrunc(x, kind)
    if source[0] == "f":
        return _truncate(code, x, source, target)
    if target[0] == "f":
        return ir.sitofp(x, kind) if source[0] == "i" else ir.uitofp(x, kind)
    if x.type.element.width < kind.element.width:
        return ir.sext(x, kind) if source[0] == "i" else ir.zext(x, kind)
    if kind.element == I8 and can_pack(code, x):
        return pack_bytes(code, ir.and_(x, code.like(x, 255)), "uint8")
    return ir.trunc(x, kind)


def _truncate(code: Code, x: Value, source: str, target: str) -> Value:
    """LLVM's own saturating conversion works lane by lane on x86."""
    ir, limits, lanes = code.ir, np.iinfo(target), x.type.count
    kind = vector(element(target), lanes)
    low, beyond = (
        constant(code, np.dtype(source).type(bound), lanes)
        for bound in (float(limits.min), float(limits.max + 1))
    )
    convert = ir.fptosi if target[0] == "i" else ir.fptoui
    inside = convert(ir.select(ir.fcmp_ordered("<", x, low), low, x), kind)
    highest = constant(code, np.dtype(target).type(limits.max), lanes)
    saturated = ir.select(ir.fcmp_ordered(">=", x, beyond), highest, inside)
    return ir.select(ir.fcmp_ordered("==", x, x), saturated, kind(None))


def _from_half(code: Code, half: Value) -> Value:
    """Done on the bits, since not every processor has the instruction."""
    ir, bits = code.ir, code.widen(half, "uint16", I32)
    magnitude = ir.shl(ir.and_(bits, code.like(bits, 0x7FFF)), code.like(bits, 13))
    unscaled = code.view(magnitude, F32)
    finite = code.view(ir.fmul(unscaled, code.like(unscaled, 2.0**112)), I32)
    is_special = ir.icmp_signed(">=", magnitude, code.like(bits, 0x7C00 << 13))
    result = ir.select(is_special, ir.or_(magnitude, code.like(bits, 0x7F800000)), finite)
    sign = ir.shl(ir.and_(bits, code.like(bits, 0x8000)), code.like(bits, 16))
    return code.view(ir.or_(result, sign), F32)


def _to_half(code: Code, x: Value) -> Value:
    ir, magnitude = code.ir, code.overloaded("fabs", x)
    bits = code.view(magnitude, I32)

    def number(value: int) -> Value:
        return code.like(bits, value)

    # Adding 0.5 rounds a subnormal half into the low bits.
    tiny = ir.sub(code.view(ir.fadd(magnitude, code.like(x, 0.5)), I32), number(0x3F000000))
    is_odd = ir.and_(ir.lshr(bits, number(13)), number(1))
    normal = ir.lshr(ir.add(ir.add(bits, number(0xFFF - (112 << 23))), is_odd), number(13))
    finite = ir.select(ir.icmp_signed("<", bits, number(113 << 23)), tiny, normal)
    is_nan = ir.fcmp_unordered("!=", x, x)
    result = ir.select(is_nan, number(0x7E00), code.overloaded("umin", finite, number(0x7C00)))
    sign = ir.and_(ir.lshr(code.view(x, I32), number(16)), number(0x8000))
    return ir.trunc(ir.or_(result, sign), vector(I16, x.type.count))


def can_pack(code: Code, x: Value) -> bool:
    return bool(code.isa.is_x86 and x.type == vector(I32, 4 * code.isa.lanes))


def pack_bytes(code: Code, x: Value, dtype: str) -> Value:
    """Four registers of int32, saturated into one of bytes."""
    lanes = code.isa.lanes
    a, b, c, d = code.split(x, lanes)
    shorts = (code.x86("vpackssdw", a.type, *pair) for pair in ((a, b), (c, d)))
    words = code.x86("vpackuswb" if dtype == "uint8" else "vpacksswb", a.type, *shorts)
    # Packing works within each 16 bytes, which leaves the words transposed.
    order = np.arange(lanes).reshape(-1, 4).T.ravel().tolist()
    return code.view(code.shuffle(words, words, order), I8)


def nearest_integers(code: Code, x: Value) -> Value:
    """On x86, floats rounded half to even. NaN and all beyond int32 become its lowest value."""
    lanes = code.isa.lanes
    parts = (code.x86("vcvtps2dq", vector(I32, lanes), part) for part in code.split(x, lanes))
    return code.join(list(parts))


def _mul_add(code: Code, *operands: Value) -> Value:
    """In float64, rounded to odd so that narrowing rounds once. C's `fmaf` is far slower."""
    ir = code.ir
    a, b, c = (cast(code, x, "float32", "float64") for x in operands)
    product = ir.fmul(a, b)
    total = ir.fadd(product, c)
    taken = ir.fsub(total, product)
    error = ir.fadd(ir.fsub(product, ir.fsub(total, taken)), ir.fsub(c, taken))
    bits = code.view(total, I64)
    is_too_large = ir.ashr(ir.xor(bits, code.view(error, I64)), code.like(bits, 63))
    odd = ir.or_(ir.add(bits, is_too_large), code.like(bits, 1))
    is_inexact = ir.fcmp_ordered("!=", error, error.type(None))
    return cast(code, code.view(ir.select(is_inexact, odd, bits), F64), "float64", "float32")


def _mul_add_high(code: Code, offset: Value, *pairs: Value) -> Value:
    ir, lanes = code.ir, code.isa.lanes
    if code.isa.is_x86 and offset.type.count >= lanes:
        registers = zip(*(code.split(value, lanes) for value in (offset, *pairs)), strict=True)
        return code.join([_high_words(code, *operands) for operands in registers])
    for x, multiplier in zip(pairs[::2], pairs[1::2], strict=True):
        product = ir.mul(code.widen(x, "int32", I64), code.widen(multiplier, "int32", I64))
        offset = ir.add(offset, product)
    return ir.trunc(ir.lshr(offset, code.like(offset, 32)), pairs[0].type)


def _high_words(code: Code, offset: Value, *pairs: Value) -> Value:
    """`vpmuldq` multiplies the even lanes, so the odd ones take a second turn."""
    lanes = code.isa.lanes
    totals: list[Any] = []
    for parity in (0, 1):
        total = code.shuffle(offset, offset, range(parity, lanes, 2))
        order = [lane | 1 for lane in range(lanes)]
        factors = [code.shuffle(x, x, order) if parity else x for x in pairs]
        for x, multiplier in zip(factors[::2], factors[1::2], strict=True):
            total = code.ir.add(total, code.x86("vpmuldq", total.type, x, multiplier))
        totals.append(code.view(total, I32))
    return code.shuffle(
        totals[0], totals[1], ((lane | 1) + lane % 2 * lanes for lane in range(lanes))
    )
