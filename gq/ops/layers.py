"""Layers that graphs name, each defined by its expansion."""

from dataclasses import dataclass

from gq.ir import Expr, Kind, TensorType, dims, require
from gq.ops.base import Composite
from gq.ops.functions import Exp, Log
from gq.ops.movement import Reshape, along_axis, reshape, size_value
from gq.ops.normalization import LayerNorm
from gq.ops.reduction import Mean, Reduce
from gq.ops.scalar import Maximum, Sqrt, Where


@dataclass(frozen=True)
class BiasAdd(Composite):
    axis: int = 1
    name = "nn.bias_add"

    def expand(self, x: Expr, bias: Expr) -> Expr:
        return x + _per_channel(bias, x, self.axis)


@dataclass(frozen=True)
class Dropout(Composite):
    """Its operand: gq only runs inference."""

    rate: float = 0.5
    name = "nn.dropout"

    def expand(self, x: Expr) -> Expr:
        return x


@dataclass(frozen=True)
class LeakyRelu(Composite):
    alpha: float = 0.01
    name = "nn.leaky_relu"

    def expand(self, x: Expr) -> Expr:
        return Where()(x < 0, x * self.alpha, x)


class PRelu(Composite):
    """A leaky relu whose slope is an operand that broadcasts."""

    name = "nn.prelu"

    def expand(self, x: Expr, slope: Expr) -> Expr:
        return Where()(x < 0, x * slope, x)


@dataclass(frozen=True)
class LogSoftmax(Composite):
    axis: int
    name, kind = "nn.log_softmax", Kind.REDUCTION

    def expand(self, x: Expr) -> Expr:
        shifted = x - Reduce("max", (self.axis,))(x)
        return shifted - Log()(Reduce("sum", (self.axis,))(Exp()(shifted)))


@dataclass(frozen=True)
class GroupNorm(Composite):
    """A layer norm over each group of channels of each sample. `gamma` and `beta` are vectors."""

    num_groups: int
    axis: int = 1
    epsilon: float = 1e-5
    name, kind = "nn.group_norm", Kind.REDUCTION

    def expand(self, x: Expr, gamma: Expr, beta: Expr) -> Expr:
        require(0 < self.axis < x.type.rank, f"it has no channel axis {self.axis}")
        head, channels, tail = x.shape[: self.axis], x.shape[self.axis], x.shape[self.axis + 1 :]
        groups = self.num_groups
        require(groups > 0 and channels % groups == 0, "the groups must divide the channels")
        split = (groups, channels // groups)
        grouped = reshape(x, head + split + tail)
        factors = (
            reshape(_per_channel(vector, x, self.axis), split + (1,) * len(tail))
            for vector in (gamma, beta)
        )
        axes = tuple(axis for axis in range(1, grouped.type.rank) if axis != self.axis)
        return reshape(LayerNorm(axes, self.epsilon)(grouped, *factors), x.shape)


@dataclass(frozen=True)
class InstanceNorm(Composite):
    """A layer norm over each channel of each sample. `gamma` and `beta` are vectors."""

    axis: int = 1
    epsilon: float = 1e-5
    name, kind = "nn.instance_norm", Kind.REDUCTION

    def expand(self, x: Expr, gamma: Expr, beta: Expr) -> Expr:
        require(x.type.rank > 2, "it needs a spatial axis")
        axes = tuple(axis for axis in range(1, x.type.rank) if axis != self.axis)
        factors = (_per_channel(vector, x, self.axis) for vector in (gamma, beta))
        return LayerNorm(axes, self.epsilon)(x, *factors)


@dataclass(frozen=True)
class L2Normalize(Composite):
    """`x / sqrt(max(sum(x * x), eps))`."""

    axes: tuple[int, ...]
    eps: float
    name, kind = "nn.l2_normalize", Kind.REDUCTION

    def expand(self, x: Expr) -> Expr:
        return x / Sqrt()(Maximum()(Reduce("sum", self.axes)(x * x), self.eps))


@dataclass(frozen=True)
class Variance(Composite):
    """The mean square distance of `x` from `mean` over `axes`, which stay with size 1."""

    axes: tuple[int, ...]
    unbiased: bool = False
    name, kind = "variance", Kind.REDUCTION

    def expand(self, x: Expr, mean: Expr) -> Expr:
        centred = (x - mean).astype("float32" if x.dtype == "float16" else x.dtype)
        total = Reduce("sum", self.axes)(centred * centred)
        count = dims.product(x.shape[axis] for axis in self.axes) - int(self.unbiased)
        return (total / size_value(count, total.dtype)).astype(x.dtype)


class GlobalAvgPool(Mean):
    name = "nn.global_avg_pool"

    @property
    def label(self) -> str:
        return f"nn.global_avg_pool{len(self.axes)}d"


class BatchFlatten(Reshape):
    name = "nn.batch_flatten"

    def expand(self, x: Expr) -> Expr:
        return reshape(x, self.newshape)


def _per_channel(vector: Expr, x: Expr, axis: int) -> Expr:
    require(0 <= axis < x.type.rank, f"there is no axis {axis}")
    expected = TensorType([x.shape[axis]], x.dtype)
    fits = vector.type.rank == 1 and dims.may_equal(vector.shape[0], x.shape[axis])
    require(fits, f"axis {axis} needs a {expected}, not a {vector.type}")
    return along_axis(vector, axis, x.type.rank)
