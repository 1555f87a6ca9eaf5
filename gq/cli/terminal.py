"""Tables, JSON and progress bars. Results go to standard output, and the rest to standard error."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gq.progress import Progress
from gq.reports.page import printable

_SECONDS_BETWEEN_LINES = 10
_UNLIMITED_WIDTH = 10_000


def say(text: str = "") -> None:
    print(printable(text))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    """The first `text_columns` are set to the left, and the figures after them to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, title in enumerate(header):
        table.add_column(
            title, justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


def print_json(report: Any) -> None:
    """Strict JSON, in which an infinite figure is null."""
    loose = json.dumps(dataclasses.asdict(report))
    print(json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2))


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def figure(value: float | None) -> str:
    """At least three significant digits, and never an exponent."""
    if not value:
        return "-"
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0)}f}"


@contextmanager
def showing_progress(first_stage: str) -> Iterator[Progress]:
    """A bar on a terminal; in a log, a line every few seconds."""
    if not sys.stderr.isatty():
        yield _ProgressLines()
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn("{task.completed} of {task.total}"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        bar.add_task(first_stage, total=None)

        def update(stage: str, done: int, total: int | None) -> None:
            [task] = bar.tasks
            if (task.description, task.total) == (stage, total):
                bar.update(task.id, completed=done)
            else:
                bar.remove_task(task.id)
                bar.add_task(stage, total=total, completed=done)

        yield update


class _ProgressLines:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._last > _SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            print(f"gq: {stage}: {done}{f' of {total}' if total else ''}", file=sys.stderr)
