"""Convolutions. Every form expands to the 2-D, NCHW one, which is the only one with kernels."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.ir import Dim, Expr, Kind, Shape, TensorType, Var, dims, require
from gq.ops.base import Composite, evaluate_expansion
from gq.ops.layout import SPATIAL_AXES, relayout
from gq.ops.matrix import MatrixOp, finish_sums, products, type_of, working_dtype
from gq.ops.movement import (
    along_axis,
    concatenate,
    pad,
    reshape,
    slice_axis,
    transpose,
    window,
)
from gq.ops.windows import Window


@dataclass(frozen=True)
class Conv(MatrixOp):
    """A convolution over 1 to 3 axes. An empty layout means channels first (NCHW and OIHW).

    An optional third operand gives each input channel's padding value: its zero point.
    """

    strides: tuple[int, ...] = (1, 1)
    padding: Shape = (0, 0, 0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    data_layout: str = ""
    kernel_layout: str = ""
    name = "nn.conv"

    @property
    def label(self) -> str:
        return f"nn.conv{len(self.strides)}d"

    @property
    def is_plain(self) -> bool:
        return len(self.strides) == 2 and not self.data_layout and not self.kernel_layout

    def attributes(self, x: Expr, weight: Expr, *_: Expr) -> dict[str, Any]:
        return _attributes(self, weight, "OI")

    def window(self, weight_shape: Shape) -> Window:
        size = TensorType(weight_shape[2:]).concrete_shape
        return Window(size, self.strides, self.padding, self.dilation)

    def reduction_length(self, a: Expr, b: Expr, *_: Expr) -> Dim:
        return dims.product(relayout(b, *layouts(self.kernel_layout, "OI", self.strides)).shape[1:])

    def infer(self, x: TensorType, weight: TensorType, *fill: TensorType) -> TensorType:
        if self.data_layout or self.kernel_layout:
            return self._in_channels_first(*(Var("operand", t) for t in (x, weight, *fill))).type
        rank = len(self.strides) + 2
        require(x.rank == weight.rank == rank and rank < 6, f"operands must have rank {rank}")
        wanted = weight.shape[1] * self.groups
        require(
            self.groups > 0 and dims.may_equal(x.shape[1], wanted), f"it takes {wanted} channels"
        )
        require(weight.shape[0] % self.groups == 0, "groups must divide the output channels")
        require(fill in ((), (TensorType([wanted], x.dtype),)), "the fill is one value a channel")
        spatial = self.window(weight.shape).output_shape(x.shape[2:])
        return TensorType((x.shape[0], weight.shape[0], *spatial), self.result_dtype(x, weight))

    def reference(self, x: np.ndarray, weight: np.ndarray, *fill: np.ndarray) -> np.ndarray:
        if not self.is_plain:
            return evaluate_expansion(self, x, weight, *fill)
        result = self.infer(type_of(x), type_of(weight))
        batch, channels, *spatial = shape = result.concrete_shape
        taps = list(self.window(weight.shape).taps(x, fill[0] if fill else 0))
        if weight.shape[1] == 1 and channels == self.groups:
            factors = weight.reshape(channels, -1, 1, 1).astype(working_dtype(x, weight, len(taps)))
            sums = np.zeros(shape, factors.dtype)
            for index, tap in enumerate(taps):
                sums += tap * factors[:, index]
            return finish_sums(sums, result.dtype)
        filters = weight.reshape(self.groups, channels // self.groups, -1)
        columns = np.stack(taps, 2) if len(taps) > 1 else taps[0]
        columns = columns.reshape(batch, self.groups, filters.shape[-1], math.prod(spatial))
        return products(filters, columns.mT, result.dtype).reshape(shape)

    def expand(self, x: Expr, weight: Expr, *fill: Expr) -> Expr | None:
        if self.data_layout or self.kernel_layout:
            return self._in_channels_first(x, weight, *fill)
        if len(self.strides) == 1:
            return self._over_one_row(x, weight, *fill)
        return self._over_stacked_depths(x, weight, *fill) if len(self.strides) == 3 else None

    def _in_channels_first(self, x: Expr, weight: Expr, *fill: Expr) -> Expr:
        data = layouts(self.data_layout, "NC", self.strides)
        kernel = layouts(self.kernel_layout, "OI", self.strides)
        plain = dataclasses.replace(self, data_layout="", kernel_layout="")
        return relayout(plain(relayout(x, *data), relayout(weight, *kernel), *fill), *data[::-1])

    def _over_one_row(self, x: Expr, weight: Expr, *fill: Expr) -> Expr:
        flat = dataclasses.replace(
            self,
            strides=(1, *self.strides),
            padding=(0, self.padding[0], 0, self.padding[1]),
            dilation=(1, *self.dilation),
        )
        result = flat(*(reshape(t, (*t.shape[:2], 1, t.shape[2])) for t in (x, weight)), *fill)
        return reshape(result, (*result.shape[:2], result.shape[3]))

    def _over_stacked_depths(self, x: Expr, weight: Expr, *fill: Expr) -> Expr:
        """The window's depth joins the channels, and the output's depth the batch."""
        geometry = self.window(weight.shape)
        depth, stride, gap = geometry.size[0], self.strides[0], self.dilation[0]
        batch, channels, _, height, width = x.shape
        count = geometry.output_shape(x.shape[2:])[0]
        low, high = ((0, 0, side[0], 0, 0) for side in (geometry.before, geometry.after))
        x = pad(x, low, high, along_axis(fill[0], 1, 5) if fill else 0)
        x = reshape(transpose(x, (0, 2, 1, 3, 4)), (batch, x.shape[2], channels, 1, height, width))
        stacked = concatenate([window(x, 1, tap * gap, count, stride) for tap in range(depth)], 3)
        padding = geometry.before[1:] + geometry.after[1:]
        flat = dataclasses.replace(
            self, strides=self.strides[1:], padding=padding, dilation=self.dilation[1:]
        )
        result = flat(
            reshape(stacked, (batch * count, channels * depth, height, width)),
            reshape(weight, (weight.shape[0], -1, *weight.shape[3:])),
            *(reshape(concatenate([reshape(f, (-1, 1))] * depth, 1), (-1,)) for f in fill),
        )
        return transpose(reshape(result, (batch, count, *result.shape[1:])), (0, 2, 1, 3, 4))


@dataclass(frozen=True)
class ConvTranspose(Composite):
    """A transposed convolution, of weights `[inputs, outputs / groups, ...]` (IOHW).

    It expands to a plain one with an output channel for each phase of the stride, so it never
    multiplies by inserted zeros.
    """

    strides: tuple[int, ...] = (1, 1)
    padding: Shape = (0, 0, 0, 0)
    dilation: tuple[int, ...] = (1, 1)
    output_padding: Shape = (0, 0)
    groups: int = 1
    data_layout: str = ""
    kernel_layout: str = ""
    out_dtype: str = ""
    name, kind = "nn.conv_transpose", Kind.ANCHOR

    @property
    def label(self) -> str:
        return f"nn.conv{len(self.strides)}d_transpose"

    def attributes(self, x: Expr, weight: Expr) -> dict[str, Any]:
        return _attributes(self, weight, "IO")

    def expand(self, x: Expr, weight: Expr) -> Expr:
        rank = len(self.strides)
        data = layouts(self.data_layout, "NC", self.strides)
        x = relayout(x, *data)
        weight = relayout(weight, *layouts(self.kernel_layout, "IO", self.strides))
        require(x.type.rank == weight.type.rank == rank + 2, f"operands must have rank {rank + 2}")
        phased = self._phased_weights(weight)
        border = tuple(size - 1 for size in phased.shape[2:])
        conv = Conv((1,) * rank, border * 2, (1,) * rank, self.groups, out_dtype=self.out_dtype)
        result = _interleave(conv(x, phased), self.groups, self.strides)
        for axis, (stride, gap) in enumerate(zip(self.strides, self.dilation, strict=True)):
            full = (x.shape[axis + 2] - 1) * stride + (weight.shape[axis + 2] - 1) * gap + 1
            end = full + self.output_padding[axis] - self.padding[rank + axis]
            result = _pad_end(result, axis + 2, dims.maximum(end - result.shape[axis + 2], 0))
            result = window(result, axis + 2, self.padding[axis], end - self.padding[axis])
        return relayout(result, *data[::-1])

    def _phased_weights(self, weight: Expr) -> Expr:
        """OIHW weights whose output channels run over (group, phases..., channel)."""
        inputs, outputs = weight.shape[:2]
        weight = reshape(weight, (self.groups, inputs // self.groups, *weight.shape[1:]))
        for index, (stride, gap) in enumerate(zip(self.strides, self.dilation, strict=True)):
            axis = 3 + 2 * index
            head, size, tail = weight.shape[:axis], weight.shape[axis], weight.shape[axis + 1 :]
            spread = _pad_end(reshape(weight, (*head, size, 1, *tail)), axis + 1, gap - 1)
            reach = (size - 1) * gap + 1
            spread = window(reshape(spread, (*head, size * gap, *tail)), axis, 0, reach)
            phases = reshape(_pad_end(spread, axis, -reach % stride), (*head, -1, stride, *tail))
            weight = slice_axis(phases, axis, None, None, -1)
        rank = weight.type.rank
        weight = transpose(weight, (0, *range(4, rank, 2), 2, 1, *range(3, rank, 2)))
        channels = self.groups * outputs * math.prod(self.strides)
        return reshape(weight, (channels, *weight.shape[2 + len(self.strides) :]))


def layouts(layout: str, leading: str, strides: tuple[int, ...]) -> tuple[str, str]:
    """`layout` by name, and the channels-first layout of the same axes."""
    require(len(strides) in SPATIAL_AXES, "it works on 1 to 3 spatial axes")
    plain = leading + SPATIAL_AXES[len(strides)]
    return layout or plain, plain


def _attributes(op: Conv | ConvTranspose, weight: Expr, leading: str) -> dict[str, Any]:
    kernel = layouts(op.kernel_layout, leading, op.strides)
    shape = relayout(weight, *kernel).shape
    return dataclasses.asdict(op) | {
        "channels": shape[0] if leading == "OI" else shape[1] * op.groups,
        "kernel_size": shape[2:],
        "padding": op.padding,
        "data_layout": layouts(op.data_layout, "NC", op.strides)[0],
        "kernel_layout": kernel[0],
    }


def _pad_end(x: Expr, axis: int, width: Dim) -> Expr:
    rank = x.type.rank
    return pad(x, (0,) * rank, [width if i == axis else 0 for i in range(rank)])


def _interleave(x: Expr, groups: int, strides: tuple[int, ...]) -> Expr:
    """Move the phases from the channel axis to their places in space."""
    batch, channels, *spatial = x.shape
    rank, channels = len(strides), channels // math.prod(strides)
    split = reshape(x, (batch, groups, *strides, channels // groups, *spatial))
    paired = [axis for index in range(rank) for axis in (3 + rank + index, 2 + index)]
    sizes = [size * stride for size, stride in zip(spatial, strides, strict=True)]
    return reshape(transpose(split, (0, 1, 2 + rank, *paired)), (batch, channels, *sizes))
