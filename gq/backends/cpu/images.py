"""Describing a step's image to the drivers, and cutting its output into blocks."""

import numpy as np

from gq.backends.cpu.heap import ceil_div
from gq.backends.cpu.jobs import Source
from gq.backends.cpu.site import Site
from gq.runtime.program import WindowStep

_NOTHING = Source._make([0] * len(Source._fields))


def source_of(site: Site, step: WindowStep) -> Source:
    """The image, read in place, as yet without blocks."""
    (images, height, width, channels), g = step.image.shape, step.geometry
    pixel = channels * step.image.buffer.itemsize
    reach_y, reach_x = ((n - 1) * gap + 1 for n, gap in zip(g.size, g.dilation, strict=True))
    return _NOTHING._replace(
        address=site.address(step.image),
        images=images,
        inner_images=images,
        image_stride=height * width * pixel,
        row_stride=width * pixel,
        pixel_stride=pixel,
        height=height,
        width=width,
        channels=channels,
        output_height=g.output[0],
        output_width=g.output[1],
        stride_y=g.strides[0],
        stride_x=g.strides[1],
        pad_y=g.before[0],
        pad_x=g.before[1],
        reach_y=reach_y,
        reach_x=reach_x,
        is_shared=site.threads > 1,
    )


def rows_as_source(address: int, images: int, rows: int, row_stride: int, length: int) -> Source:
    """Matrices as images one pixel wide."""
    ones = ("width", "output_width", "stride_y", "stride_x", "reach_y", "reach_x")
    return _NOTHING._replace(
        address=address,
        images=images,
        row_stride=row_stride,
        height=rows,
        output_height=rows,
        channels=length,
        **dict.fromkeys(ones, 1),
    )


def output_pixels(source: Source) -> int:
    return source.images * source.output_height * source.output_width


def patch_size(source: Source, rows: int, columns: int) -> tuple[int, int]:
    """The input pixels that so many output pixels span."""
    height = (rows - 1) * source.stride_y + source.reach_y
    return height, (columns - 1) * source.stride_x + source.reach_x


def is_padded(source: Source) -> bool:
    height, width = patch_size(source, source.output_height, source.output_width)
    return bool(source.pad_y or source.pad_x or height > source.height or width > source.width)


def with_blocks(
    source: Source, pixels: int, joins_images: bool, grain: tuple[int, int] = (1, 1)
) -> Source:
    """Even blocks of about `pixels`, in whole multiples of `grain`."""
    (grain_y, grain_x), images = grain, source.images
    rows, columns = map(ceil_div, (source.output_height, source.output_width), grain)
    wanted = ceil_div(pixels, grain_y * grain_x)
    down, across = min(ceil_div(rows * columns, wanted), rows), ceil_div(columns, wanted)
    together = max(wanted // (rows * columns), 1) if joins_images else 1
    return source._replace(
        block_images=ceil_div(images, ceil_div(images, together)),
        block_height=min(ceil_div(rows, down) * grain_y, source.output_height),
        block_width=min(ceil_div(columns, across) * grain_x, source.output_width),
        blocks_down=down,
        blocks_across=across,
        grain_y=grain_y,
        grain_x=grain_x,
    )


def block_shape(source: Source) -> tuple[int, int, int]:
    return source.block_images, source.block_height, source.block_width


def block_count(source: Source) -> int:
    return ceil_div(source.images, source.block_images) * source.blocks_down * source.blocks_across


def fill_row(site: Site, fill: np.ndarray | None, dtype: str, channels: int, pixels: int) -> int:
    row = np.zeros((pixels, channels), dtype)
    if fill is not None:
        row[:] = fill
    return site.heap.put(row)


def with_staging(
    site: Site, source: Source, dtype: str, target: str, fill: np.ndarray | None
) -> Source:
    """Have each block's patch copied to scratch, as `target`."""
    height, width = patch_size(source, source.block_height, source.block_width)
    pixel = source.channels * np.dtype(target).itemsize
    return source._replace(
        convert=site.kernel("products.convert", dtype, target),
        fill=fill_row(site, fill, dtype, source.channels, width) if is_padded(source) else 0,
        patch_pixel=pixel,
        patch_row=width * pixel,
        patch_image=height * width * pixel,
    )


def strides_read(source: Source) -> tuple[int, int, int]:
    """Those of images, rows and pixels where the microkernel finds them."""
    if source.convert:
        return source.patch_image, source.patch_row, source.patch_pixel
    return source.image_stride, source.row_stride, source.pixel_stride
