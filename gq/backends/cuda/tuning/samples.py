"""Parts of a step that are small enough for the NumPy interpreter."""

import math
from dataclasses import replace

from gq.backends.cuda.kernels.product import is_pointwise
from gq.runtime.program import ConvStep, MapStep, MatmulStep, Step, WindowStep
from gq.runtime.views import View

_ELEMENTS = 1 << 17


def samples(step: Step) -> list[Step]:
    """The step itself if it is small; else its first and its last outputs."""
    return [step] if math.prod(step.shape) <= 2 * _ELEMENTS else [_end(step, 0), _end(step, 1)]


def _end(step: Step, end: int) -> Step:
    for axis in _independent_axes(step):
        size = step.shape[axis]
        count = min(max(_ELEMENTS * size // math.prod(step.shape), 1), size)
        step = _part(step, axis, end * (size - count), count)
    return step


def _independent_axes(step: Step) -> range:
    if isinstance(step, WindowStep):
        is_dense = isinstance(step, ConvStep) and is_pointwise(step) and step.image.shape[1] == 1
        return range(2 if is_dense else 1)
    return range(len(step.shape) - (not isinstance(step, MapStep)))


def _part(step: Step, axis: int, start: int, count: int) -> Step:
    def cut(view: View, along: int = axis) -> View:
        begin, size = [0] * len(view.shape), list(view.shape)
        begin[along], size[along] = start, count
        return view.slice(begin, size, [1] * len(size))

    step = replace(step, inputs=tuple(map(cut, step.inputs)), outputs=tuple(map(cut, step.outputs)))
    if isinstance(step, MatmulStep):
        return replace(step, a=cut(step.a), b=cut(step.b) if axis < 2 else step.b)
    if isinstance(step, WindowStep) and axis == 0:
        return replace(step, image=cut(step.image))
    if isinstance(step, WindowStep):
        geometry = replace(step.geometry, output=(1, count))
        return replace(step, image=cut(step.image, 2), geometry=geometry)
    return step
