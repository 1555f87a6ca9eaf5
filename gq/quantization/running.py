"""Running a graph inside the quantizer."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
from threadpoolctl import threadpool_limits

from gq import ops
from gq.backends.devices import open_device
from gq.ir import Call, Expr, Function, Tuple, Var, calls, dims
from gq.quantization.points import strip_points
from gq.runtime.executor import Executor

# Below this much work, NumPy is done before the CPU's kernels would have been compiled.
_MACS_WORTH_COMPILING = 1e9


class Runner:
    """Computes `tensors` for each of about `runs` batches of the given `sizes`."""

    def __init__(
        self, params: Sequence[Var], tensors: Sequence[Expr], sizes: Mapping[str, int], runs: int
    ) -> None:
        body = strip_points(Tuple(tensors))
        work = runs * sum(count_macs(node, sizes) for node in calls(body))
        backend = open_device("cpu") if work > _MACS_WORTH_COMPILING else None
        self._executor = Executor(Function(params, body), backend)

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self._executor.run(list(arrays.values()))


def one_blas_thread() -> AbstractContextManager[object]:
    """BLAS's idle threads spin against the CPU backend's, and their number changes its sums."""
    return threadpool_limits(1, "blas")


def count_macs(node: Call, sizes: Mapping[str, int]) -> int:
    """A layer's multiply-accumulates; a dimension that depends on the data counts as 1."""
    if not isinstance(node.op, ops.MatrixOp):
        return 0
    total = node.type.size * node.op.reduction_length(*node.args)
    return dims.resolve(total, {**dict.fromkeys(dims.names_in(total), 1), **sizes})
