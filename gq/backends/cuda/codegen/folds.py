"""A formula with folds as a struct that makes one pass over a row for each generation of folds.

The walkers of rows.cuh decide which thread sees which elements.
"""

from collections.abc import Iterable, Mapping

from gq.backends.cuda.codegen.printer import literal, needed
from gq.backends.cuda.codegen.space import Space
from gq.backends.cuda.codegen.text import block, for_each_element
from gq.ops.reduction import identity
from gq.runtime.formula import Fold, Load, operands_of


def define_folds(
    name: str,
    space: Space,
    axis: int,
    in_registers: bool,
    ports: Mapping[str, str] | None = None,
) -> str:
    """The C++ struct, which folds over `axis`. Its value is `space.argument(memory)`.

    With `in_registers` each value is computed once and kept; otherwise each pass starts from
    memory again. `ports` maps operands, such as "in0" or "out1", to the members of the walker that
    stand in for them, with an entry for each slot.
    """
    passes = _Passes(space, axis, in_registers, ports or {})
    run = block("GQ_DEVICE void run(Walker& walker) const", passes.lines())
    lines = [*space.members(), "template <class Walker>", *run]
    return "\n".join(block(space.heading(name), lines, "};"))


class _Passes:
    def __init__(self, space: Space, axis: int, keep: bool, ports: Mapping[str, str]) -> None:
        self.space, self.keep, self.ports = space, keep, ports
        self.printer, self.instructions = space.printer, space.formula.instructions
        self.results = [space.result(i) for i in range(len(space.outputs))]
        self.spread = [i for i, view in enumerate(space.outputs) if view.strides[axis]]
        self.generation: list[int] = []  # how many folds, one after another, a value waits for
        self.varying: set[int] = set()  # the values that differ within a row
        for index, instruction in enumerate(self.instructions):
            operands, folds = operands_of(instruction), isinstance(instruction, Fold)
            self.generation.append(max((self.generation[i] for i in operands), default=0) + folds)
            moves = isinstance(instruction, Load) and space.inputs[instruction.index].strides[axis]
            if moves or (not folds and self.varying.intersection(operands)):
                self.varying.add(index)
        self.live = needed(space.formula, (result.value for result in self.results))
        self.uniform = [index for index in self.live if index not in self.varying]
        self.computed: set[int] = set()

    def lines(self) -> list[str]:
        lines = [self._declaration(index) for index in self.live]
        last = max(self.generation[index] for index in self.live)
        for generation in range(last + 1):
            lines += self._uniform_values(generation)
            lines += self._folds(generation + 1)
            ready = [i for i in self.spread if self.generation[self.results[i].value] == generation]
            lines += self._stores(ready if self.keep else self.spread * (generation == last))
        single = [i for i in range(len(self.results)) if i not in self.spread]
        stores = [line for i in single for line in self._store(i, "walker.home")]
        return lines + (block("if (walker.leads)", stores) if stores else [])

    def _declaration(self, index: int) -> str:
        slots = "[Walker::SLOTS]" if self.keep else "[1]"
        return f"{self.printer.type_of(index)} v{index}{slots * (index in self.varying)}[RUN];"

    def _name(self, index: int) -> str:
        return f"v{index}[slot][e]" if index in self.varying else f"v{index}[e]"

    def _compute(self, indices: Iterable[int], at: str) -> list[str]:
        loads, body = [], []
        for index in indices:
            match self.instructions[index]:
                case Load(index=i):
                    port = self.ports.get(f"in{i}")
                    source = f"walker.{port}[slot]" if port else f"in{i}.load({at})"
                    loads.append(f"const auto run{index} = {source};")
                    value = self.space.element(i, f"run{index}")
                case Fold():
                    value = f"fold{index}.totals[e]"
                case _:
                    value = self.printer.expression(index, self._name)
            body.append(f"{self._name(index)} = {value};")
        return loads + for_each_element(body)

    def _uniform_values(self, generation: int) -> list[str]:
        indices = (index for index in self.uniform if self.generation[index] == generation)
        return self._compute(indices, "walker.home")

    def _varying_values(self, roots: Iterable[int]) -> list[str]:
        indices = needed(self.space.formula, roots, [*self.uniform, *self.computed])
        if self.keep:
            self.computed.update(indices)
        return self._compute(indices, "at")

    def _folds(self, generation: int) -> list[str]:
        here = ((i, self.instructions[i]) for i in self.live if self.generation[i] == generation)
        folds = {index: fold for index, fold in here if isinstance(fold, Fold)}
        takes = [
            f"fold{index}.take(e, {self._name(fold.value)}, walker.counts(at, e));"
            for index, fold in folds.items()
        ]
        values = self._varying_values(fold.value for fold in folds.values())
        return [
            *(self._lanes(index, fold) for index, fold in folds.items()),
            *_each(values + for_each_element(takes)),
            *(f"walker.fold(fold{index});" for index in folds),
        ]

    def _lanes(self, index: int, fold: Fold) -> str:
        reducer = fold.reducer.title()
        if (reducer, fold.dtype) == ("Max", "float32") and self.printer.never_minus_zero(
            fold.value
        ):
            reducer = "MaxOfMagnitudes"
        start = literal(identity(fold.reducer, fold.dtype))
        return f"Lanes<{reducer}, {self.printer.type_of(index)}, RUN> fold{index}({start});"

    def _stores(self, outputs: list[int]) -> list[str]:
        values = self._varying_values(self.results[i].value for i in outputs)
        stores = [line for i in outputs for line in self._store(i, "at")]
        # Loads cannot be moved above stores, so a kept row makes all its loads first.
        return _each(values) + _each(stores) if self.keep else _each(values + stores)

    def _store(self, output: int, at: str) -> list[str]:
        result, port = self.results[output], self.ports.get(f"out{output}")
        packed = f"{result.pack}(r{output})"
        return [
            *result.gather(f"r{output}", self._name(result.value)),
            f"walker.{port}[slot] = {packed};" if port else f"out{output}.store({at}, {packed});",
        ]


def _each(lines: list[str]) -> list[str]:
    return block("walker.each([&](int slot, const Cursor& at)", lines, "});") if lines else []
