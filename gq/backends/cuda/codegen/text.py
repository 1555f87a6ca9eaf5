"""Small pieces of C++ text and of kernel arguments."""

from collections.abc import Iterable

import numpy as np

from gq.backends.cuda.driver import Argument


def template(name: str, *arguments: object) -> str:
    """`name<arguments>`."""
    spelled = (str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
    return f"{name}<{', '.join(spelled)}>"


def block(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    """`lines`, indented inside braces."""
    return [f"{opening} {{", *(f"  {line}" for line in lines), closing]


def for_each_element(lines: list[str]) -> list[str]:
    """`lines` for each element `e` of a run."""
    return ["#pragma unroll", *block("for (int e = 0; e < RUN; ++e)", lines)] if lines else []


def ints(*values: int) -> tuple[Argument, ...]:
    return tuple(map(np.int32, values))


def divisor(value: int) -> Argument:
    """The `Divisor` of operands.cuh."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return np.int32(value), np.uint32(multiplier), np.uint32(shift)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two_from(value: int) -> int:
    """The least power of two that is not under `value`."""
    return 1 << (value - 1).bit_length()
