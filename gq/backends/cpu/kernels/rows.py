"""Kernels for formulas with folds, which combine in the order of `ops.reduction.fold_rows`.

A row is walked once for each level of folds, and once more to store the results.
"""

from collections.abc import Callable, Iterable

from gq.backends.cpu.heap import LINE, round_up
from gq.backends.cpu.isa import Isa
from gq.backends.cpu.jobs import GROUP_COLUMNS, GROUP_ROWS, Access, Elementwise
from gq.backends.cpu.kernels import primitives
from gq.backends.cpu.kernels.builder import Code, Int, Value, Variable, element, size_of, vector
from gq.backends.cpu.kernels.formulas import Evaluation, Operands, needed
from gq.backends.cpu.kernels.intrinsics import vector_kernel
from gq.backends.cpu.kernels.maps import over_columns, wide_lanes
from gq.ops.reduction import COMBINERS, LANES, identity
from gq.runtime.formula import Apply, Fold, Formula, Load, operands_of

_CHEAP = 5  # operations that are done again rather than kept


def _levels(formula: Formula) -> list[dict[int, Fold]]:
    """The folds of each walk, by position."""
    depths: list[int] = []
    levels: list[dict[int, Fold]] = []
    for position, instruction in enumerate(formula.instructions):
        depth = max((depths[operand] for operand in operands_of(instruction)), default=0)
        if isinstance(instruction, Fold):
            if depth == len(levels):
                levels.append({})
            levels[depth][position] = instruction
            depth += 1
        depths.append(depth)
    return levels


def _fold_bytes(formula: Formula) -> int:
    return round_up(8 * sum(map(len, _levels(formula))), LINE)


def _varying(spec: Elementwise) -> set[int]:
    """The values that change along a row."""
    varying: set[int] = set()
    for position, instruction in enumerate(spec.formula.instructions):
        if isinstance(instruction, Load):
            if spec.inputs[instruction.index] not in (Access.SCALAR, Access.PER_ROW):
                varying.add(position)
        elif not isinstance(instruction, Fold) and varying.intersection(operands_of(instruction)):
            varying.add(position)
    return varying


def _worth_keeping(spec: Elementwise) -> int | None:
    """The dearest value that one walk computes and a later one needs, as softmax's powers."""
    formula, varying, levels = spec.formula, _varying(spec), _levels(spec.formula)
    fixed = set(range(len(formula.instructions))) - varying
    walks = [[fold.value for fold in level.values()] for level in levels] + [list(formula.results)]
    seen: set[int] = set()
    repeated: set[int] = set()
    for wanted in walks:
        computed = set(needed(formula, wanted, fixed))
        repeated |= computed & seen
        seen |= computed

    def cost(position: int) -> int:
        work = needed(formula, [position], fixed)
        return sum(isinstance(formula.instructions[n], Apply) for n in work)

    best = max(sorted(repeated), key=cost, default=None)
    return best if best is not None and cost(best) > _CHEAP else None


def _start(code: Code, fold: Fold, lanes: int) -> Value:
    return primitives.constant(code, identity(fold.reducer, fold.dtype), lanes)


def _combine(code: Code, fold: Fold, a: Value, b: Value) -> Value:
    return primitives.apply(code, COMBINERS[fold.reducer], fold.dtype, [a, b])


class _Row:
    """One walk along a row. What is fixed along it is computed in a single lane.

    Between walks, `scratch` holds the row's finished folds and then its kept values.
    """

    def __init__(
        self,
        operands: Operands,
        spec: Elementwise,
        row: Int,
        length: Int,
        scratch: Int,
        earlier: list[dict[int, Fold]],
    ) -> None:
        self._operands, self._spec, self._code = operands, spec, operands.code
        self._row, self._length, self._folds = row, length, scratch
        self._slots = [position for level in _levels(spec.formula) for position in level]
        self._scratch = scratch + _fold_bytes(spec.formula)
        self._varying, self._kept = _varying(spec), _worth_keeping(spec)
        self._scalars = Evaluation(operands, row, self._code.int(0), 1)
        done = {position: fold for level in earlier for position, fold in level.items()}
        self._is_kept = self._kept in needed(spec.formula, done)
        for position, fold in done.items():
            stored = self._code.load(vector(element(fold.dtype), 1), self._slot(position))
            self._scalars.known[position] = primitives.from_memory(self._code, stored, fold.dtype)

    def _slot(self, position: int) -> Int:
        return self._folds + 8 * self._slots.index(position)

    def fold(self, folds: dict[int, Fold]) -> None:
        code, wanted = self._code, [fold.value for fold in folds.values()]
        scalars = self._fixed(wanted)
        totals = {n: Variable(code, _start(code, fold, LANES)) for n, fold in folds.items()}
        keeps = not self._is_kept and self._kept in needed(self._spec.formula, wanted, scalars)

        def visit(column: Int, count: Int | None) -> None:
            evaluation = self._at(column, LANES, count, scalars)
            for position, fold in folds.items():
                total = totals[position].get()
                combined = _combine(code, fold, total, evaluation.value(fold.value))
                if count is not None:
                    combined = code.ir.select(code.first_lanes(count, LANES), combined, total)
                totals[position].set(combined)
            if keeps and self._kept is not None:
                stored = primitives.to_memory(code, evaluation.value(self._kept), self._kept_dtype)
                code.store(stored, self._scratch, column * size_of(stored.type.element))

        whole = self._length & -LANES
        with code.loop(0, whole, LANES) as column:
            visit(column, None)
        with code.when(whole < self._length):
            visit(whole, self._length - whole)
        for position, fold in folds.items():
            total = totals[position].get()
            while total.type.count > 1:
                total = _combine(code, fold, *code.split(total, total.type.count // 2))
            code.store(primitives.to_memory(code, total, fold.dtype), self._slot(position))

    def store(self) -> None:
        code, spec = self._code, self._spec
        along = [n for n, access in enumerate(spec.outputs) if access is not Access.PER_ROW]
        for output in sorted(set(range(len(spec.outputs))) - set(along)):
            self._scalars.store(output)
        scalars = self._fixed(spec.formula.results[output] for output in along)

        def visit(column: Int, lanes: int, count: Int | None) -> None:
            evaluation = self._at(column, lanes, count, scalars)
            for output in along:
                evaluation.store(output)

        if along:
            over_columns(code, code.int(0), self._length, wide_lanes(code.isa, spec), visit)

    @property
    def _kept_dtype(self) -> str:
        return self._spec.formula.instructions[self._kept or 0].dtype

    def _fixed(self, wanted: Iterable[int]) -> dict[int, Value]:
        work = needed(self._spec.formula, wanted, self._scalars.known)
        self._scalars.values(position for position in work if position not in self._varying)
        return {n: value for n, value in self._scalars.known.items() if n not in self._varying}

    def _at(
        self, column: Int, lanes: int, count: Int | None, scalars: dict[int, Value]
    ) -> Evaluation:
        code = self._code
        known = {n: code.shuffle(value, value, [0] * lanes) for n, value in scalars.items()}
        if self._is_kept and self._kept is not None:
            kind = element(self._kept_dtype)
            stored = code.load(vector(kind, lanes), self._scratch, column * size_of(kind))
            known[self._kept] = primitives.from_memory(code, stored, self._kept_dtype)
        return Evaluation(self._operands, self._row, column, lanes, count, known)


def along(isa: Isa, spec: Elementwise) -> Callable[..., None]:
    """Folds over the columns.

    Short rows take each walk in groups, so that one's work hides the latency of another's fold.
    """
    levels, kept = _levels(spec.formula), _worth_keeping(spec)
    kept_bytes = 0 if kept is None else size_of(element(spec.formula.instructions[kept].dtype))

    def body(
        code: Code, table: Int, outer: Int, top: Int, rows: Int, _: Int, length: Int, scratch: Int
    ) -> None:
        operands = Operands(code, spec, table, outer)
        group = code.select(length <= GROUP_COLUMNS, GROUP_ROWS, 1)
        pitch = ((length + LANES - 1) & -LANES) * kept_bytes + _fold_bytes(spec.formula)
        with code.loop(0, rows, group) as first:
            for walk in range(len(levels) + 1):
                with code.loop(0, code.min(rows - first, group)) as member:
                    place = top + first + member, length, scratch + member * pitch
                    row = _Row(operands, spec, *place, levels[:walk])
                    if walk < len(levels):
                        row.fold(levels[walk])
                    else:
                        row.store()

    return vector_kernel(isa, body)


def across(isa: Isa, spec: Elementwise) -> Callable[..., None]:
    """Folds over the rows, with a fold in each lane, as a global pool of NHWC data needs."""

    def body(
        code: Code, table: Int, outer: Int, _: Int, rows: Int, left: Int, columns: Int
    ) -> None:
        operands = Operands(code, spec, table, outer)

        def visit(column: Int, lanes: int, count: Int | None) -> None:
            fixed = operands.loads(Access.SCALAR, Access.PER_COLUMN)
            known = Evaluation(operands, code.int(0), column, lanes, count).values(fixed)

            def at(row: Int) -> Evaluation:
                return Evaluation(operands, row, column, lanes, count, known)

            for folds in _levels(spec.formula):
                for position, fold in folds.items():
                    known[position] = _fold_down(code, fold, lanes, rows, at)
            for output, access in enumerate(spec.outputs):
                with code.loop(0, 1 if access is Access.PER_COLUMN else rows) as row:
                    at(row).store(output)

        over_columns(code, left, columns, wide_lanes(isa, spec), visit)

    return vector_kernel(isa, body)


def _fold_down(
    code: Code, fold: Fold, lanes: int, rows: Int, at: Callable[[Int], Evaluation]
) -> Value:
    start = _start(code, fold, lanes)
    if not fold.dtype.startswith("float"):  # any order gives the same result
        total = Variable(code, start)
        with code.loop(0, rows) as row:
            total.set(_combine(code, fold, total.get(), at(row).value(fold.value)))
        return total.get()
    totals, size = code.temporary(start.type, LANES), size_of(start.type)

    def take_in(slot: Int, value: Value) -> None:
        total = code.load(start.type, totals, slot * size)
        code.store(_combine(code, fold, total, value), totals, slot * size)

    with code.loop(0, LANES) as slot:
        code.store(start, totals, slot * size)
    with code.loop(0, rows) as row:
        take_in(row % LANES, at(row).value(fold.value))
    half = Variable(code, LANES // 2)
    with code.loop(1, LANES.bit_length()):
        with code.loop(0, half.get()) as slot:
            take_in(slot, code.load(start.type, totals, (slot + half.get()) * size))
        half.set(half.get() // 2)
    return code.load(start.type, totals)
