"""Jobs compile and tune side by side, but each is timed while all others wait."""

import contextlib
import fcntl
import functools
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


@functools.cache
def _lock(folder: Path) -> TextIO:
    return (folder / "jobs" / "lock").open("w")


def join(folder: Path, seconds: float) -> None:
    """Others cannot be timed while this job gets ready, so it is ended after `seconds` of that."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    fcntl.flock(_lock(folder), fcntl.LOCK_SH)


@contextlib.contextmanager
def alone(folder: Path) -> Iterator[None]:
    """Waits for all other jobs to end or to wait here. It must be a job's last act."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    fcntl.flock(_lock(folder), fcntl.LOCK_EX)
    yield
    fcntl.flock(_lock(folder), fcntl.LOCK_UN)
