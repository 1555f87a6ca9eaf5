"""What a quantized model notes about itself in `attrs["quantization"]`."""

import base64
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.quantization.config import QConfig
from gq.quantization.layers import Readout
from gq.quantization.table import Grid, Weights


@dataclass(frozen=True)
class LayerRecord:
    """How to put a layer's operands on their grids, and how to read its sums."""

    grids: list[Grid]
    readout: Readout
    weights: Weights | None = None
    is_fitted: bool = False

    def to_json(self) -> dict[str, Any]:
        data = self.grids[0]
        weight_scale = (
            self.weights.steps / data.scale.max() if self.weights else self.grids[1].scale
        )
        return {
            "input_scale": None if data.is_per_row else _extremes(data.scale),
            "input_range": None if data.is_per_row else _extremes(*data.span),
            "weight_scale": _extremes(weight_scale),
            "grids": [_pack(grid) for grid in self.grids],
            "readout": _pack(self.readout),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "LayerRecord":
        grids = [Grid(**_unpack(grid)) for grid in saved["grids"]]
        return cls(grids, Readout(**_unpack(saved["readout"])))

    def techniques(self, config: QConfig) -> Iterator[str]:
        if config.calibrate_mode == "mse":
            yield "error-minimising ranges"
        if any(grid.scale.size > 1 for grid in self.grids):
            yield "per-channel data scales and smoothing"
        if self.grids[0].is_per_row:
            yield "per-row run-time scales"
        if self.is_fitted and config.compensate_rounding:
            yield "error-compensating weight rounding"
        if self.weights and self.weights.correction.any():
            yield "bias correction"


def summarize(
    layers: Mapping[str, LayerRecord],
    float_layers: Mapping[str, str],
    sizes: Mapping[str, int],
    config: QConfig,
) -> dict[str, Any]:
    """The record of a model that has not been checked yet."""
    return {
        "sizes": dict(sizes),
        "sqnr_db": {},
        "checked_samples": 0,
        "held_out": False,
        "float_layers": dict(float_layers),
        "applied": dict(Counter(t for layer in layers.values() for t in layer.techniques(config))),
        "layers": {name: layer.to_json() for name, layer in layers.items()},
    }


def _extremes(*arrays: np.ndarray) -> list[float]:
    return [float(min(a.min() for a in arrays)), float(max(a.max() for a in arrays))]


def _pack(value: Grid | Readout) -> dict[str, Any]:
    """The fields as JSON; an array becomes its shape and its float32 bytes."""
    return {
        name: [list(field.shape), base64.b64encode(field.astype("<f4").tobytes()).decode()]
        if isinstance(field, np.ndarray)
        else field
        for name, field in vars(value).items()
    }


def _unpack(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: np.frombuffer(base64.b64decode(field[1]), "<f4").reshape(field[0])
        if isinstance(field, list)
        else field
        for name, field in saved.items()
    }
