"""Softmax, layer norm and batch norm."""

from dataclasses import dataclass

from gq.ir import Expr, Kind, TensorType, require
from gq.ops.base import Composite
from gq.ops.functions import Approximable, Exp
from gq.ops.movement import along_axis
from gq.ops.reduction import Mean, Reduce
from gq.ops.scalar import Sqrt


@dataclass(frozen=True, kw_only=True)
class Softmax(Approximable):
    axis: int
    name, kind = "nn.softmax", Kind.REDUCTION

    def infer(self, x: TensorType) -> TensorType:
        require(x.is_float and 0 <= self.axis < x.rank, f"it needs floats with axis {self.axis}")
        return x

    def expand(self, x: Expr) -> Expr:
        powers, peaks = self.factors(x)
        return powers * peaks

    def factors(self, x: Expr) -> tuple[Expr, Expr]:
        """Powers whose largest in each row is 1, and each row's largest result."""
        powers = Exp(self.fast)(x - Reduce("max", (self.axis,))(x))
        return powers, 1 / Reduce("sum", (self.axis,))(powers)


@dataclass(frozen=True)
class LayerNorm(Composite):
    """Zero mean and unit variance over `axes`, then `* gamma + beta`, which broadcast."""

    axes: tuple[int, ...]
    epsilon: float = 1e-5
    name, kind = "nn.layer_norm", Kind.REDUCTION

    def expand(self, x: Expr, gamma: Expr, beta: Expr) -> Expr:
        wide = x.astype("float32") if x.dtype == "float16" else x
        centred = wide - Mean(self.axes)(wide)
        deviation = Sqrt()(Mean(self.axes)(centred * centred) + self.epsilon)
        return (centred * (1 / deviation)).astype(x.dtype) * gamma + beta


@dataclass(frozen=True)
class BatchNorm(Composite):
    axis: int = 1
    epsilon: float = 1e-5
    name = "nn.batch_norm"

    def expand(self, x: Expr, gamma: Expr, beta: Expr, mean: Expr, variance: Expr) -> Expr:
        scale = 1 / Sqrt()(variance + self.epsilon) * gamma
        shift = -mean * scale + beta
        rank = x.type.rank
        return x * along_axis(scale, self.axis, rank) + along_axis(shift, self.axis, rank)
