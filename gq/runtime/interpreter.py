"""Steps in NumPy: the oracle against which a single kernel is checked."""

from collections.abc import Sequence

import numpy as np

from gq.ops import BatchMatmul, Conv, Pool, Take, Window
from gq.ops.reduction import fold_rows
from gq.runtime.formula import Accumulator, Apply, Fetch, Fold, Load, Number
from gq.runtime.program import ConvStep, MatmulStep, PoolStep, Program, Step, WindowStep
from gq.runtime.views import Buffer, View


class Memory(dict[Buffer, np.ndarray]):
    """The flat contents of each buffer, made on first use."""

    def __missing__(self, buffer: Buffer) -> np.ndarray:
        self[buffer] = np.zeros(buffer.size, buffer.dtype) if buffer.data is None else buffer.data
        return self[buffer]

    def array(self, view: View) -> np.ndarray:
        return view.over(self[view.buffer])


def run_program(program: Program, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    memory = Memory()
    for view, array in zip(program.inputs, inputs, strict=True):
        memory[view.buffer] = array.ravel()
    for step in program.steps:
        run_step(step, memory)
    return [memory[view.buffer].reshape(view.shape) for view in program.outputs]


@np.errstate(all="ignore")
def run_step(step: Step, memory: Memory) -> None:
    values: list[np.ndarray] = []
    for instruction in step.formula.instructions:
        match instruction:
            case Load(index=index):
                value = memory.array(step.inputs[index])
            case Accumulator():
                value = _accumulate(step, memory).reshape(step.shape)
            case Number():
                value = np.asarray(instruction.value)
            case Apply(op=op, args=args):
                value = op.reference(*(values[arg] for arg in args))
            case Fetch(table=table, position=position):
                value = Take().reference(memory.array(step.tables[table]), values[position])
            case Fold(reducer=reducer, value=operand):
                value = fold_rows(reducer, np.broadcast_to(values[operand], step.shape))
        values.append(np.asarray(value))
    for view, result in zip(step.outputs, step.formula.results, strict=True):
        memory.array(view)[...] = values[result]


def _accumulate(step: Step, memory: Memory) -> np.ndarray:
    if isinstance(step, MatmulStep):
        return BatchMatmul().reference(memory.array(step.a), memory.array(step.b))
    assert isinstance(step, ConvStep | PoolStep)
    image, window = memory.array(step.image).transpose(0, 3, 1, 2), _window(step)
    if isinstance(step, PoolStep):
        sums = Pool(step.reducer, window).reference(image)
    else:
        conv = Conv(window.strides, window.padding, window.dilation, step.groups)
        sums = conv.reference(image, step.filters, *([] if step.fill is None else [step.fill]))
    height, width = step.geometry.output
    return sums[:, :, :height, :width].transpose(0, 2, 3, 1)


def _window(step: WindowStep) -> Window:
    g = step.geometry
    axes = zip(
        g.output, g.strides, g.size, g.dilation, g.before, step.image.shape[1:3], strict=True
    )
    after = (
        max((count - 1) * stride + (size - 1) * gap + 1 - low - length, 0)
        for count, stride, size, gap, low, length in axes
    )
    return Window(g.size, g.strides, (*g.before, *after), g.dilation)
