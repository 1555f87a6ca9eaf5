"""Jobs compile and tune side by side, but each is timed while all others wait."""

import contextlib
import fcntl
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


@functools.cache
def _lock(folder: Path) -> TextIO:
    return (folder / "jobs" / "lock").open("w")


def join(folder: Path) -> None:
    """From now until this process ends, no other is timed unless this one waits `alone` too."""
    fcntl.flock(_lock(folder), fcntl.LOCK_SH)


@contextlib.contextmanager
def alone(folder: Path) -> Iterator[None]:
    """Waits for all other jobs to end or to wait here. A job should do so once, at its end."""
    fcntl.flock(_lock(folder), fcntl.LOCK_EX)
    try:
        yield
    finally:
        join(folder)
