"""How long work reports where it is."""

from collections.abc import Callable

# Called with the stage's name, the work done, and the work in all (None if that is unknown).
type Progress = Callable[[str, int, int | None], None]


def silent(stage: str, done: int, total: int | None) -> None:
    """The `Progress` that shows nothing."""
