"""A formula without folds as a struct whose loads, arithmetic and stores are separate calls.

A kernel orders these as suits it:

    Cursor at = epilogue.cursor(batch, row, column);
    Columns columns = epilogue.load_columns(at);     // what is the same in every row
    Elements elements = epilogue.load_elements(at);  // the rest, such as a residual
    epilogue.store(at, epilogue.compute(columns, elements, sums));
"""

import itertools
from collections.abc import Container

from gq.backends.cuda.codegen.printer import c_type, needed
from gq.backends.cuda.codegen.space import Space, is_constant
from gq.backends.cuda.codegen.text import block, for_each_element
from gq.runtime.formula import Accumulator, Load
from gq.runtime.views import Buffer


def define_epilogue(
    name: str, space: Space, passed: Buffer | None = None, hidden: Container[Buffer] = ()
) -> str:
    """The C++ struct. Its value is `space.argument(memory)`.

    In a fused kernel, `Results::passed()` is the output that goes on to the next step, and
    `store` leaves out those that are `hidden`.
    """
    by_row = [i for i, view in enumerate(space.inputs) if space.varies_by_row(view)]
    by_column = [i for i in range(len(space.inputs)) if i not in by_row]
    constant = all(is_constant(space.inputs[i]) for i in by_column)
    lines = [
        f"static constexpr bool COLUMNS_ARE_CONSTANT = {str(constant).lower()};",
        *space.members(),
        *_loads(space, "Columns", by_column),
        *_loads(space, "Elements", by_row),
        *_results(space, passed, hidden),
        *_compute(space, by_row),
    ]
    return "\n".join(block(space.heading(name), lines, "};"))


def _loads(space: Space, name: str, inputs: list[int]) -> list[str]:
    fields = (f"{space.run_type(space.inputs[i])} in{i};" for i in inputs)
    loads = ", ".join(f"in{i}.load(at)" for i in inputs)
    signature = f"GQ_DEVICE {name} load_{name.lower()}(const Cursor& at) const"
    return block(f"struct {name}", fields, "};") + block(signature, [f"return {{{loads}}};"])


def _results(space: Space, passed: Buffer | None, hidden: Container[Buffer]) -> list[str]:
    fields, stores = [], []
    for i, view in enumerate(space.outputs):
        kind = f"Run<{c_type(view.dtype)}, RUN>"
        fields.append(f"{kind} out{i};")
        if view.buffer is passed:
            fields.append(f"GQ_DEVICE {kind} passed() const {{ return out{i}; }}")
        if view.buffer not in hidden:
            stores.append(f"out{i}.store(at, results.out{i});")
    signature = "GQ_DEVICE void store(const Cursor& at, const Results& results) const"
    return block("struct Results", fields, "};") + block(signature, stores)


def _compute(space: Space, by_row: list[int]) -> list[str]:
    printer, instructions = space.printer, space.formula.instructions
    results = [space.result(i) for i in range(len(space.outputs))]
    live = needed(space.formula, (result.value for result in results))

    def assignment(index: int) -> str:
        instruction = instructions[index]
        if not isinstance(instruction, Load):
            return f"v{index}[e] = {printer.expression(index, 'v{}[e]'.format)};"
        holder = "elements" if instruction.index in by_row else "columns"
        run = f"{holder}.in{instruction.index}"
        return f"v{index}[e] = {space.element(instruction.index, run)};"

    lines = [f"{printer.type_of(index)} v{index}[RUN];" for index in live]
    # A division ends in a branch, which nothing is scheduled across. With the divisions of a run
    # side by side, the work before and after them overlaps between its elements.
    for _, stretch in itertools.groupby(live, printer.branches):
        lines += for_each_element(list(map(assignment, stretch)))
    for i, result in enumerate(results):
        lines += result.gather(f"r{i}", f"v{result.value}[e]")
    packed = ", ".join(f"{result.pack}(r{i})" for i, result in enumerate(results))
    total = next((c_type(i.dtype) for i in instructions if isinstance(i, Accumulator)), "void")
    parameters = f"const Columns& columns, const Elements& elements, const {total}* sums"
    return block(
        f"GQ_DEVICE Results compute({parameters}) const", [*lines, f"return {{{packed}}};"]
    )
