"""The quantizer's options, and the scope that supplies their default."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gq.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class QConfig:
    """A quantization scheme; see docs/quantizing.md. Make one with `qconfig`."""

    # Widths, sign included, and storage types of data, weights and accumulators.
    nbit_input: int = 8
    nbit_weight: int = 8
    nbit_activation: int = 32
    dtype_input: str = "uint8"
    dtype_weight: str = "int8"
    dtype_activation: str = "int32"

    # What is quantized.
    placement: str = "layers"
    skip_layers: tuple[str, ...] = ()
    skip_conv_layers: tuple[int, ...] = ()
    skip_k_conv: int = 0
    skip_dense_layer: bool = False
    debug_enabled_ops: tuple[str, ...] | None = None
    stop_at_global_pool: bool = False
    store_lowbit_output: bool = True

    # Scales of data.
    calibrate_mode: str = "mse"
    global_scale: float = 8.0
    calibrate_chunk_by: int = -1
    channel_scales: bool = True
    row_scales: bool = True
    row_scales_below: float | None = None

    # Scales and rounding of weights.
    weight_scale: str = "channel"
    compensate_rounding: bool = True
    bias_correction: bool = True

    # Arithmetic.
    rounding: str = "UPWARD"
    round_for_shift: bool = True
    ties_away: bool = False
    fast_math: bool = True

    # The result.
    do_simulation: bool = False
    partition_conversions: str = "disabled"
    min_sqnr: float | None = None
    mend: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _checked(field.name, getattr(self, field.name), field.default)
            object.__setattr__(self, field.name, value)
        for kind in ("input", "weight", "activation"):
            bits, dtype = getattr(self, f"nbit_{kind}"), getattr(self, f"dtype_{kind}")
            width = np.iinfo(dtype).bits
            if not 2 <= bits <= width:
                raise ConfigError(
                    f"nbit_{kind} must be from 2 to {width} with dtype_{kind}={dtype!r}, not {bits}"
                )

    @property
    def integer_sections(self) -> bool:
        """True if the operators between matrix layers run on integers too, as in Relay."""
        return self.placement == "sections"

    @property
    def has_zero_points(self) -> bool:
        return self.dtype_input == "uint8" and not self.integer_sections

    @property
    def needs_data(self) -> bool:
        return self.calibrate_mode != "global_scale"

    def __enter__(self) -> Self:
        _scopes.set((*_scopes.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _scopes.set(_scopes.get()[:-1])


_scopes: ContextVar[tuple[QConfig, ...]] = ContextVar("qconfig", default=())

_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "relay": {
        "dtype_input": "int8",
        "placement": "sections",
        "skip_conv_layers": (0,),
        "skip_dense_layer": True,
        "stop_at_global_pool": True,
        "calibrate_mode": "global_scale",
        "channel_scales": False,
        "row_scales": False,
        "weight_scale": "power2",
        "compensate_rounding": False,
        "bias_correction": False,
        "ties_away": True,
        "fast_math": False,
        "mend": False,
    },
}
_CHOICES = {
    "preset": tuple(_PRESETS),
    "dtype_input": ("uint8", "int8", "int16"),
    "dtype_weight": ("int8", "int16"),
    "dtype_activation": ("int32", "int16", "int64"),
    "placement": ("layers", "sections"),
    "calibrate_mode": ("mse", "global_scale", "kl_divergence", "percentile"),
    "weight_scale": ("channel", "power2", "max"),
    "rounding": ("UPWARD", "TONEAREST"),
    "partition_conversions": ("disabled", "enabled", "fully_integral"),
}


def qconfig(*, preset: str = "default", **options: Any) -> QConfig:
    """Options for `quantize`, to pass as `config` or to use in a `with` statement.

    An option that is left out takes the preset's value, never that of an outer scope.
    """
    known = [field.name for field in dataclasses.fields(QConfig)]
    for name in options:
        if name not in known:
            raise ConfigError(f"unknown option {name!r}{suggestion(name, [*known, 'preset'])}")
    defaults = dict(_PRESETS[_checked("preset", preset, "")])
    if "skip_k_conv" in options:
        defaults.pop("skip_conv_layers", None)
    return QConfig(**{**defaults, **options})


def current_qconfig() -> QConfig:
    """The innermost scope's options, or the defaults."""
    scopes = _scopes.get()
    return scopes[-1] if scopes else QConfig()


def resolve_config(config: QConfig | None) -> QConfig:
    if config is not None and not isinstance(config, QConfig):
        raise ConfigError(f"config must come from gq.qconfig(...), not {type(config).__name__}")
    return config or current_qconfig()


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.4)
    return f"; did you mean {close[0]!r}?" if close else ""


def _checked(name: str, value: Any, default: object) -> Any:
    """`value` in the option's own type."""

    def expect(valid: bool, what: str) -> None:
        if not valid:
            raise ConfigError(f"{name} must be {what}, not {value!r}")

    if name in _CHOICES:
        expect(value in _CHOICES[name], "one of " + ", ".join(map(repr, _CHOICES[name])))
    elif value is None and (default is None or default == ()):
        return default
    elif name in ("skip_layers", "debug_enabled_ops", "skip_conv_layers"):
        expect(isinstance(value, Iterable), "a list")
        items = (value,) if isinstance(value, str) else tuple(value)
        if name == "skip_conv_layers":
            expect(all(_is_whole(item) and item >= 0 for item in items), "a list of positions")
        else:
            expect(all(isinstance(item, str) for item in items), "a list of names")
        return items
    elif name in ("global_scale", "min_sqnr", "row_scales_below"):
        expect(isinstance(value, numbers.Real) and math.isfinite(value), "a finite number")
        expect(name != "global_scale" or 1e-30 < value < 1e30, "positive")
        return float(value)
    elif isinstance(default, bool):
        expect(value in (True, False), "True or False")
        return bool(value)
    elif name == "calibrate_chunk_by":
        expect(_is_whole(value) and (value == -1 or value > 0), "-1 or a positive whole number")
    else:
        expect(_is_whole(value) and value >= 0, "a whole number")
    return value


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
