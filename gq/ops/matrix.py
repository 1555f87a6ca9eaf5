"""Dense layers and matrix products. Integer sums are exact, modulo the result's width."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.ir import Dim, Expr, Kind, Op, TensorType, broadcast_shapes, dims, require
from gq.ops.base import limits


@dataclass(frozen=True, kw_only=True)
class MatrixOp(Op):
    """A sum of products. Without `out_dtype`, integers sum in int32 or wider."""

    out_dtype: str = ""
    kind = Kind.ANCHOR

    def result_dtype(self, a: TensorType, b: TensorType) -> str:
        if a.is_integer and b.is_integer:
            return self.out_dtype or ("int64" if max(a.itemsize, b.itemsize) == 8 else "int32")
        require(
            a.is_float and a.dtype == b.dtype, "operands must be integers or floats of one type"
        )
        return self.out_dtype or a.dtype

    def reduction_length(self, a: Expr, b: Expr, *_: Expr) -> Dim:
        """How many products make one element of the result."""
        return b.shape[-1]


class Dense(MatrixOp):
    """`x[..., k] @ weight[n, k].T`."""

    name = "nn.dense"

    def attributes(self, x: Expr, weight: Expr) -> dict[str, Any]:
        return {"units": weight.shape[0], "out_dtype": self.out_dtype}

    def infer(self, x: TensorType, weight: TensorType) -> TensorType:
        require(x.rank >= 1 and weight.rank == 2, "the weight must be [units, inputs]")
        require(dims.may_equal(x.shape[-1], weight.shape[1]), "the last axes must agree")
        return TensorType((*x.shape[:-1], weight.shape[0]), self.result_dtype(x, weight))

    def reference(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        result = self.infer(type_of(x), type_of(weight))
        rows = x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1])
        return products(rows, weight, result.dtype).reshape(result.concrete_shape)


class BatchMatmul(MatrixOp):
    """`a[..., m, k] @ b[..., n, k].T`; the leading axes broadcast."""

    name = "nn.batch_matmul"

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.rank >= 2 and b.rank >= 2, "operands need two axes at least")
        require(dims.may_equal(a.shape[-1], b.shape[-1]), "the last axes must agree")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return TensorType((*batch, a.shape[-2], b.shape[-2]), self.result_dtype(a, b))

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return products(a, b, self.result_dtype(type_of(a), type_of(b)))


def type_of(array: np.ndarray) -> TensorType:
    return TensorType(array.shape, array.dtype)


def working_dtype(a: np.ndarray, b: np.ndarray, length: int) -> np.dtype:
    """The fastest dtype in which `length` products sum without loss; BLAS has floats only."""
    if a.dtype.kind == "f":
        return np.promote_types(a.dtype, np.float32)
    reach_a, reach_b = (max(map(abs, limits(x.dtype.name))) for x in (a, b))
    bound = reach_a * reach_b * length
    return np.dtype(np.float32 if bound <= 2**24 else np.float64 if bound <= 2**53 else np.int64)


def finish_sums(sums: np.ndarray, dtype: str) -> np.ndarray:
    """Sums from `working_dtype` in the result's dtype, where integers wrap."""
    return (sums if np.dtype(dtype).kind == "f" else sums.astype(np.int64)).astype(
        dtype, copy=False
    )


def products(a: np.ndarray, b: np.ndarray, dtype: str) -> np.ndarray:
    working = working_dtype(a, b, a.shape[-1])
    return finish_sums(a.astype(working, copy=False) @ b.astype(working, copy=False).mT, dtype)
