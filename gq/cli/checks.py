"""The commands that need no model: selftest and demo."""

import itertools
import os
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from gq.cli.options import Device, Threads
from gq.cli.terminal import figure, megabytes, print_table, say, showing_progress
from gq.progress import Progress

_SECONDS_FOR_A_CHECK = 120.0


@contextmanager
def _ending_if_stuck(progress: Progress) -> Iterator[Progress]:
    """A kernel that hangs cannot be interrupted, so a thread ends the process if progress stops."""
    stages: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def watch() -> None:
        stage: str | None = "Starting"
        try:
            while stage:
                stage = stages.get(timeout=_SECONDS_FOR_A_CHECK)
        except queue.Empty:
            print(f"gq: error: {stage} hangs; use another device", file=sys.stderr, flush=True)
            os._exit(1)

    def report(stage: str, done: int, total: int | None) -> None:
        stages.put(stage)
        progress(stage, done, total)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield report
    finally:
        stages.put(None)


def selftest(device: Device = "auto", threads: Threads = None) -> None:
    """Check every kernel against the reference on this machine."""
    from gq.selftest import describe_machine, run_selftest

    for part, finding in describe_machine().items():
        say(f"{part + ':':10}{finding}")
    sys.stdout.flush()
    with showing_progress("Starting") as bar, _ending_if_stuck(bar) as progress:
        checks = run_selftest(device, threads, progress)
    rows = []
    for (place, name, failure), alike in itertools.groupby(
        checks, lambda check: (check.device, check.name, check.failure)
    ):
        kernels = list(dict.fromkeys(kernel for check in alike for kernel in check.kernels))
        shown = ", ".join(kernels) if failure or len(kernels) <= 3 else f"{len(kernels)} kernels"
        rows.append([place, name, shown, failure or "ok"])
    say()
    print_table(("device", "check", "kernels", "result"), rows, text_columns=4)
    failed = sum(check.failure is not None for check in checks)
    say()
    say(
        f"{failed} of {len(checks)} checks FAILED" if failed else f"all {len(checks)} checks passed"
    )
    if failed:
        raise typer.Exit(1)


def demo(device: Device = "auto", threads: Threads = None) -> None:
    """Quantize and run a small built-in model, offline."""
    from gq.demo import CREDIT, run_demo

    with showing_progress("Loading") as progress:
        outcomes = run_demo(device, threads, progress)
    exact, int8 = outcomes["float"], outcomes["int8"]
    say(f"A small CNN reads {int8.samples} unseen handwritten digits, on {int8.device}.")
    say()
    rows = [
        [
            name,
            f"{outcome.correct / outcome.samples:.1%}",
            megabytes(outcome.file_bytes),
            figure(outcome.seconds and outcome.samples / outcome.seconds),
        ]
        for name, outcome in outcomes.items()
    ]
    print_table(("model", "accuracy", "size", "speed (images/s)"), rows)
    say()
    speed = ""
    if exact.seconds and int8.seconds:
        speed = f" and runs at {exact.seconds / int8.seconds:.1f}x the speed"
    say(f"int8 is {exact.file_bytes / int8.file_bytes:.1f}x smaller{speed}.")
    say(CREDIT)
    say("Next: gq quantize MODEL.onnx --calibration DATA -o MODEL.gq")
