"""The table of scales: what calibration finds and realization reads."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

from gq.errors import ConfigError, FormatError
from gq.files import replacing

_VERSION = 1


@dataclass(frozen=True, eq=False, init=False)
class Grid:
    """The integers from `low` to `high`, where `q` stands for `(q - zero_point) * scale`.

    `scale` and `zero_point` broadcast against the tensor. With a `row_origin`, each row of
    `x / scale + zero_point` is stretched at run time so that its peak lies `high - row_origin`
    steps from that origin.
    """

    scale: np.ndarray
    zero_point: np.ndarray
    dtype: str
    low: int
    high: int
    row_origin: int | None

    def __init__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        dtype: str = "int8",
        low: int = -127,
        high: int = 127,
        row_origin: int | None = None,
    ) -> None:
        scales, zero_points = np.asarray(scale, np.float32), np.asarray(zero_point, np.float32)
        if not (scales.size and np.isfinite(scales).all() and (scales > 1e-37).all()):
            raise ConfigError("a scale must be positive and finite")
        if not (zero_points.size and np.isfinite(zero_points).all()):
            raise ConfigError("a zero point must be finite")
        if dtype not in ("uint8", "int8", "int16"):
            raise ConfigError(f"dtype must be 'uint8', 'int8' or 'int16', not {dtype!r}")
        if not np.iinfo(dtype).min <= low <= (row_origin or low) < high <= np.iinfo(dtype).max:
            raise ConfigError(f"{dtype} lacks the range from {low} to {high}")
        vars(self).update(scale=scales, zero_point=zero_points, dtype=dtype)
        vars(self).update(low=int(low), high=int(high), row_origin=row_origin)

    @property
    def is_per_row(self) -> bool:
        return self.row_origin is not None

    @property
    def reach(self) -> int:
        """The largest magnitude of an integer."""
        return max(-self.low, self.high)

    @property
    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest real value of a grid that is not per row."""
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's integer weights, which hold only for data whose scales are `data_scale`."""

    integers: np.ndarray
    steps: np.ndarray  # the real value of one unit of each output channel's sum
    correction: np.ndarray  # added to the bias
    data_scale: np.ndarray


@dataclass
class ScaleTable:
    """A grid for each quantized tensor, by name. Edit it freely before `realize`.

    A layer that is named in `float_layers` stays float. `weights` are those that were fitted to
    the samples; a layer that lacks them, or whose data has new scales, is rounded to nearest.
    """

    tensors: dict[str, Grid] = field(default_factory=dict)
    float_layers: dict[str, str] = field(default_factory=dict)
    weights: dict[str, Weights] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # of named dimensions, in calibration

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON with one tensor a line; fitted weights go to `<path>.weights`."""
        if self.weights:
            arrays = {
                f"{index}.{part}": np.array(array, order="C")
                for index, weights in enumerate(self.weights.values())
                for part, array in vars(weights).items()
            }
            with replacing(f"{path}.weights") as scratch:
                safetensors.numpy.save_file(arrays, scratch)
        head = {"version": _VERSION, "sizes": self.sizes, "float_layers": self.float_layers}
        head["weights"] = list(self.weights)
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
        tensors = ",\n".join(
            f"  {json.dumps(name)}: {json.dumps(vars(grid), default=np.ndarray.tolist)}"
            for name, grid in self.tensors.items()
        )
        lines.append(f'"tensors": {{\n{tensors}\n}}')
        with replacing(path) as scratch:
            scratch.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        try:
            saved = json.loads(Path(path).read_bytes())
            if saved["version"] != _VERSION:
                raise ValueError(f"its version is {saved['version']}, not {_VERSION}")
            tensors = {name: _read_grid(name, grid) for name, grid in saved["tensors"].items()}
            weights = _read_weights(f"{path}.weights", saved["weights"])
            return cls(tensors, dict(saved["float_layers"]), weights, dict(saved["sizes"]))
        except KeyError as error:
            raise FormatError(f"{path} is not a table of scales: it lacks {error}") from None
        except (
            OSError,
            ValueError,
            TypeError,
            AttributeError,
            safetensors.SafetensorError,
        ) as error:
            raise FormatError(f"cannot read the table of scales {path}: {error}") from None


def _read_grid(name: str, fields: dict[str, Any]) -> Grid:
    try:
        return Grid(**fields)
    except (ValueError, TypeError) as error:
        raise ValueError(f"tensor {name!r}: {error}") from None


def _read_weights(path: str, layers: list[str]) -> dict[str, Weights]:
    arrays = safetensors.numpy.load_file(path) if layers else {}
    return {
        name: Weights(**{part: arrays[f"{index}.{part}"] for part in Weights.__annotations__})
        for index, name in enumerate(layers)
    }
