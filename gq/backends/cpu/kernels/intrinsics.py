"""What the kernels' Python can do beyond arithmetic: read records, call addresses, synchronise."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from gq.backends.cpu.isa import PORTABLE, Isa
from gq.backends.cpu.kernels.builder import I64, Code, Int

# A function that drivers share.
helper = register_jitable(_nrt=False, error_model="numpy", no_cfunc_wrapper=True, forceinline=True)


@functools.cache
def record_type(layout: Any) -> Any:
    """Numba's type for a record of `jobs`. A value of it is only an address."""
    return numba.from_dtype(np.dtype([(name, np.int64) for name in layout._fields]))


def reader(layout: Any) -> Any:
    """An intrinsic `(address, index)` that gives a record of an array."""
    kind = record_type(layout)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.add(args[0], builder.mul(args[1], I64(kind.size)))
        return builder.inttoptr(address, context.get_value_type(kind))

    return intrinsic(lambda _, address, index: (kind(types.int64, types.int64), emit))


def _of_integers(result: Any, emit: Callable[..., Any]) -> Any:
    """An intrinsic whose code is `emit(builder, *integers)`."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = emit(builder, *cgutils.unpack_tuple(builder, args[0]))
        return context.get_dummy_value() if result is types.none else value

    def define(_: Any, *integers: Any) -> Any:
        return result(types.StarArgTuple([types.int64] * len(integers))), lower

    return intrinsic(define)


def vector_kernel(isa: Isa, body: Callable[..., None]) -> Callable[..., None]:
    """The kernel whose code is written by `body(code, *arguments)`. It takes up to 8 of them."""
    count = body.__code__.co_argcount - 1

    def emit(builder: Any, *arguments: Any) -> None:
        body(Code(builder, isa), *(Int(builder, value) for value in arguments[:count]))

    run = _of_integers(types.none, emit)

    def kernel(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> None:
        run(a, b, c, d, e, f, g, h)

    return kernel


def _cell(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


def _call(builder: Any, address: Any, *arguments: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


def _pause(builder: Any, _: Any) -> None:
    triple = builder.module.triple
    text = "pause" if triple.startswith("x86") else "isb" if triple.startswith("a") else ""
    builder.asm(ir.FunctionType(ir.VoidType(), []), text, "", [], side_effect=True)


call = _of_integers(types.none, _call)
prefetch = _of_integers(types.none, lambda b, at: Code(b, PORTABLE).prefetch(Int(b, at)))
pause = _of_integers(types.none, _pause)
peek = _of_integers(types.int64, lambda b, at: b.load_atomic(_cell(b, at), "seq_cst", 8))
poke = _of_integers(types.none, lambda b, at, x: b.store_atomic(x, _cell(b, at), "release", 8))
fetch_add = _of_integers(
    types.int64, lambda b, at, x: b.atomic_rmw("add", _cell(b, at), x, "seq_cst")
)
least = _of_integers(types.int64, lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y))
most = _of_integers(types.int64, lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y))
