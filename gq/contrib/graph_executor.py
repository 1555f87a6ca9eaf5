"""An engine behind `set_input`, `run` and `get_output`."""

from typing import Any

import numpy as np

from gq.engine import Engine
from gq.errors import InputError
from gq.ir.arrays import NDArray


class GraphModule:
    """Holds an engine's inputs and its last outputs."""

    def __init__(self, module: Engine) -> None:
        self.module = module
        self._inputs: dict[str, np.ndarray] = {}
        self._outputs: list[np.ndarray] = []

    def set_input(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        """Set one input, by name or position. Those of `params` that are bound are ignored."""
        given = {name: array for name, array in params.items() if name in self.module.inputs}
        if key is not None:
            given[self._name(key)] = value
        self._inputs |= {name: np.array(array) for name, array in given.items()}

    def run(self, **inputs: Any) -> None:
        self.set_input(**inputs)
        self._outputs = list(self.module.run(self._inputs).values())

    def get_output(self, index: int, out: np.ndarray | None = None) -> NDArray:
        if not 0 <= index < len(self._outputs):
            raise InputError(f"there is no output {index}: the last run gave {len(self._outputs)}")
        if out is not None:
            np.copyto(out, self._outputs[index])
        return (self._outputs[index] if out is None else out).view(NDArray)

    def get_num_inputs(self) -> int:
        return len(self.module.inputs)

    def get_num_outputs(self) -> int:
        return len(self.module.output_names)

    def _name(self, key: str | int) -> str:
        names = list(self.module.inputs)
        if key not in (*names, *range(len(names))):
            raise InputError(f"the model has no input {key!r}; it takes {names}")
        return key if isinstance(key, str) else names[key]
