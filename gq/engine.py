"""`gq.build`, and the engine that it returns."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gq.backends.devices import open_device
from gq.errors import DeviceError, InputError, check_count
from gq.formats.datasets.images import pixel_layout
from gq.formats.pixels import on_pixels
from gq.ir import Expr, Function, IRModule, TensorType
from gq.passes.pipelines import prepare
from gq.runtime.backend import Launch, Plan
from gq.runtime.executor import Executor
from gq.runtime.inputs import check_names, conform

_PIXELS = np.dtype(np.uint8)


def build(
    model: IRModule | Function | Expr,
    device: str = "auto",
    threads: int | None = None,
    params: Mapping[str, Any] | None = None,
    target: str | None = None,
) -> "Engine":
    """Make an int8 or float model ready to run.

    `device` is "auto", "cuda", "cuda:N", "cpu", "reference" or "emulator". `params` binds inputs
    to constant values by name. Kernels are chosen at the first run with each set of shapes.
    `target` is Relay's word for `device`, and its "llvm" is "cpu".
    """
    return Engine(prepare(IRModule.from_expr(model), params), target or device, threads)


class Engine:
    """A model on a device. Calls from several threads take turns, and each returns new arrays.

    A model that stores an image normalisation also takes uint8 RGB pixels, NCHW or NHWC.
    """

    def __init__(self, module: IRModule, device: str, threads: int | None) -> None:
        self.module = module
        self._request = device, threads
        self._backend = open_device(device, threads)
        self.device = self._backend.name if self._backend else "reference"
        self.inputs: dict[str, TensorType] = module.main.input_types
        self.output_names = module.main.output_names
        self._dtypes = [np.dtype(type.dtype) for type in self.inputs.values()]
        self._normalises = "images" in module.attrs and self._dtypes[0].kind == "f"
        self._executor = Executor(module.main, self._backend)
        self._pixel_executors: dict[tuple[int, ...], Executor] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order."""
        return dict(zip(self.output_names, self._run(self._in_order(inputs)), strict=True))

    def __call__(self, *inputs: Any) -> Any:
        """One array, or a tuple if the model has several outputs."""
        if inputs and isinstance(inputs[0], Mapping):
            raise InputError("pass a dict of inputs to engine.run, or call the engine with arrays")
        if len(inputs) != len(self.inputs):
            raise InputError(f"the model takes {list(self.inputs)}, but got {len(inputs)} arrays")
        outputs = self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run_batches(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """`run` on each batch in turn. On a GPU, one batch is copied while another is computed."""
        pipeline = getattr(self._backend, "pipeline", map)
        for outputs in pipeline(self._run, map(self._in_order, batches)):
            yield dict(zip(self.output_names, outputs, strict=True))

    def launches(self, inputs: Mapping[str, Any] | None = None) -> list[Launch]:
        """The kernel calls of one forward pass over `inputs`, or over one sample of zeros."""
        with self._turn():
            return [launch for plan, _ in self._plans(inputs) for launch in plan.launches]

    def get_source(self, inputs: Mapping[str, Any] | None = None) -> str:
        """The source of every distinct kernel in `launches`."""
        return "\n\n".join(dict.fromkeys(launch.source for launch in self.launches(inputs)))

    def tasks(self, inputs: Mapping[str, Any] | None = None) -> list[Launch]:
        """One launch for each distinct tunable kernel: layers of one form and size share it."""
        distinct: dict[object, Launch] = {}
        for launch in self.launches(inputs):
            if any(step.macs for step in launch.steps):
                distinct.setdefault(tuple(step.signature for step in launch.steps), launch)
        return list(distinct.values())

    def time(self, inputs: Mapping[str, Any], repeats: int) -> list[float]:
        """The seconds of each of `repeats` forward passes, without transfers to the device."""
        check_count("repeats", repeats)
        with self._turn():
            stages = [plan.time(arrays, repeats) for plan, arrays in self._plans(inputs)]
        return [sum(seconds) for seconds in zip(*stages, strict=True)]

    def profile(self, inputs: Mapping[str, Any], repeats: int) -> list[tuple[Launch, float]]:
        """Each launch with its median seconds."""
        check_count("repeats", repeats)
        with self._turn():
            return [
                timed
                for plan, arrays in self._plans(inputs)
                for timed in zip(plan.launches, plan.profile(arrays, repeats), strict=True)
            ]

    def __getitem__(self, name: str) -> Callable[..., "Engine"]:
        """For Relay's `GraphModule(lib["default"](device))`."""
        return {"default": lambda *_: self}[name]

    def __reduce__(self) -> tuple[Any, ...]:
        # The device is kept as it was asked for, so "auto" chooses anew on another machine.
        return Engine, (self.module, *self._request)

    def __repr__(self) -> str:
        return f"<gq.Engine on {self.device}: {self.inputs} -> {list(self.output_names)}>"

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        with self._turn():
            try:
                executor, arrays = self._route(inputs)
                return executor.run(arrays)
            except MemoryError as error:
                raise DeviceError(f"out of memory ({error}); run a smaller batch") from None

    def _turn(self) -> AbstractContextManager[bool]:
        if os.getpid() != self._process:
            # Another thread may have been in the middle of a run when this process was forked.
            self._lock, self._process = threading.Lock(), os.getpid()
            for executor in (self._executor, *self._pixel_executors.values()):
                executor.forget_plans()
        return self._lock

    def _plans(self, inputs: Mapping[str, Any] | None) -> list[tuple[Plan, list[Any]]]:
        if inputs is None:
            inputs = {name: _one_sample(type) for name, type in self.inputs.items()}
        executor, arrays = self._route(self._in_order(inputs))
        return executor.plans(arrays)

    def _in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        if not isinstance(inputs, (dict, Mapping)):  # the first spares a slow check
            raise InputError(f"pass a dict with the inputs {list(self.inputs)}, or call the engine")
        if inputs.keys() != self.inputs.keys():
            check_names(inputs, self.inputs)
        return list(map(inputs.__getitem__, self.inputs))

    def _route(self, inputs: Sequence[Any]) -> tuple[Executor, list[Any]]:
        """The executor for `inputs`, and them as it takes them."""
        arrays = [value if type(value) is np.ndarray else self._adopt(value) for value in inputs]
        executor, dtypes = self._executor, self._dtypes
        if self._normalises and getattr(arrays[0], "dtype", None) == _PIXELS:
            axes = pixel_layout(self.module, arrays[0].shape)
            if axes not in self._pixel_executors:
                self._pixel_executors[axes] = Executor(on_pixels(self.module, axes), self._backend)
            executor, dtypes = self._pixel_executors[axes], [_PIXELS]
        return executor, list(map(conform, self.inputs, arrays, dtypes))

    def _adopt(self, value: Any) -> Any:
        if hasattr(value, "detach"):  # PyTorch exports no tensor that tracks gradients
            value = value.detach()
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        return self._backend.adopt(value) if self._backend and is_foreign else value


def _one_sample(type: TensorType) -> np.ndarray:
    return np.zeros([size if isinstance(size, int) else 1 for size in type.shape], type.dtype)
