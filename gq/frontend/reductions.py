"""Reductions. `axis` is one axis, several, or None for all; `exclude` takes the others instead."""

from collections.abc import Callable

from gq import ops
from gq.frontend.building import Sizes, TupleWrapper, as_integers, builder, named
from gq.ir import Expr, dims
from gq.ops.base import normal_axis


def _reduction(name: str, doc: str, reducer: str, dtype: str = "") -> Callable[..., Expr]:
    def reduce(
        data: Expr, axis: Sizes | None = None, keepdims: bool = False, exclude: bool = False
    ) -> Expr:
        axes = _axes(data, axis, exclude)
        return ops.reduce(reducer, data.astype(dtype or data.dtype), axes, keepdims)

    return named(name, doc, reduce)


def _position(name: str, doc: str, reducer: str) -> Callable[..., Expr]:
    def find(
        data: Expr,
        axis: Sizes | None = None,
        keepdims: bool = False,
        exclude: bool = False,
        select_last_index: bool = False,
    ) -> Expr:
        axes = _axes(data, axis, exclude)
        others = [index for index in range(data.type.rank) if index not in axes]
        shape = [data.shape[index] for index in others]
        length = dims.product(data.shape[index] for index in axes)
        rows = ops.reshape(ops.transpose(data, [*others, *axes]), [*shape, length])
        found = ops.ArgReduce(reducer, len(shape), select_last_index)(rows)
        return _without(found, data, axes, keepdims)

    return named(name, doc, find)


sum = _reduction("sum", "The sum, in the dtype of `data`.", "sum")
prod = _reduction("prod", "The product.", "prod")
max = _reduction("max", "The largest element.", "max")
min = _reduction("min", "The smallest element.", "min")
mean = _reduction("mean", "The mean; that of integers truncates.", "mean")
all = _reduction("all", "True if every element is.", "min", "bool")
any = _reduction("any", "True if some element is.", "max", "bool")
argmax = _position("argmax", "The int32 position of the largest element.", "max")
argmin = _position("argmin", "The int32 position of the smallest element.", "min")


@builder
def variance(
    data: Expr,
    axis: Sizes | None = None,
    keepdims: bool = False,
    exclude: bool = False,
    unbiased: bool = False,
    with_mean: Expr | None = None,
) -> Expr:
    """The variance. `with_mean` is the mean, with the reduced axes kept, if it is at hand."""
    axes = _axes(data, axis, exclude)
    centre = ops.Mean(axes)(data) if with_mean is None else with_mean
    return _without(ops.Variance(axes, unbiased)(data, centre), data, axes, keepdims)


@builder
def std(
    data: Expr,
    axis: Sizes | None = None,
    keepdims: bool = False,
    exclude: bool = False,
    unbiased: bool = False,
) -> Expr:
    """The standard deviation."""
    return ops.Sqrt()(variance(data, axis, keepdims, exclude, unbiased))


@builder
def mean_variance(
    data: Expr,
    axis: Sizes | None = None,
    keepdims: bool = False,
    exclude: bool = False,
    unbiased: bool = False,
) -> TupleWrapper:
    axes = _axes(data, axis, exclude)
    centre = ops.Mean(axes)(data)
    spread = variance(data, axis, keepdims, exclude, unbiased, centre)
    return TupleWrapper([_without(centre, data, axes, keepdims), spread])


def _axes(data: Expr, axis: Sizes | None, exclude: bool) -> tuple[int, ...]:
    rank = data.type.rank
    if axis is None:
        return tuple(range(rank))
    chosen = {normal_axis(index, rank) for index in as_integers(axis)}
    return tuple(index for index in range(rank) if (index in chosen) != exclude)


def _without(reduced: Expr, data: Expr, axes: tuple[int, ...], keepdims: bool) -> Expr:
    sizes = enumerate(data.shape)
    return ops.reshape(
        reduced, [1 if i in axes else n for i, n in sizes if keepdims or i not in axes]
    )
