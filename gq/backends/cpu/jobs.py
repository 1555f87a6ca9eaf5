"""The records through which the planner tells kernels their sizes and addresses.

Every field is an int64, and strides count bytes. Only `Access` is compiled into a kernel, so a
new batch size or sequence length needs no new code.
"""

from enum import Enum
from typing import NamedTuple

from gq.runtime.formula import Formula

SLACK = 256  # kernels may read this many bytes past any array, and write as far past scratch
HEADER = 64  # scratch starts with the number of the block that is staged in it
STRIP = 64  # the most columns of sums that wait for the formula at one time
STRIP_PITCH = STRIP * 4
GROUP_ROWS, GROUP_COLUMNS = 4, 1024  # rows up to this long are folded so many at a time
BYTE_TABLE = 256


class Access(Enum):
    """How a kernel walks one operand of a formula, over a block of rows and columns."""

    SCALAR = "one value for the block"
    PER_ROW = "one value a row"
    PER_COLUMN = "the same dense values in every row"
    DENSE = "adjacent columns"
    STRIDED = "any strides"
    TRANSPOSED = "adjacent rows"
    INTERLEAVED = "adjacent rows, of which there are few; then the next column"


class Elementwise(NamedTuple):
    """What is compiled into a kernel that applies a formula.

    Such a kernel takes `(operands, outer, row, rows, column, columns, sums, pitch)`. `operands`
    holds the number of outer axes; each input's and output's address, row stride and column stride;
    each table's address and length; and for each outer axis, fastest first, its size and then its
    stride in each input and output.
    """

    formula: Formula
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    tables: tuple[bool, ...]  # whether each has exactly `BYTE_TABLE` bytes for entries


class Task(NamedTuple):
    """One launch: `driver(job, item, scratch)` for each item, in any order, on any thread."""

    driver: int
    job: int
    items: int


class Schedule(NamedTuple):
    """Tasks that run one after another."""

    tasks: int
    task_count: int
    threads: int
    counters: int  # for each thread the items claimed of each task, then the items done
    counter_pitch: int
    scratch: int
    scratch_pitch: int


class Board(NamedTuple):
    """Where a caller meets the workers: the addresses of shared state, then of C's functions."""

    offer: int  # the schedule to help with, or 0
    visitors: int  # the number of workers that are looking at it
    sleepers: int
    dismissed: int
    mutex: int
    condition: int
    sched_yield: int
    pthread_mutex_lock: int
    pthread_mutex_unlock: int
    pthread_cond_wait: int
    pthread_cond_broadcast: int


class Binding(NamedTuple):
    """A word of some record that must point into one of the caller's arrays."""

    place: int
    argument: int  # where the array's address is kept
    offset: int
    part_bytes: int


class Parts(NamedTuple):
    """One instance of a program, which runs parts of a batch on one thread while any are left."""

    parts: int
    taken: int  # the address of the counter that instances share
    bindings: int
    binding_count: int
    tasks: int
    task_count: int


class Blocks(NamedTuple):
    """An elementwise kernel's space, cut into the items of a task."""

    kernel: int
    operands: int
    outers: int
    rows: int
    columns: int
    outer_block: int
    row_block: int
    column_block: int


class Source(NamedTuple):
    """Images, cut into blocks of output pixels, and how to stage the patch that a block reads.

    A block is whole images, whole rows of one image or part of one row, so its pixels are adjacent.
    """

    address: int
    images: int
    inner_images: int  # image `n` starts at `divmod(n, inner_images)` times the next two
    outer_stride: int
    image_stride: int
    row_stride: int
    pixel_stride: int
    height: int
    width: int
    channels: int
    output_height: int
    output_width: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    reach_y: int
    reach_x: int
    block_images: int
    block_height: int  # this and the next are the largest: blocks are as even as `grain` allows
    block_width: int
    blocks_down: int
    blocks_across: int
    grain_y: int
    grain_x: int
    is_shared: int  # whether other threads wrote some of it
    convert: int  # `convert(to, from, elements)`, or 0 to read the image where it is
    fill: int  # a row of padding, as wide as the patch
    patch_pixel: int
    patch_row: int
    patch_image: int


class Panel(NamedTuple):
    """The packed weights of a few vectors of columns: initial sums, steps, repeated steps."""

    multiply: int
    weights: int
    nbytes: int
    steps: int
    offsets: int  # for each step, an int32 distance from a row's start to its word
    repeats: int  # as int32: where each vector's repeated steps begin and end, then their offsets
    start: int  # what its group of channels adds to each of those
    column: int
    columns: int
    prepare: int  # the kernel that lays out the operand which was not packed ahead, or 0


class Strip(NamedTuple):
    """Adjacent panels, whose sums go through the formula together."""

    first_panel: int
    end_panel: int
    column: int
    columns: int
    fused: int  # a kernel that both multiplies and finishes a lone panel, or 0


class Matrices(NamedTuple):
    """The right-hand operands of a product of two activations."""

    address: int
    outer_stride: int
    inner_stride: int
    column_stride: int
    depth_stride: int
    depth: int


class Gemm(NamedTuple):
    """A convolution or matrix product. An item is a block of pixels and a share of the strips."""

    source: int
    row_offsets: int  # for each pixel of a block, an int32 distance from the block's start
    panels: int
    strips: int
    strip_count: int
    shares: int
    tile_rows: int
    chunk: int  # the rows of sums that are kept at one time
    finish: int
    operands: int
    matrices: int  # or 0, if the weights are packed
    patch: int  # this and the next two are offsets into scratch
    packed: int
    sums: int


class Windows(NamedTuple):
    """A depthwise convolution or a pool. An item is a block of pixels and a share of channels."""

    source: int
    reduce: int  # `reduce(job, image, y, rows, x, columns, channel, sums)` does a run of channels
    reduce_last: int  # the same for a last run that is shorter
    run: int
    weights: int
    size_y: int
    size_x: int
    gap_y: int
    gap_x: int
    share: int  # channels
    chunk: int  # the output rows that are summed at one time
    finish: int
    operands: int
    pitch: int
    words: int  # the distance from the sums to free scratch


class Winograd(NamedTuple):
    """A 3x3 convolution by F(4x4, 3x3). An item is a block of tiles and a share of the strips."""

    source: int
    weights: int
    panel_bytes: int
    steps: int  # pairs of input channels
    columns: int
    lanes: int
    strip: int  # columns
    shares: int
    filter_excess: int  # for paired steps, the negated sums of `b0 b1`, by panel and position
    input_excess: int  # the kernel that sums their `a0 a1`, or 0 if steps are not paired
    transform_input: int
    multiply: int
    transform_output: int
    finish: int
    operands: int
    tiles: int  # the most in a block, rounded up to whole register tiles
    input_pitch: int  # from one of the 36 positions to the next
    product_pitch: int
    inputs: int  # this and the rest are offsets into scratch
    filters: int
    products: int
    sums: int
    excess: int


TILE = 4  # the side of a Winograd tile, in output pixels
POINTS = 6  # and in transformed values
CHUNK_STEPS = 32  # the steps whose filters are transformed at one time
PANEL_VECTORS = 2  # the width of a Winograd panel
