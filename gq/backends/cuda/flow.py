"""Who writes and reads each tensor of a program, for the kernels that fuse several steps."""

from collections.abc import Sequence

from gq.runtime.program import ConvStep, MapStep, Program, Step
from gq.runtime.views import Buffer, View


def is_whole(view: View) -> bool:
    """Whether a view is all of its buffer, in row-major order."""
    return view.is_dense and view.size == view.buffer.size


def pixel_shape(step: ConvStep) -> tuple[int, int, int]:
    """A convolution's input as (image, pixel, channel)."""
    batch, height, width, channels = step.image.shape
    return batch, height * width, channels


class Flow:
    """The questions that a matcher asks of a program."""

    def __init__(self, program: Program) -> None:
        self.position = {step: index for index, step in enumerate(program.steps)}
        self._readers = program.readers()
        self._results = {view.buffer for view in program.outputs}
        self._writers = {
            view.buffer: step for step in program.steps for view in step.outputs if is_whole(view)
        }

    def writer(self, view: View) -> Step | None:
        """The step that made `view`, if both see the whole tensor in the same order."""
        return self._writers.get(view.buffer) if is_whole(view) else None

    def conversion(self, step: ConvStep) -> MapStep | None:
        """The elementwise step that does nothing but make this one's input, pixel by pixel."""
        before = self.writer(step.image)
        if not isinstance(before, MapStep) or len(before.outputs) > 1:
            return None
        by_pixel = all(view.reshape(pixel_shape(step)) for view in before.inputs)
        return before if by_pixel and self.hidden([before, step], [step.image]) else None

    def hidden(self, steps: Sequence[Step], passed: Sequence[View]) -> frozenset[Buffer]:
        """Of the tensors `passed` between `steps`, those that nothing else needs."""
        buffers = {view.buffer for view in passed} - self._results
        return frozenset(b for b in buffers if set(steps).issuperset(self._readers[b]))

    def can_wait(self, steps: Sequence[Step]) -> bool:
        """Whether `steps` can all run when the last of them does."""
        written = (view.buffer for step in steps for view in step.outputs)
        readers = {reader for buffer in written for reader in self._readers.get(buffer, ())}
        return all(self.position[r] > self.position[steps[-1]] for r in readers.difference(steps))


def has_side_channel(steps: Sequence[Step]) -> bool:
    """Whether the formula of one of `steps` reads what another of them writes."""
    written = {view.buffer for step in steps for view in step.outputs}
    return any(view.buffer in written for step in steps for view in step.inputs + step.tables)
