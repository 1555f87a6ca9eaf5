"""Timing gq and its peers in turns, each by the device's own clock."""

import statistics
import traceback
from collections.abc import Callable, Generator, Mapping

from bench.gpu.settings import Row, Settings

# The seconds of each of so many runs.
Timer = Callable[[int], list[float]]

_ROUNDS = 3
_TURN_SECONDS = 0.02
_MOST_RUNS = 100


def in_turns(timers: Mapping[str, Timer], settings: Settings) -> dict[str, float]:
    """Each rival's median."""
    if settings.rehearsal:
        return {name: timer(1)[0] for name, timer in timers.items()}
    counts = {
        name: min(max(round(_TURN_SECONDS / min(timer(3))), 3), _MOST_RUNS)
        for name, timer in timers.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            samples[name] += timer(counts[name])
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def gather(
    makers: Mapping[str, Callable[[], Timer]], subject: str
) -> Generator[Row, None, dict[str, Timer]]:
    """The peers that can be set up, with a row for each that cannot."""
    if not makers:
        yield {"absent": subject}
    timers = {}
    for name, make in makers.items():
        try:
            timers[name] = make()
        except Exception as error:
            traceback.print_exc()
            yield {"absent": f"{name} ({subject}): {type(error).__name__}: {str(error)[:120]}"}
    return timers
