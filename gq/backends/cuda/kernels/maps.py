"""Elementwise kernels, which also copy and transpose."""

import math
from collections.abc import Iterator

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel, bytes_moved
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.space import VECTOR_BYTES, Space, is_constant
from gq.backends.cuda.codegen.text import ceil_div, divisor, power_of_two_from, template
from gq.backends.cuda.driver import Device, Launch
from gq.backends.cuda.memory import Memory
from gq.runtime.program import MapStep, Step

_THREADS = 128
_ELEMENTS_A_THREAD = 8


def candidates(step: Step, device: Device) -> Iterator[Candidate]:
    if not isinstance(step, MapStep):
        return
    axis = _crossing_axis(step)
    name = "map" if axis is None else "map_transposing"

    def build(memory: Memory) -> Launch:
        space, patch = _straight(step) if axis is None else _transposing(step, axis)
        items = max(_ELEMENTS_A_THREAD // space.run, 1 + (axis is None))
        across = ceil_div(space.columns, space.run * patch[1])
        runs = ceil_div(space.rows, patch[0]) * across * math.prod(patch)
        kind = template("Map", "Formula", _THREADS, items, *patch)
        kernel = Kernel(name, "map.cuh", [define_epilogue("Formula", space)], kind, _THREADS)
        grid = (ceil_div(runs, _THREADS * items),)
        return kernel.launch(memory, grid, (space.argument(memory), divisor(across)))

    instructions = math.prod(step.shape) * (cost.instruction_count(step.formula) + 3)
    yield Candidate(name, (step,), cost.streaming(device, instructions, bytes_moved([step])), build)


def _crossing_axis(step: MapStep) -> int | None:
    """The axis along which a large operand is contiguous, if that is not the last."""
    for view in step.inputs + step.outputs:
        if abs(view.strides[-1]) > 1 and 1 in view.strides and not is_constant(view):
            axis = view.strides.index(1)
            if step.shape[axis] * view.buffer.itemsize >= VECTOR_BYTES:
                return axis
    return None


def _straight(step: MapStep) -> tuple[Space, tuple[int, int]]:
    """The widest operand sets the run, so that a warp's every access is contiguous."""
    space = Space.of(step)
    sizes = (view.buffer.itemsize for view in step.inputs + step.outputs if view.strides[-1])
    run = max(VECTOR_BYTES // max(sizes, default=1), 4)
    return space.with_run(math.gcd(run, space.columns)), (1, 1)


def _transposing(step: MapStep, axis: int) -> tuple[Space, tuple[int, int]]:
    """Two threads write a sector between them, and sixteen read down the crossing axis."""
    last = len(step.shape) - 1
    order = (*(i for i in range(last) if i != axis), axis, last)
    space = Space.of(step, arrange=lambda view: view.transpose(order))
    run = min(VECTOR_BYTES // step.outputs[0].buffer.itemsize, power_of_two_from(space.columns))
    return space.with_run(run), (16, 2) if space.columns > run else (32, 1)
