"""Planning formulas: map and row steps, and the finishing of other steps' sums."""

import math
from collections.abc import Sequence

from gq.backends.cpu.heap import ceil_div, round_up
from gq.backends.cpu.jobs import (
    BYTE_TABLE,
    GROUP_COLUMNS,
    GROUP_ROWS,
    HEADER,
    Access,
    Blocks,
    Elementwise,
)
from gq.backends.cpu.site import Planned, Site
from gq.runtime.program import MapStep, RowStep, Step
from gq.runtime.views import View

_MOST_PLANES = 4
_LEAST_TRANSPOSED_ROWS = 3


def _access(view: View) -> Access:
    """Only constants are taken to repeat down the rows: a batch of 1 makes anything seem to."""
    repeats = view.strides[-2] == 0 and view.buffer.data is not None
    if view.strides[-1] == 0:
        return Access.SCALAR if repeats else Access.PER_ROW
    if view.strides[-1] == 1:
        return Access.PER_COLUMN if repeats else Access.DENSE
    return Access.STRIDED


def _spec(step: Step, views: Sequence[View]) -> Elementwise:
    accesses = tuple(map(_access, views))
    count = len(step.inputs)
    tables = tuple(table.size == BYTE_TABLE and table.buffer.itemsize == 1 for table in step.tables)
    return Elementwise(step.formula, accesses[:count], accesses[count:], tables)


def _operand_table(site: Site, step: Step, views: Sequence[View]) -> int:
    """The table that `Elementwise` describes."""
    shape = views[0].shape
    outer_axes = [axis for axis in reversed(range(len(shape) - 2)) if shape[axis] > 1]
    entries = [len(outer_axes)]
    for view in views:
        entries += [site.address(view), *(n * view.buffer.itemsize for n in view.strides[-2:])]
    for table in step.tables:
        entries += [site.table_address(table), table.size]
    for axis in outer_axes:
        entries += [shape[axis], *(view.strides[axis] * view.buffer.itemsize for view in views)]
    return site.heap.records(entries)


def operand_views(step: Step) -> list[View]:
    """The inputs, then the outputs, with two axes at least."""
    shape = (1,) * (2 - len(step.shape)) + step.shape
    return [view.broadcast(shape) for view in step.inputs + step.outputs]


def rows_run_on(step: Step) -> bool:
    """Whether, in every operand, each image's pixels go on where the last one's ended."""
    images, pixels, channels = step.shape
    return all(view.reshape((images * pixels, channels)) for view in operand_views(step))


def finishing(step: Step) -> Elementwise:
    return _spec(step, _finishing_views(step))


def finisher(site: Site, step: Step) -> tuple[int, int]:
    """The kernel that takes a step's sums through its formula, and its operands."""
    kernel = site.kernel("maps.finish", finishing(step))
    return kernel, _operand_table(site, step, _finishing_views(step))


def _finishing_views(step: Step) -> list[View]:
    views = operand_views(step)
    if len(step.shape) == 3 and step.shape[1] == 1:  # rows that run on are then whole images
        return [_with_row_stride(view, view.strides[0]) for view in views]
    return views


def _with_row_stride(view: View, stride: int) -> View:
    (images, _, channels), (image_stride, _, channel_stride) = view.shape, view.strides
    strides = (image_stride, stride, channel_stride)
    return View(view.buffer, view.offset, (images, images, channels), strides)


def _swapped(views: Sequence[View]) -> list[View]:
    rank = len(views[0].shape)
    return [view.transpose([*range(rank - 2), rank - 1, rank - 2]) for view in views]


def _strided_count(views: Sequence[View]) -> int:
    return sum(view.strides[-1] not in (0, 1) for view in views)


def plan_map(site: Site, step: MapStep) -> Planned:
    views = operand_views(step)
    rows, columns = views[0].shape[-2:]
    if columns > _MOST_PLANES and (turned := _with_adjacent_rows(views, len(step.inputs))):
        return _plan_transposing(site, step, turned)
    if columns > _MOST_PLANES or rows < site.isa.lanes:
        kernel = site.kernel("maps.elementwise", _spec(step, views))
        return _in_blocks(site, step, views, "map", kernel)
    views = _swapped(views)
    spec = _spec(step, views)
    if columns > 1 and all(view.strides[-2:] == (1, columns) for view in views[len(step.inputs) :]):
        outputs = (Access.INTERLEAVED,) * len(step.outputs)
        kernel = site.kernel("maps.interleaving", spec._replace(outputs=outputs), columns)
        return _in_blocks(site, step, views, "map_interleaving", kernel, whole_axis=-2)
    return _in_blocks(site, step, views, "map", site.kernel("maps.elementwise", spec), -2)


def _with_adjacent_rows(views: Sequence[View], inputs: int) -> list[View] | None:
    """The operands with rows along an axis in which some strided input is contiguous."""
    *others, last = range(len(views[0].shape))
    for view in views[:inputs]:
        if view.strides[-1] not in (0, 1) and 1 in view.strides:
            axis = view.strides.index(1)
            if view.shape[axis] >= _LEAST_TRANSPOSED_ROWS:
                order = [*(n for n in others if n != axis), axis, last]
                return [view.transpose(order) for view in views]
    return None


def _plan_transposing(site: Site, step: MapStep, views: Sequence[View]) -> Planned:
    spec = _spec(step, views)
    inputs = tuple(
        Access.TRANSPOSED if access is Access.STRIDED and view.strides[-2] == 1 else access
        for view, access in zip(views, spec.inputs, strict=False)
    )
    kernel = site.kernel("maps.transposing", spec._replace(inputs=inputs))
    return _in_blocks(site, step, views, "map_transposing", kernel)


def plan_rows(site: Site, step: RowStep) -> Planned:
    views = operand_views(step)
    swapped = _swapped(views)
    if _strided_count(swapped) < _strided_count(views):
        spec = _spec(step, swapped)
        outputs = tuple(
            Access.PER_COLUMN if view.strides[-2:] == (0, 1) else access
            for view, access in zip(swapped[len(step.inputs) :], spec.outputs, strict=True)
        )
        kernel = site.kernel("rows.across", spec._replace(outputs=outputs))
        return _in_blocks(site, step, swapped, "rows_across", kernel, whole_axis=-2)
    kernel = site.kernel("rows.along", _spec(step, views))
    planned = _in_blocks(site, step, views, "rows", kernel, whole_axis=-1)
    # A row keeps at most one value for each column and one for each instruction.
    length = step.shape[-1]
    row_bytes = 8 * (round_up(length, 32) + round_up(len(step.formula.instructions), 8))
    group = GROUP_ROWS if length <= GROUP_COLUMNS else 1
    return planned._replace(scratch_bytes=HEADER + group * row_bytes)


def _in_blocks(
    site: Site, step: Step, views: Sequence[View], name: str, kernel: int, whole_axis: int = 0
) -> Planned:
    """Cut the slowest axes first, but never `whole_axis`."""
    *outer, rows, columns = views[0].shape
    outers = math.prod(outer)
    work = views[0].size * (len(step.formula.instructions) + 8) / (2 * site.isa.lanes)
    wanted = site.items_for(work)
    outer_block = ceil_div(outers, wanted)
    wanted = ceil_div(wanted, outers)
    row_block = rows if whole_axis == -2 else ceil_div(rows, wanted)
    wanted = ceil_div(wanted, ceil_div(rows, row_block))
    column_block = columns if whole_axis == -1 else round_up(ceil_div(columns, wanted), 64)
    operands = _operand_table(site, step, views)
    job = Blocks(kernel, operands, outers, rows, columns, outer_block, row_block, column_block)
    items = math.prod(map(ceil_div, (outers, rows, columns), job[-3:]))
    return Planned(name, site.task("drivers.blocks", items, job), HEADER)
