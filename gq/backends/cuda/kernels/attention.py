"""Fused attention: a product, a formula that folds its rows, and a product of the result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel, bytes_moved
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.folds import define_folds
from gq.backends.cuda.codegen.printer import c_type
from gq.backends.cuda.codegen.space import Space, vector_width
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, round_up, template
from gq.backends.cuda.driver import Device, Launch
from gq.backends.cuda.flow import Flow, is_whole
from gq.backends.cuda.kernels.product import matrix, panel_pitch, transposed_matrix
from gq.backends.cuda.memory import Memory
from gq.ir.types import BYTE_DTYPES
from gq.ops.reduction import LANES
from gq.runtime.program import MatmulStep, RowStep, Step
from gq.runtime.views import Buffer, View, dense_strides

_THREADS = 128
_QUERIES_A_TURN = _THREADS // 4
_MOST_KEYS, _WIDEST_HEAD = 512, 128
_RUN = 8


def fusions(last: Step, flow: Flow, device: Device) -> Iterator[Candidate]:
    fold = flow.writer(last.a) if isinstance(last, MatmulStep) else None
    if not isinstance(last, MatmulStep) or not isinstance(fold, RowStep):
        return
    for scores in fold.inputs:
        first = flow.writer(scores)
        if isinstance(first, MatmulStep) and _is_attention(first, fold, last):
            hidden = flow.hidden([first, fold, last], [scores, last.a])
            queries = round_up(first.shape[2], _QUERIES_A_TURN)
            shares = {min(share, queries) for share in (32, 64, 256)} if len(hidden) == 2 else ()
            forms = (_Attention(first, fold, last, hidden, share) for share in sorted(shares))
            yield from (form.candidate(device) for form in forms if form.fits(device))


def _is_attention(first: MatmulStep, fold: RowStep, last: MatmulStep) -> bool:
    keys = first.shape[-1]
    if first.shape != last.a.shape or fold.shape[-1] != keys or not 1 < keys <= _MOST_KEYS:
        return False
    loadable = vector_width(first.b) >= 4 and vector_width(last.b, axis=-2) >= 4
    narrow = max(first.a.shape[-1], last.shape[-1]) <= _WIDEST_HEAD
    bytewise = {first.a.dtype, last.a.dtype} <= BYTE_DTYPES
    return loadable and narrow and bytewise and _keeps_to_its_row(first, fold, last)


def _keeps_to_its_row(first: MatmulStep, fold: RowStep, last: MatmulStep) -> bool:
    """Whether all that passes between the steps, such as a scale, belongs to one query."""

    def one_a_row(view: View) -> bool:
        return view.offset == 0 and view.strides == (*dense_strides(view.shape[:-1]), 0)

    scores, written = first.outputs[0].buffer, {view.buffer: view for view in fold.outputs}
    sides = [view for view in last.inputs if view.buffer in written]
    others = (*fold.tables, last.b, *last.tables)
    return (
        len(first.outputs) == 1
        and all(is_whole(view) for view in fold.inputs if view.buffer is scores)
        and all(one_a_row(view) and one_a_row(written[view.buffer]) for view in sides)
        and all(view.buffer is not scores for view in (*others, *last.inputs))
        and all(view.buffer not in written for view in others)
    )


@dataclass(frozen=True)
class _Attention:
    first: MatmulStep
    fold: RowStep
    last: MatmulStep
    hidden: frozenset[Buffer]
    share: int  # the queries of one block

    @property
    def slots(self) -> int:
        return ceil_div(self.first.shape[-1], LANES)

    @property
    def width(self) -> int:
        return round_up(self.last.shape[-1], 32)

    @property
    def pitches(self) -> tuple[int, int]:
        """Of the keys and of the values."""
        return panel_pitch(self.first.a.shape[-1]), panel_pitch(self.slots * LANES)

    @property
    def shared_bytes(self) -> int:
        return self.slots * LANES * self.pitches[0] + self.width * self.pitches[1]

    @property
    def blocks_a_head(self) -> int:
        return ceil_div(self.first.shape[2], self.share)

    @property
    def blocks(self) -> int:
        return self.first.shape[0] * self.first.shape[1] * self.blocks_a_head

    def fits(self, device: Device) -> bool:
        return self.shared_bytes <= device.shared_bytes_per_block

    def candidate(self, device: Device) -> Candidate:
        steps = self.first, self.fold, self.last
        seconds = cost.estimate(device, self._work(), bytes_moved(steps, self.hidden))
        return Candidate(f"attention_{self.share}", steps, seconds, self._build, self.hidden)

    def _build(self, memory: Memory) -> Launch:
        first, last, scores = self.first, self.last, self.first.outputs[0]
        widest = max(view.buffer.itemsize for view in last.outputs)
        run = max(min(16 // widest, 16 if self.width % 64 == 0 else 8), 4)
        scoring, folding = Space.of(first, 2).with_run(_RUN), Space.of(self.fold).with_run(_RUN)
        finishing = Space.of(last, 2).with_run(run)
        definitions = [
            define_epilogue("Scoring", scoring, scores.buffer),
            define_folds("Formula", folding, -1, in_registers=True, ports=self._ports()),
            define_epilogue("Epilogue", finishing),
        ]
        queries, keys, values = matrix(first.a), matrix(first.b), transposed_matrix(last.b, True)
        row = template(
            "ScoreRow", "Formula", self.slots, c_type(scores.dtype), c_type(last.a.dtype)
        )
        kind = template(
            "Attention",
            *(queries.type, keys.type, values.type),
            *("Scoring", "Formula", row, "Epilogue", _THREADS),
            *(ceil_div(first.a.shape[-1], 32), self.pitches[0], self.width, self.pitches[1]),
        )
        parts = (queries, keys, values, scoring, folding, finishing)
        members = (
            *(p.argument(memory) for p in parts),
            divisor(self.blocks_a_head),
            *ints(self.share),
        )
        kernel = Kernel(
            "attention", "attention.cuh", definitions, kind, _THREADS, 3 if self.slots < 8 else 1
        )
        return kernel.launch(memory, (self.blocks,), members, self.shared_bytes)

    def _ports(self) -> dict[str, str]:
        inputs = (i for i, view in enumerate(self.fold.inputs) if view.buffer in self.hidden)
        outputs = (i for i, view in enumerate(self.fold.outputs) if view.buffer in self.hidden)
        return {f"in{i}": "scores" for i in inputs} | {f"out{i}": "weights" for i in outputs}

    def _work(self) -> cost.Work:
        queries = min(self.share, round_up(self.first.shape[2], 8))
        keys, depth = self.slots * LANES, round_up(self.first.a.shape[-1], 32) + self.width
        each = sum(cost.instruction_count(step.formula) for step in (self.first, self.fold))
        finishing = queries * self.width * (cost.instruction_count(self.last.formula) + 8)
        return cost.Work(
            blocks=self.blocks,
            threads=_THREADS,
            registers=min(self.slots * _RUN + 72, 255),
            shared_bytes=self.shared_bytes,
            macs=2 * queries * keys * depth,
            instructions=queries * keys * (each + 2) + finishing + 2 * keys * depth,
            global_traffic=(keys + queries) * depth,
            shared_traffic=queries / 8 * keys * depth,
            latency=cost.MEMORY_LATENCY * (1 + ceil_div(queries, _QUERIES_A_TURN)),
        )
