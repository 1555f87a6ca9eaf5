"""Convolutions over 1 to 3 axes, and their transposes.

`padding` is one width, one for each axis, or every leading width and then every trailing one.
`channels` and `kernel_size` give an undeclared weight its shape, and are checked against any other.
"""

from collections.abc import Callable

from numpy.typing import DTypeLike

from gq import ops
from gq.frontend.building import Sizes, deduce, is_undeclared, named, per_axis, per_side
from gq.ir import Dim, Expr, TensorType, Var, require
from gq.nn.linear import optional_dtype
from gq.ops.layout import SPATIAL_AXES
from gq.passes.layouts import in_layout


def _convolution(rank: int) -> Callable[..., Expr]:
    plain_data, plain_kernel = (leading + SPATIAL_AXES[rank] for leading in ("NC", "OI"))

    def conv(
        data: Expr,
        weight: Expr,
        strides: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Sizes | None = None,
        data_layout: str = plain_data,
        kernel_layout: str = plain_kernel,
        out_layout: str = "",
        out_dtype: DTypeLike = "",
    ) -> Expr:
        data, weight = in_layout(data, data_layout), in_layout(weight, kernel_layout)
        inputs = _input_channels(data, data_layout, plain_data, groups)
        size = None if kernel_size is None else per_axis(kernel_size, rank, "kernel_size")
        _deduce_weight(
            weight, data, (channels, inputs // groups), size, plain_kernel, kernel_layout
        )
        filters = ops.relayout(weight, kernel_layout, plain_kernel)
        if groups == inputs > 1 and filters.shape[:1] == (groups,) and filters.shape[1:2] != (1,):
            # A depthwise weight may be given as [inputs, multiplier, ...].
            weight = filters = ops.reshape(filters, (-1, 1, *filters.shape[2:]))
            kernel_layout = plain_kernel
        result = ops.Conv(
            per_axis(strides, rank, "strides"),
            per_side(padding, rank),
            per_axis(dilation, rank, "dilation"),
            int(groups),
            "" if data_layout == plain_data else data_layout,
            "" if kernel_layout == plain_kernel else kernel_layout,
            out_dtype=optional_dtype(out_dtype),
        )(data, weight)
        _check_weight(filters.shape[0], filters, channels, size)
        return ops.relayout(result, data_layout, out_layout or data_layout)

    doc = f"A convolution over {rank} axes. Without `out_dtype`, integers sum in int32."
    return named(f"conv{rank}d", doc, conv)


def _transposed_convolution(rank: int) -> Callable[..., Expr]:
    plain_data, plain_kernel = (leading + SPATIAL_AXES[rank] for leading in ("NC", "IO"))

    def conv_transpose(
        data: Expr,
        weight: Expr,
        strides: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Sizes | None = None,
        data_layout: str = plain_data,
        kernel_layout: str = plain_kernel,
        out_layout: str = "",
        output_padding: Sizes = 0,
        out_dtype: DTypeLike = "",
    ) -> Expr:
        data, weight = in_layout(data, data_layout), in_layout(weight, kernel_layout)
        inputs = _input_channels(data, data_layout, plain_data, groups)
        size = None if kernel_size is None else per_axis(kernel_size, rank, "kernel_size")
        leading = inputs, None if channels is None else channels // groups
        _deduce_weight(weight, data, leading, size, plain_kernel, kernel_layout)
        filters = ops.relayout(weight, kernel_layout, plain_kernel)
        require(filters.shape[:1] == (inputs,), f"the weight is not for {inputs} input channels")
        steps, gaps = per_axis(strides, rank, "strides"), per_axis(dilation, rank, "dilation")
        require(min(steps + gaps) > 0, "strides and dilation must be positive")
        result = ops.ConvTranspose(
            steps,
            per_side(padding, rank),
            gaps,
            per_axis(output_padding, rank, "output_padding"),
            int(groups),
            "" if data_layout == plain_data else data_layout,
            "" if kernel_layout == plain_kernel else kernel_layout,
            optional_dtype(out_dtype),
        )(data, weight)
        _check_weight(filters.shape[1] * groups, filters, channels, size)
        return ops.relayout(result, data_layout, out_layout or data_layout)

    doc = f"A transposed convolution over {rank} axes, of weights [inputs, outputs / groups, ...]."
    return named(f"conv{rank}d_transpose", doc, conv_transpose)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv1d_transpose, conv2d_transpose, conv3d_transpose = map(_transposed_convolution, (1, 2, 3))


def _input_channels(data: Expr, layout: str, plain: str, groups: int) -> int:
    shape = ops.relayout(data, layout, plain).shape
    require(len(shape) == len(plain), f"the data must have rank {len(plain)}")
    (channels,) = TensorType(shape[1:2]).concrete_shape
    require(groups > 0 and channels % groups == 0, f"{groups} groups do not divide its channels")
    return channels


def _deduce_weight(
    weight: Expr,
    data: Expr,
    leading: tuple[Dim | None, Dim | None],
    size: tuple[int, ...] | None,
    plain: str,
    layout: str,
) -> None:
    if is_undeclared(weight):
        shape = [n for n in (*leading, *(size or ())) if n is not None]
        known = len(shape) == len(plain)
        require(known, "give the weight a shape, or the layer `channels` and `kernel_size`")
        deduce(weight, ops.relayout(Var("", TensorType(shape)), plain, layout).shape, data.dtype)


def _check_weight(
    outputs: Dim, filters: Expr, channels: int | None, size: tuple[int, ...] | None
) -> None:
    require(channels in (None, outputs), f"the weight is not for {channels} output channels")
    require(size in (None, filters.shape[2:]), f"the weight is not for a kernel of {size}")
