"""An int8 product that Triton compiles for Hopper, with no GPU."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def product(a, b, c, DEPTH: tl.constexpr):
    rows, depth = tl.arange(0, 64), tl.arange(0, DEPTH)
    left = tl.load(a + rows[:, None] * DEPTH + depth[None, :])
    right = tl.load(b + rows[None, :] * DEPTH + depth[:, None])
    tl.store(c + rows[:, None] * 64 + rows[None, :], tl.dot(left, right))


def ptx_of_product(depth):
    signature = {"a": "*i8", "b": "*i8", "c": "*i32", "DEPTH": "constexpr"}
    source = ASTSource(product, signature, {"DEPTH": depth})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
