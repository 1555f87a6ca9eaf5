"""Running a function on a backend at whatever sizes arrive, with a plan kept for each."""

from collections import OrderedDict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from gq.errors import GraphError, InputError
from gq.ir import Expr, Function, Tuple, Var, calls, dims, evaluate, flatten, free_vars
from gq.ir.sizes import match_sizes, specialize
from gq.passes.expansion import expand_to_primitives
from gq.runtime.backend import Backend, Plan
from gq.runtime.guards import IndexGuard, find_guards
from gq.runtime.host import HostPlan
from gq.runtime.lowering import lower_primitives
from gq.runtime.stages import Stage, is_host_call, split_stages

MAX_PLANS = 32
MAX_IDLE_PLAN_BYTES = 1 << 29

Shapes = tuple[tuple[int, ...], ...]
_shape_of = attrgetter("shape")


class Executor:
    """Not thread-safe. Without a backend, everything runs on the NumPy references."""

    def __init__(self, function: Function, backend: Backend | None) -> None:
        self.function = function
        self.backend = backend
        self._declared = function.input_types
        self._input_guards: list[tuple[int, IndexGuard]] = []
        self._size_guards: list[IndexGuard] = []
        self._late_guards: list[IndexGuard] = []
        finds_sizes = any(map(is_host_call, calls(function.body)))  # which a guard may need
        for guard in find_guards(function.body):
            if isinstance(guard.indices, Var):
                self._input_guards.append((function.params.index(guard.indices), guard))
            else:
                is_late = free_vars(guard.indices) or finds_sizes
                (self._late_guards if is_late else self._size_guards).append(guard)
        body: Expr = Tuple([*function.outputs, *(guard.indices for guard in self._late_guards)])
        self._results = flatten(expand_to_primitives(body) if backend else body)
        self._stages = split_stages(function.params, self._results)
        self._sizes: dict[Shapes, dict[str, int]] = {}
        self._plans: OrderedDict[tuple[int, Any], Plan] = OrderedDict()
        self._shortcut: tuple[Shapes, Plan] | None = None  # the latest run, if it needed no check

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        shapes = tuple(map(_shape_of, inputs))
        if self._shortcut and self._shortcut[0] == shapes:
            return self._shortcut[1].run(inputs)
        sizes, self._shortcut = self.sizes(shapes), None
        for position, guard in self._input_guards:
            guard.check(inputs[position], sizes)
        if self._stages and self._stages[0].inputs is self.function.params:
            plan = self._plan(0, sizes)
            results = plan.run(inputs)
            if not (self._input_guards or self._late_guards):
                self._shortcut = shapes, plan
        else:
            sizes = dict(sizes)
            values = self._run_stages(inputs, sizes)
            results = [values[node] for node in self._results]
        count = len(self.function.output_names)
        for guard, indices in zip(self._late_guards, results[count:], strict=True):
            guard.check(indices, sizes)
        return results[:count]

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """The size of each named dimension, once the shapes are found to suit the model."""
        if shapes not in self._sizes:
            sizes = match_sizes(self._declared, shapes)
            for guard in self._size_guards:
                guard.check(evaluate(guard.indices, sizes=sizes), sizes)
            if len(self._sizes) >= MAX_PLANS:
                self._sizes.clear()
            self._sizes[shapes] = sizes
        return self._sizes[shapes]

    def plans(self, inputs: Sequence[Any]) -> list[tuple[Plan, list[Any]]]:
        """Each stage's plan for `inputs`, with the arrays that it would be given."""
        sizes = dict(self.sizes(tuple(array.shape for array in inputs)))
        values: dict[Any, Any] = dict(zip(self.function.params, inputs, strict=True))
        if len(self._stages) > 1:
            values = self._run_stages(inputs, sizes)
        return [
            (self._plan(index, sizes), [values[node] for node in stage.inputs])
            for index, stage in enumerate(self._stages)
        ]

    def forget_plans(self) -> None:
        self._plans.clear()
        self._shortcut = None

    def _run_stages(self, inputs: Sequence[Any], sizes: dict[str, int]) -> dict[Any, Any]:
        """Every value that crosses between stages. `sizes` gains the dimensions that they find."""
        values: dict[Any, Any] = dict(zip(self.function.params, inputs, strict=True))
        for index, stage in enumerate(self._stages):
            results = self._plan(index, sizes).run([values[node] for node in stage.inputs])
            values.update(zip(stage.outputs, results, strict=True))
            for node in stage.outputs:
                for size, actual in zip(node.shape, values[node].shape, strict=True):
                    if name := dims.name_of(size):
                        sizes.setdefault(name, actual)
        return values

    def _plan(self, index: int, sizes: dict[str, int]) -> Plan:
        key = (index, tuple(sizes.values()))
        if key in self._plans:
            self._plans.move_to_end(key)
            return self._plans[key]
        while len(self._plans) >= MAX_PLANS or self._plan_bytes() > MAX_IDLE_PLAN_BYTES:
            self._plans.popitem(last=False)
        try:
            self._plans[key] = self._make_plan(self._stages[index], dict(sizes))
        except GraphError as error:
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise InputError(f"the model cannot run with {given}: {error}") from None
        return self._plans[key]

    def _plan_bytes(self) -> int:
        return sum(plan.nbytes for plan in self._plans.values())

    def _make_plan(self, stage: Stage, sizes: dict[str, int]) -> Plan:
        if not stage.on_host and self.backend:
            return self.backend.plan(lower_primitives(stage.function, sizes))
        if not stage.on_host:
            specialize(stage.function.params, stage.function.body, sizes)  # for its type errors
        return HostPlan(stage.function, sizes)
