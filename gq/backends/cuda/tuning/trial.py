"""Some steps on random data, against which candidates are checked and timed.

NumPy is too slow for a large batch. So the simplest kernel of each step is held to the interpreter
on samples of its output, and every other candidate to the whole of that output.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.driver import Driver
from gq.backends.cuda.memory import Constants, Memory
from gq.backends.cuda.tuning.samples import samples
from gq.runtime import interpreter
from gq.runtime.program import Step
from gq.runtime.views import Buffer

Watch = AbstractContextManager[None]

_UNWRITTEN = 0x3D  # a modest value in every type
_RANDOM_PERIOD = 1_000_003  # a prime, so that no two rows or samples are alike
_SECONDS_A_REPLAY = 200e-6  # so that the launch of the graph itself hardly counts
_MOST_LAUNCHES = 20
_REPLAYS = 5
_FLOAT_TOLERANCE = 1e-3  # of the largest output
_MOST_OUTLIERS = 2e-3  # where rounding tips a comparison in the formula


class Trial:
    """Call `establish` with the simplest candidate of each step in turn, and then `examine`.

    Both run their kernel inside `watch`, and all else outside it.
    """

    def __init__(self, driver: Driver, steps: Sequence[Step]) -> None:
        self._driver = driver
        self._constants = Constants(driver)
        self._rounds = any(step.macs and step.reads[0].dtype == "float32" for step in steps)
        self._written = dict.fromkeys(view.buffer for step in steps for view in step.outputs)
        self._expected = interpreter.Memory()
        self._tensors = {}
        rng = np.random.default_rng(0)
        views = (view for step in steps for view in step.reads + step.outputs)
        for buffer in dict.fromkeys(view.buffer for view in views if view.buffer.data is None):
            self._tensors[buffer] = driver.allocate(buffer.nbytes)
            if buffer in self._written:
                driver.fill(self._tensors[buffer], _UNWRITTEN)
                self._expected[buffer] = self._download(buffer)
            else:
                self._expected[buffer] = _random(rng, buffer)
                driver.upload(self._tensors[buffer], self._expected[buffer])

    def establish(self, simplest: Candidate, watch: Watch) -> str | None:
        """Make a step's expected output. Returns what is wrong with it, if anything."""
        [step] = simplest.steps
        launch = simplest.build(Memory(self._constants, self._tensors))
        with watch:
            self._driver.run([launch])
            self._driver.synchronize()
        produced = {view.buffer: self._download(view.buffer) for view in step.outputs}
        failure = None
        for sample in samples(step):
            interpreter.run_step(sample, self._expected)
            for view in sample.outputs:
                actual = view.over(produced[view.buffer])
                failure = failure or self._difference(actual, self._expected.array(view))
        self._expected.update(produced)
        return failure

    def examine(self, option: Candidate, watch: Watch) -> tuple[str | None, float]:
        """What is wrong with a candidate's output after many runs, and the seconds of one."""
        tensors = {key: value for key, value in self._tensors.items() if key not in option.hidden}
        outputs = [buffer for buffer in self._written if buffer in tensors]
        for buffer in outputs:
            self._driver.fill(tensors[buffer], _UNWRITTEN)
        launch = option.build(Memory(self._constants, tensors))
        count = min(max(round(_SECONDS_A_REPLAY / option.seconds), 1), _MOST_LAUNCHES)
        with watch:
            replays = self._driver.time(self._driver.record([launch] * count), _REPLAYS)
        failures = (self._difference(self._download(b), self._expected[b]) for b in outputs)
        # Other users of the card can only add to a time.
        return next(filter(None, failures), None), min(replays) / count

    def _download(self, buffer: Buffer) -> np.ndarray:
        array = np.empty(buffer.size, buffer.dtype)
        self._driver.download(self._tensors[buffer], array)
        return array

    def _difference(self, actual: np.ndarray, expected: np.ndarray) -> str | None:
        """Values must be equal, but after a float product, whose order of summation is free."""
        differs = actual != expected
        if not differs.any():
            return None
        got, wanted = actual[differs], expected[differs]
        wrong = ~(np.isnan(got) & np.isnan(wanted))
        if self._rounds:
            largest = np.abs(expected[np.isfinite(expected)], dtype=np.float64).max(initial=0)
            tolerance = _FLOAT_TOLERANCE * largest + (expected.dtype.kind != "f")
            wrong &= ~np.isclose(got.astype(float), wanted.astype(float), rtol=0, atol=tolerance)
        count = np.count_nonzero(wrong)
        if count <= self._rounds * _MOST_OUTLIERS * expected.size:
            return None
        return f"{count} of {expected.size} values differ from the reference"


def _random(rng: np.random.Generator, buffer: Buffer) -> np.ndarray:
    dtype, count = np.dtype(buffer.dtype), min(buffer.size, _RANDOM_PERIOD)
    if dtype.kind == "f":
        values = rng.standard_normal(count, np.float32)
    else:
        values = rng.integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8)
    return np.resize(values.astype(dtype), buffer.size)
