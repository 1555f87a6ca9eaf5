"""A call's attributes, and its place in a text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


class Attrs(Mapping[str, Any]):
    """Read as `attrs.strides` or `attrs["strides"]`; a builder takes them back as `**attrs`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._values:
            raise AttributeError(f"the call has no attribute {key!r}")
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Attrs({self._values})"


@dataclass(frozen=True)
class Span:
    """A line of a module's text, counted from 1."""

    line: int
