"""The CUDA spelling of each instruction of a formula."""

from collections.abc import Callable, Container, Iterable

import numpy as np

from gq import ops
from gq.ir.types import BYTE_DTYPES
from gq.ops.base import limits
from gq.ops.functions import ROUNDER
from gq.runtime.formula import Accumulator, Apply, Fetch, Formula, Load, Number, operands_of

Namer = Callable[[int], str]

_FUNCTIONS: dict[type, str] = {
    ops.Add: "scalar::add",
    ops.Subtract: "scalar::subtract",
    ops.Multiply: "scalar::multiply",
    ops.Divide: "scalar::divide",
    ops.Maximum: "scalar::maximum",
    ops.Minimum: "scalar::minimum",
    ops.Negative: "scalar::negative",
    ops.Abs: "scalar::magnitude",
    ops.LeftShift: "scalar::left_shift",
    ops.RightShift: "scalar::right_shift",
}
_FLOAT_FUNCTIONS = {
    ops.Abs: "fabs",
    ops.Sqrt: "sqrt",
    ops.Floor: "floor",
    ops.Ceil: "ceil",
    ops.RoundEven: "rint",
    ops.MulAdd: "fma",
}
_OPERATORS = {
    ops.BitwiseAnd: "&",
    ops.BitwiseOr: "|",
    ops.BitwiseXor: "^",
    ops.Equal: "==",
    ops.Less: "<",
    ops.LessEqual: "<=",
}


def c_type(dtype: str) -> str:
    """float16 is carried as its bits."""
    named = {"bool": "bool", "float16": "u16", "float32": "float", "float64": "double"}
    return named.get(dtype) or f"{dtype[0]}{np.dtype(dtype).itemsize * 8}"


def literal(value: np.generic) -> str:
    """A number of exactly this type and these bits."""
    kind = c_type(value.dtype.name)
    if kind in ("float", "double") and np.isfinite(value):
        return float(value.item()).hex() + "f" * (kind == "float")
    bits = int.from_bytes(value.tobytes(), "little")
    return f"from_bits<{kind}>({bits:#x}u)"


def needed(formula: Formula, roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """In order, the instructions that `roots` take to compute, given the `known` ones."""
    wanted, given = set(roots), set(known)
    for index in reversed(range(len(formula.instructions))):
        if index in wanted and index not in given:
            wanted.update(operands_of(formula.instructions[index]))
    return sorted(wanted - given)


class Printer:
    """Spells instructions, given the names of their operands. Loads and folds are the caller's.

    `ordinary_inputs` are those known to hold no NaN and no -0.
    """

    def __init__(self, formula: Formula, ordinary_inputs: Container[int] = ()) -> None:
        self._ordinary_inputs = ordinary_inputs
        self.instructions = formula.instructions
        # What is known about each float, which lets a select become one min or max instruction.
        self._never_nan: set[int] = set()
        self._never_minus_zero: set[int] = set()
        for index in range(len(self.instructions)):
            self._learn(index)

    def type_of(self, index: int) -> str:
        return c_type(self.instructions[index].dtype)

    def never_minus_zero(self, index: int) -> bool:
        return index in self._never_minus_zero

    def branches(self, index: int) -> bool:
        """Whether the machine code of an instruction has a slow path to jump to."""
        instruction = self.instructions[index]
        return isinstance(instruction, Apply) and isinstance(instruction.op, ops.Divide | ops.Sqrt)

    def expression(self, index: int, name: Namer) -> str:
        match self.instructions[index]:
            case Number() as number:
                return literal(number.value)
            case Accumulator():
                return "sums[e]"
            case Fetch(table=table, position=position):
                return f"table{table}[{name(position)}]"
            case Apply() as call:
                return self._apply(call, [name(arg) for arg in call.args])
        raise AssertionError("loads and folds depend on the kernel")

    def saturated(self, result: int) -> tuple[int, int | None, int | None] | None:
        """If `result` is an int32 clipped and cast to 8 bits: that int32, and its two bounds.

        A bound is None where it is the dtype's own, which a saturating pack applies for free.
        """
        cast = self.instructions[result]
        if (
            not (isinstance(cast, Apply) and isinstance(cast.op, ops.Cast))
            or cast.dtype not in BYTE_DTYPES
        ):
            return None
        value, (low, high) = cast.args[0], limits("int32")
        while clip := self._clip(value):
            value, op, bound = clip
            bound = min(max(bound, low), high)
            low, high = (bound, high) if isinstance(op, ops.Maximum) else (low, bound)
        lowest, highest = limits(cast.dtype)
        if not lowest <= low <= high <= highest:
            return None
        return value, None if low == lowest else low, None if high == highest else high

    def rounded(self, result: int) -> int | None:
        """If `result` is a float32 clipped, rounded and cast to 8 bits: what to round and saturate.

        That is the float before any clips that saturating, which takes NaN to 0, does anyway.
        """
        dtype = self.instructions[result].dtype
        for op in (ops.Cast, ops.Reinterpret):
            call = self.instructions[result]
            if dtype not in BYTE_DTYPES or not (isinstance(call, Apply) and type(call.op) is op):
                return None
            if op is ops.Reinterpret and call.dtype != "int32":
                return None
            result = call.args[0]
        clipped, addend = self._with_number(result, ops.Add, 1)
        floored, high = self._with_number(clipped, ops.Minimum, 1)
        value, low = self._with_number(floored, ops.Maximum, 0)
        lowest, highest = limits(dtype)
        if addend != ROUNDER or not lowest <= low <= high <= highest:
            return None
        return clipped if high < highest else floored if low or lowest else value

    def _with_number(self, index: int, op: type, side: int) -> tuple[int, float]:
        """The other operand of a float32 `op` and the number on `side`, or NaN if it is not so."""
        match self.instructions[index]:
            case Apply("float32", found, args) if type(found) is op:
                if isinstance(number := self.instructions[args[side]], Number):
                    return args[1 - side], float(number.value.item())
        return index, np.nan

    def _clip(self, index: int) -> tuple[int, ops.Primitive, int] | None:
        match self.instructions[index]:
            case Apply("int32", ops.Maximum() | ops.Minimum() as op, (a, b)):
                for value, bound in ((a, self.instructions[b]), (b, self.instructions[a])):
                    if isinstance(bound, Number):
                        return value, op, int(bound.value.item())
        return None

    def _apply(self, call: Apply, args: list[str]) -> str:
        kind, op, listed = c_type(call.dtype), type(call.op), ", ".join(args)
        if op is ops.Cast:
            return _cast(args[0], self.instructions[call.args[0]].dtype, call.dtype)
        if op is ops.Reinterpret:
            return f"from_bits<{kind}>(to_bits({args[0]}))"
        if op is ops.Where:
            return f"{args[0]} ? {args[1]} : {args[2]}"
        if op is ops.MulAddHigh:
            total = args[0]
            for x, multiplier in zip(args[1::2], args[2::2], strict=True):
                total = f"scalar::mul_add({total}, {x}, {multiplier})"
            return f"i32({total} >> 32)"
        if op in _OPERATORS:
            return f"{kind}({args[0]} {_OPERATORS[op]} {args[1]})"
        if op in _FLOAT_FUNCTIONS and kind in ("float", "double"):
            return f"{_FLOAT_FUNCTIONS[op]}{'f' * (kind == 'float')}({listed})"
        return f"{self._hardware_extremum(call) or _FUNCTIONS[op]}({listed})"

    def _hardware_extremum(self, call: Apply) -> str | None:
        """The hardware drops a NaN and orders the zeros; gq's primitives keep the first operand."""
        if call.dtype != "float32" or call.args[0] not in self._never_nan:
            return None
        if isinstance(call.op, ops.Maximum) and self.never_minus_zero(call.args[0]):
            return "fmaxf"
        if isinstance(call.op, ops.Minimum) and self.never_minus_zero(call.args[1]):
            return "fminf"
        return None

    def _is_from_integers(self, index: int) -> bool:
        match self.instructions[index]:
            case Apply(op=ops.Cast(), args=(x,)):
                return self.instructions[x].dtype[0] != "f"
        return False

    def _learn(self, index: int) -> None:
        never_nan = never_minus_zero = False
        match self.instructions[index]:
            case Number() as number:
                never_nan = not np.isnan(number.value)
                never_minus_zero = bool(number.value != 0 or not np.signbit(number.value))
            case Load(index=operand):
                never_nan = never_minus_zero = operand in self._ordinary_inputs
            case Apply(op=ops.Cast()):
                never_nan = never_minus_zero = self._is_from_integers(index)
            case Apply(op=ops.Abs(), args=(x,)):
                never_nan, never_minus_zero = x in self._never_nan, True
            case Apply(op=ops.Maximum() | ops.Minimum(), args=(a, b)):
                never_nan = a in self._never_nan
                never_minus_zero = self.never_minus_zero(a) and self.never_minus_zero(b)
            case Apply(op=ops.Add(), args=(a, b)):
                never_minus_zero = self.never_minus_zero(a) or self.never_minus_zero(b)
            case Apply(op=ops.MulAdd(), args=(a, _, c)) if self._is_from_integers(a):
                never_minus_zero = self.never_minus_zero(c)  # such a sum cannot underflow
            case Apply(op=ops.Subtract(), args=(a, b)):
                first = self.instructions[a]
                finite = isinstance(first, Number) and bool(np.isfinite(first.value))
                never_nan = finite and b in self._never_nan
                never_minus_zero = self.never_minus_zero(a)
        if never_nan:
            self._never_nan.add(index)
        if never_minus_zero:
            self._never_minus_zero.add(index)


def _cast(value: str, source: str, target: str) -> str:
    if source == target:
        return value
    if source == "float16":
        return f"ptx::half_to_float({value})"
    if target == "float16":
        return f"ptx::float_to_half({value})"
    if source[0] == "f" and target[0] in "iu":
        return f"scalar::truncate<{c_type(target)}>({value})"
    return f"{c_type(target)}({value})"
