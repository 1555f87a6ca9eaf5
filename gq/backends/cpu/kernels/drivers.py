"""The loop nests. Each does one item of a task, by calling vector kernels on blocks in cache."""

from collections.abc import Callable

from gq.backends.cpu.isa import WORD, Isa
from gq.backends.cpu.jobs import (
    HEADER,
    STRIP,
    STRIP_PITCH,
    Blocks,
    Gemm,
    Matrices,
    Panel,
    Source,
    Strip,
    Windows,
)
from gq.backends.cpu.kernels.intrinsics import (
    call,
    helper,
    least,
    most,
    peek,
    poke,
    prefetch,
    reader,
)

source_at, panel_at, strip_at, _matrices_at = map(reader, (Source, Panel, Strip, Matrices))
_gemm_at, _windows_at = reader(Gemm), reader(Windows)
_FETCHED_BYTES = 160 << 10
_PANEL_BYTES = 8 * len(Panel._fields)


@helper
def _piece(index: int, count: int, size: int, grain: int) -> tuple[int, int]:
    grains = (size + grain - 1) // grain
    start = grains * index // count * grain
    return start, least(grains * (index + 1) // count * grain, size) - start


@helper
def locate(source: Source, block: int) -> tuple[int, int, int, int, int, int]:
    """A block's first image, row and column, and how many it has of each."""
    down, across = source.blocks_down, source.blocks_across
    image = block // (across * down) * source.block_images
    y, height = _piece(block // across % down, down, source.output_height, source.grain_y)
    x, width = _piece(block % across, across, source.output_width, source.grain_x)
    return image, y, x, least(source.block_images, source.images - image), height, width


@helper
def fetch_rows(source: Source, image: int, y: int, height: int) -> None:
    """Ask at once for what some output rows read, as lines from another core are slow to come."""
    top = y * source.stride_y - source.pad_y
    bottom = least(top + (height - 1) * source.stride_y + source.reach_y, source.height)
    first, end = most(top, 0) * source.row_stride, bottom * source.row_stride
    if source.is_shared and source.blocks_across == 1 and end - first <= _FETCHED_BYTES:
        for offset in range(first, end, 64):
            prefetch(image + offset)


@helper
def stage(source: Source, patch: int, start: int, y: int, x: int, height: int, width: int) -> None:
    """Copy what some output pixels read of the image at `start`, padded and converted."""
    left = x * source.stride_x - source.pad_x
    span = (width - 1) * source.stride_x + source.reach_x
    before = least(most(-left, 0), span)
    inside = most(least(source.width - left, span) - before, 0)
    for row in range((height - 1) * source.stride_y + source.reach_y):
        to = patch + row * source.patch_row
        line = y * source.stride_y - source.pad_y + row
        done = 0
        if 0 <= line < source.height and inside:
            if before:
                call(source.convert, to, source.fill, before * source.channels)
            pixels = start + line * source.row_stride + (left + before) * source.pixel_stride
            call(source.convert, to + before * source.patch_pixel, pixels, inside * source.channels)
            done = before + inside
        if done < span:
            rest = (span - done) * source.channels
            call(source.convert, to + done * source.patch_pixel, source.fill, rest)


def blocks(isa: Isa) -> Callable[..., None]:
    def driver(job: Blocks, item: int, scratch: int) -> None:
        across = (job.columns + job.column_block - 1) // job.column_block
        down = (job.rows + job.row_block - 1) // job.row_block
        first = item // (across * down) * job.outer_block
        row = item // across % down * job.row_block
        column = item % across * job.column_block
        rows = least(job.row_block, job.rows - row)
        columns = least(job.column_block, job.columns - column)
        for outer in range(first, least(first + job.outer_block, job.outers)):
            call(job.kernel, job.operands, outer, row, rows, column, columns, scratch + HEADER, 0)

    return driver


@helper
def _block_start(job: Gemm, block: int, scratch: int) -> int:
    """Where the block's first window is: in the image, or in a patch that is staged once."""
    source = source_at(job.source, 0)
    image, y, x, images, height, width = locate(source, block)
    outer, inner = image // source.inner_images, image % source.inner_images
    start = source.address + outer * source.outer_stride + inner * source.image_stride
    is_new = peek(scratch) != block
    poke(scratch, block)
    if is_new and job.shares > 1:
        fetch_rows(source, start, y, height)
    if not source.convert:
        start += y * source.stride_y * source.row_stride
        return start + x * source.stride_x * source.pixel_stride
    if is_new:
        for index in range(images):
            patch = scratch + job.patch + index * source.patch_image
            stage(source, patch, start + index * source.image_stride, y, x, height, width)
    return scratch + job.patch


@helper
def _pack(job: Gemm, strip: Strip, image: int, packed: int) -> None:
    b, inner_images = _matrices_at(job.matrices, 0), source_at(job.source, 0).inner_images
    matrix = b.address + image // inner_images * b.outer_stride
    matrix += image % inner_images * b.inner_stride
    for number in range(strip.first_panel, strip.end_panel):
        panel = panel_at(job.panels, number)
        columns = matrix + panel.column * b.column_stride
        call(panel.prepare, job.matrices, packed + panel.weights, columns, panel.columns)


def gemm(isa: Isa) -> Callable[..., None]:
    def driver(address: int, item: int, scratch: int) -> None:
        job = _gemm_at(address, 0)
        source = source_at(job.source, 0)
        block, share = item // job.shares, item % job.shares
        image, y, x, images, height, width = locate(source, block)
        start = _block_start(job, block, scratch)
        pixel, pixels = y * source.output_width + x, images * height * width
        sums = scratch + job.sums
        first = job.strip_count * share // job.shares
        for index in range(first, job.strip_count * (share + 1) // job.shares):
            strip = strip_at(job.strips, index)
            packed = 0
            if job.matrices:
                packed = scratch + job.packed
                _pack(job, strip, image, packed)
            done = 0
            if strip.fused and pixels >= job.tile_rows:
                done = pixels - pixels % job.tile_rows
                only = job.panels + strip.first_panel * _PANEL_BYTES
                group = start + panel_at(only, 0).start
                call(strip.fused, address, only, group, image, pixel, done)
            for row in range(done, pixels, job.chunk):
                rows = least(job.chunk, pixels - row)
                for number in range(strip.first_panel, strip.end_panel):
                    panel = panel_at(job.panels, number)
                    weights = packed + panel.weights
                    # While a strip is at work, its rows share the fetching of the next one.
                    following = panel.nbytes * (strip.end_panel - strip.first_panel)
                    ahead = weights + following + panel.nbytes * row // pixels
                    call(
                        panel.multiply,
                        job.panels + number * _PANEL_BYTES,
                        weights,
                        start + panel.start,
                        job.row_offsets + WORD * row,
                        rows,
                        sums + WORD * (panel.column - strip.column),
                        ahead,
                        pixels,
                    )
                call(
                    job.finish,
                    job.operands,
                    image,
                    pixel + row,
                    rows,
                    strip.column,
                    strip.columns,
                    sums,
                    STRIP_PITCH,
                )

    return driver


def windows(isa: Isa) -> Callable[..., None]:
    def driver(address: int, item: int, scratch: int) -> None:
        job = _windows_at(address, 0)
        source = source_at(job.source, 0)
        shares = (source.channels + job.share - 1) // job.share
        first_image, top, x, images, height, width = locate(source, item // shares)
        first = item % shares * job.share
        for image in range(first_image, first_image + images):
            start = source.address + image * source.image_stride
            fetch_rows(source, start, top, height)
            for y in range(top, top + height, job.chunk):
                rows = least(job.chunk, top + height - y)
                for channel in range(first, least(first + job.share, source.channels), STRIP):
                    end = least(channel + STRIP, source.channels)
                    for run in range(channel, end, job.run):
                        reduce = job.reduce if run + job.run <= end else job.reduce_last
                        to = scratch + HEADER + (run - channel) * job.pitch // STRIP
                        call(reduce, address, start, y, rows, x, width, run, to)
                    call(
                        job.finish,
                        job.operands,
                        image,
                        y * source.output_width + x,
                        rows * width,
                        channel,
                        end - channel,
                        scratch + HEADER,
                        job.pitch,
                    )

    return driver
