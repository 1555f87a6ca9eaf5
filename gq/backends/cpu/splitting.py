"""Cutting a batch into parts that each go through the whole program on one thread.

A part's tensors stay in its core's cache, threads never wait for each other, and the arena does
not grow with the batch.
"""

import dataclasses
from typing import Any

from gq.backends.cpu.heap import round_up
from gq.runtime.program import ConvStep, MatmulStep, Program, RowStep, Step, WindowStep
from gq.runtime.views import Buffer, View

_CACHED_WEIGHTS = 512 << 10
_LARGEST_TENSOR = 2 << 20  # bytes; smaller parts leave the late layers too few pixels
_LEAST_BALANCE = 0.85  # the share of the threads' time that has a part to work on
_LEAST_REUSE = 48  # multiplies for each byte of weights, which every part reads anew
_LEAST_MACS = 1 << 20
_MOST_PARTS = 4096


class _InseparableError(Exception):
    """Some step mixes the parts."""


def split(program: Program, threads: int) -> tuple[int, Program]:
    """The number of parts and the program of one: 1 and the whole, if nothing is better."""
    batch = program.inputs[0].shape[0] if program.inputs and program.inputs[0].shape else 1
    layers = [step for step in program.steps if isinstance(step, ConvStep)]
    weight_bytes = sum(step.weights.data.nbytes for step in layers)
    least_macs = max(_LEAST_MACS, _LEAST_REUSE * weight_bytes * (weight_bytes > _CACHED_WEIGHTS))
    most = min(batch, sum(step.macs for step in program.steps) // least_macs, _MOST_PARTS)
    counts = [
        count
        for count in range(1, most + 1)
        if batch % count == 0 and count >= _LEAST_BALANCE * round_up(count, threads)
    ]
    if not counts:
        return 1, program
    largest = max(view.buffer.nbytes for step in program.steps for view in step.outputs)
    count = next((n for n in counts if largest <= n * _LARGEST_TENSOR), counts[-1])
    try:
        return count, _Cutter(count).program(program) if count > 1 else program
    except _InseparableError:
        return 1, program


class _Cutter:
    """Proves that each step reads and writes only the same share of every variable buffer."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._buffers: dict[Buffer, Buffer] = {}

    def program(self, whole: Program) -> Program:
        inputs, outputs = (
            tuple(self._view(view, 0) for view in views) for views in (whole.inputs, whole.outputs)
        )
        return Program(inputs, tuple(map(self._step, whole.steps)), outputs)

    def _step(self, step: Step) -> Step:
        axis = next((axis for axis, size in enumerate(step.shape) if size > 1), 0)
        is_folded = isinstance(step, RowStep) and axis == len(step.shape) - 1
        _require(not is_folded and all(table.buffer.data is not None for table in step.tables))
        changes: dict[str, Any] = {
            "inputs": tuple(self._view(view, axis) for view in step.inputs),
            "outputs": tuple(self._view(view, axis) for view in step.outputs),
        }
        if isinstance(step, MatmulStep):
            _require(axis < 2)
            changes.update(a=self._view(step.a, axis), b=self._view(step.b, axis))
        elif isinstance(step, WindowStep) and axis == 0:
            changes.update(image=self._view(step.image, 0))
        elif isinstance(step, WindowStep):  # only a dense layer, whose pixels are the samples
            g, row = step.geometry, (1, step.shape[1])
            _require(axis == 1 and g.size == g.strides == (1, 1) and g.before == (0, 0))
            _require(g.output == step.image.shape[1:3] == row)
            image = self._view(step.image, 2)
            changes.update(image=image, geometry=dataclasses.replace(g, output=(1, image.shape[2])))
        return dataclasses.replace(step, **changes)

    def _view(self, view: View, axis: int) -> View:
        _require(view.size > 0 and axis < len(view.shape) and view.shape[axis] % self._count == 0)
        shape = (*view.shape[:axis], view.shape[axis] // self._count, *view.shape[axis + 1 :])
        if view.buffer.data is not None:
            _require(view.strides[axis] == 0)
            return View(view.buffer, view.offset, shape, view.strides)
        size = shape[axis] * view.strides[axis]
        spans = [(n - 1) * stride for n, stride in zip(shape, view.strides, strict=True)]
        _require(size * self._count == view.buffer.size)
        _require(view.offset + sum(span for span in spans if span > 0) < size)
        buffer = self._buffers.setdefault(view.buffer, Buffer(view.dtype, size))
        return View(buffer, view.offset, shape, view.strides)


def _require(condition: bool) -> None:
    if not condition:
        raise _InseparableError
