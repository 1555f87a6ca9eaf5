"""Pools over 1 to 3 axes. Integer averages sum in int32 and truncate toward zero."""

from collections.abc import Callable

from gq import ops
from gq.frontend.building import Sizes, named, per_axis, per_side
from gq.ir import Expr, TensorType, require
from gq.ops.layout import SPATIAL_AXES
from gq.passes.layouts import in_layout


def _max_pool(rank: int) -> Callable[..., Expr]:
    plain = "NC" + SPATIAL_AXES[rank]

    def max_pool(
        data: Expr,
        pool_size: Sizes = 1,
        strides: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        layout: str = plain,
        out_layout: str = "",
        ceil_mode: bool = False,
    ) -> Expr:
        data = in_layout(data, layout)
        window = _window(rank, pool_size, strides, dilation, padding)
        if ceil_mode:
            window = ops.with_ceil_mode(window, _channels_first(data, layout, plain).shape[2:])
        result = ops.Pool("max", window, "" if layout == plain else layout)(data)
        return ops.relayout(result, layout, out_layout or layout)

    return named(f"max_pool{rank}d", "The largest value of each window.", max_pool)


def _avg_pool(rank: int) -> Callable[..., Expr]:
    plain = "NC" + SPATIAL_AXES[rank]

    def avg_pool(
        data: Expr,
        pool_size: Sizes = 1,
        strides: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        layout: str = plain,
        out_layout: str = "",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Expr:
        data = in_layout(data, layout)
        window = _window(rank, pool_size, strides, dilation, padding)
        counted = window.padding if count_include_pad else (0, 0) * rank
        if ceil_mode:
            window = ops.with_ceil_mode(window, _channels_first(data, layout, plain).shape[2:])
        result = ops.AvgPool(window, counted, "" if layout == plain else layout)(data)
        return ops.relayout(result, layout, out_layout or layout)

    return named(f"avg_pool{rank}d", "The mean of each window.", avg_pool)


def _global_pool(reducer: str, rank: int) -> Callable[..., Expr]:
    plain = "NC" + SPATIAL_AXES[rank]

    def global_pool(data: Expr, layout: str = plain, out_layout: str = "") -> Expr:
        _channels_first(data, layout, plain)
        letters = enumerate(letter for letter, _ in ops.layout.parse_layout(layout))
        axes = tuple(axis for axis, letter in letters if letter.upper() in SPATIAL_AXES[rank])
        op = ops.GlobalAvgPool(axes) if reducer == "avg" else ops.Reduce(reducer, axes)
        return ops.relayout(op(data), layout, out_layout or layout)

    doc = "One value for each channel of each sample; the spatial axes stay, with size 1."
    return named(f"global_{reducer}_pool{rank}d", doc, global_pool)


def _adaptive_pool(reducer: str) -> Callable[..., Expr]:
    def adaptive_pool(
        data: Expr, output_size: Sizes | None = None, layout: str = "NCHW", out_layout: str = ""
    ) -> Expr:
        x = _channels_first(data, layout, "NCHW")
        counts = per_axis(output_size, 2, "output_size") if output_size else None
        if counts == (1, 1):
            return _global_pool(reducer, 2)(data, layout, out_layout)
        if counts:
            require(min(counts) > 0, "output_size must be positive")
            x = _in_bins("mean" if reducer == "avg" else reducer, x, counts)
        return ops.relayout(x, "NCHW", out_layout or layout)

    doc = "A pool whose windows are chosen to give `output_size`."
    return named(f"adaptive_{reducer}_pool2d", doc, adaptive_pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
global_avg_pool1d, global_avg_pool2d, global_avg_pool3d = map(_global_pool, ["avg"] * 3, (1, 2, 3))
global_max_pool1d, global_max_pool2d, global_max_pool3d = map(_global_pool, ["max"] * 3, (1, 2, 3))
adaptive_avg_pool2d, adaptive_max_pool2d = map(_adaptive_pool, ("avg", "max"))


def _window(rank: int, size: Sizes, strides: Sizes, dilation: Sizes, padding: Sizes) -> ops.Window:
    return ops.Window(
        per_axis(size, rank, "pool_size"),
        per_axis(strides, rank, "strides"),
        per_side(padding, rank),
        per_axis(dilation, rank, "dilation"),
    )


def _channels_first(data: Expr, layout: str, plain: str) -> Expr:
    result = ops.relayout(data, layout, plain)
    require(result.type.rank == len(plain), f"the data must have rank {len(plain)}")
    return result


def _in_bins(reducer: str, x: Expr, counts: tuple[int, ...]) -> Expr:
    lengths = TensorType(x.shape[2:]).concrete_shape
    if not any(length % count for length, count in zip(lengths, counts, strict=True)):
        size = tuple(length // count for length, count in zip(lengths, counts, strict=True))
        return (avg_pool2d if reducer == "mean" else max_pool2d)(x, size, size)
    require(reducer == "max" or x.type.is_float, "integers need windows of one size")
    for axis, length, count in zip((2, 3), lengths, counts, strict=True):
        edges = ((i * length // count, -(-(i + 1) * length // count)) for i in range(count))
        bins = (ops.slice_axis(x, axis, begin, end) for begin, end in edges)
        x = ops.concatenate([ops.reduce(reducer, part, [axis], True) for part in bins], axis)
    return x
