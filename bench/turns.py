"""Timing rivals in turns, so that a change in the machine's speed falls on all, and the tables."""

import statistics
import time
from collections.abc import Callable, Mapping

_SETTLE_SECONDS = 0.02


def _await_idle() -> None:
    """Some rivals' threads spin on after their turn, and would take a core from the next."""
    busy = _SETTLE_SECONDS
    while busy > _SETTLE_SECONDS / 10:
        start = time.process_time()
        time.sleep(_SETTLE_SECONDS)
        busy = time.process_time() - start


def median_seconds(
    rivals: Mapping[str, Callable[[], object]], rounds: int, turn_seconds: float
) -> dict[str, float]:
    """The median call of each rival. The first call of a turn only warms the caches."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            _await_idle()
            call()
            now = time.perf_counter()
            deadline = now + turn_seconds
            while now < deadline:
                call()
                start, now = now, time.perf_counter()
                samples[name].append(now - start)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
