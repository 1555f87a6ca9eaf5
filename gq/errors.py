"""Every error that a user's input or machine can cause."""

from numbers import Integral


class Error(Exception):
    """A mistake that the user can mend; the message names the cause."""


class GraphError(Error, TypeError):
    """A graph is ill-typed or ill-formed."""


class UnsupportedError(Error):
    """A model uses something that gq does not implement."""


class FormatError(Error):
    """A file is missing, damaged or of another kind."""


class InputError(Error, ValueError):
    """Arrays do not fit the model's inputs."""


class ConfigError(Error, ValueError):
    """An option is unknown or has a value that makes no sense."""


class QuantizationError(Error):
    """A model cannot be quantized as asked."""


class DeviceError(Error):
    """A device is missing, unusable or out of memory."""


class LimitError(Error):
    """A graph or tensor is larger than gq's stated limits."""


class PassError(Error):
    """A pass failed; the message names it, and the cause is chained."""


def check_count(name: str, value: object) -> None:
    """Refuse an option that is neither None nor a whole number from 1 up."""
    if value is not None and (not isinstance(value, Integral) or int(value) < 1):
        raise ConfigError(f"{name} must be a whole number from 1 up, not {value!r}")
