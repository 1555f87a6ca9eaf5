"""Running each case on a device; on CUDA, again until every candidate kernel has had a turn."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gq import ops, workloads
from gq.backends.devices import open_device
from gq.errors import DeviceError
from gq.ir import Function, IRModule, calls, evaluate
from gq.progress import Progress, silent
from gq.runtime.backend import Backend
from gq.runtime.interpreter import run_program
from gq.runtime.lowering import lower
from gq.selftest.cases import CASES

_SIZES = {"batch": 2}
_FLOAT_TOLERANCE = 1e-5  # of the largest output


@dataclass(frozen=True)
class Check:
    device: str
    name: str
    kernels: list[str]
    failure: str | None


def run_selftest(
    device: str = "auto", threads: int | None = None, progress: Progress = silent
) -> list[Check]:
    """The result of every check. With "auto", a machine with a GPU checks its CPU too."""
    backend = open_device(device, threads)
    checks = list(_check_all(backend, progress))
    if device == "auto" and backend and backend.name != "cpu":
        checks += _check_all(open_device("cpu", threads), progress)
    return checks


def _check_all(backend: Backend | None, progress: Progress) -> Iterator[Check]:
    rotation = None
    if backend and backend.name != "cpu":
        from gq.selftest.rotation import Rotation

        backend = rotation = Rotation(backend)
    for done, (name, case) in enumerate(CASES.items()):
        function, again = IRModule.from_expr(case()).main, True
        while again:
            progress(f"Checking {name}", done, len(CASES))
            yield check(name, function, backend)
            again = bool(rotation and rotation.has_more)


def check(name: str, function: Function, backend: Backend | None) -> Check:
    """Without a backend, the fused steps run in NumPy, which checks the compiler alone."""
    inputs = list(workloads.random_inputs(function, _SIZES).values())
    expected = evaluate(function.body, dict(zip(function.params, inputs, strict=True)), _SIZES)
    program = lower(function, _SIZES)
    if backend is None:
        [actual] = run_program(program, inputs)
        return Check("reference", name, [], _difference(function, actual, expected))
    kernels = []
    try:
        plan = backend.plan(program)
        kernels = list(dict.fromkeys(launch.kernel for launch in plan.launches))
        [actual] = plan.run(inputs)
    except DeviceError as error:
        return Check(backend.name, name, kernels, str(error))
    return Check(backend.name, name, kernels, _difference(function, actual, expected))


def _difference(function: Function, actual: np.ndarray, expected: np.ndarray) -> str | None:
    """Bits must match, but for a float matrix layer, whose order of summation is free."""
    rounds = any(isinstance(c.op, ops.MatrixOp) and c.type.is_float for c in calls(function.body))
    tolerance = _FLOAT_TOLERANCE * np.abs(expected).max() if rounds else 0
    wrong = np.count_nonzero(~np.isclose(actual, expected, rtol=0, atol=tolerance))
    return f"{wrong} of {expected.size} values differ from the reference" if wrong else None
