"""Running and compiling one candidate at a time."""

import numpy as np

from gq.backends.cuda.driver import H100
from gq.backends.cuda.driver.emulator import EmulatorDriver
from gq.backends.cuda.memory import Constants, Memory
from gq.backends.cuda.plan import CudaPlan, place_tensors
from gq.backends.cuda.selection import candidates, fusions
from gq.ir import IRModule
from gq.runtime import interpreter
from gq.runtime.lowering import lower
from gq.runtime.program import ConvStep, MatmulStep, Program
from gq.runtime.views import View
from tests.support import assert_same_bits, random_array


def program_of(graph):
    return lower(IRModule.from_expr(graph).main)


def options(program, prefix, device=H100):
    """The candidates whose names start with `prefix`, of which there must be some."""
    found = [option for step in program.steps for option in candidates(step, device)]
    found += [option for group in fusions(program, device) for option in group]
    found = [option for option in found if option.name.startswith(prefix)]
    assert found, f"no candidate is named {prefix}"
    return found


def alone(option):
    """A program of just this candidate's steps."""
    written = {view.buffer for step in option.steps for view in step.outputs}
    buffers = [buffer for buffer in dict.fromkeys(option.buffers) if buffer.data is None]
    views = [View(buffer, 0, (buffer.size,), (1,)) for buffer in buffers]
    inputs = tuple(view for view in views if view.buffer not in written)
    return Program(inputs, option.steps, tuple(view for view in views if view.buffer in written))


def launch_of(option, device=H100):
    driver = EmulatorDriver(device)
    tensors, _ = place_tensors(driver, alone(option), [option])
    return option.build(Memory(Constants(driver), tensors))


def check(option, device=H100, count_traffic=False, runs=1):
    """Compare a candidate with the interpreter on random inputs, and return its counters."""
    program, driver = alone(option), EmulatorDriver(device, count_traffic)
    plan = CudaPlan(Constants(driver), program, [option])
    rng = np.random.default_rng(1)
    rounds = any(
        isinstance(step, ConvStep | MatmulStep) and step.reads[0].dtype == "float32"
        for step in option.steps
    )
    for _ in range(runs):
        inputs = [random_array(rng, view.shape, view.dtype) for view in program.inputs]
        expected = interpreter.run_program(program, inputs)
        for actual, wanted in zip(plan.run(inputs), expected, strict=True):
            if rounds:
                np.testing.assert_allclose(actual, wanted, atol=2e-5 * np.abs(wanted).max())
            else:
                assert_same_bits(actual, wanted)
    return driver.counters[0]
