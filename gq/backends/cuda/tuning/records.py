"""What is known of kernels on one kind of card: verdicts, times, and families that crash."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass

from gq import cache
from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.driver import Device, Launch
from gq.backends.cuda.driver.headers import fingerprint
from gq.backends.cuda.tuning.sketch import sketch

Fact = str | float
PASSED = ""  # any other verdict is the reason for a failure

_SECTION = "tuning"
_MOST_CRASHES = 3  # of one family, before the rest of it is left untried


@dataclass(frozen=True)
class Entry:
    """A candidate and its keys. A verdict holds for a source, and a time for its sizes too."""

    option: Candidate
    launch: Launch  # without real addresses
    verdict_key: str
    time_key: str
    crashes_key: str


class Records:
    """`facts` is all that this process has seen; the disk cache has what others have."""

    def __init__(
        self,
        device: Device,
        compiler: object,
        facts: dict[str, Fact] | None = None,
        publish: Callable[[str, Fact], None] | None = None,
    ) -> None:
        self.device = device
        self.compiler = compiler
        self.facts = dict(facts or {})
        self._publish = publish or _store

    def key(self, *parts: object) -> str:
        return cache.key(self.device, self.compiler, *parts)

    def get(self, key: str) -> Fact | None:
        if key not in self.facts and (stored := cache.read(_SECTION, key)) is not None:
            self.facts[key] = json.loads(stored)
        return self.facts.get(key)

    def put(self, key: str, fact: Fact) -> None:
        self.facts[key] = fact
        self._publish(key, fact)

    def entry(self, option: Candidate) -> Entry:
        launch = sketch(option, self.device)
        source = fingerprint(launch.source.text)
        sizes = [
            (getattr(step, "geometry", None), [(v.shape, v.strides) for v in step.reads])
            for step in option.steps
        ]
        headers = fingerprint(launch.source.text.partition("\n")[0])
        return Entry(
            option,
            launch,
            self.key("verdict", source),
            self.key("time", source, option.name, launch.grid, sizes),
            self.key("crashes", family(option), headers),
        )

    def has_passed(self, entry: Entry) -> bool:
        return self.get(entry.verdict_key) == PASSED

    def is_barred(self, entry: Entry) -> bool:
        verdict = self.get(entry.verdict_key)
        if verdict is None:
            return float(self.get(entry.crashes_key) or 0) >= _MOST_CRASHES
        return verdict != PASSED

    def seconds(self, entry: Entry) -> float | None:
        fact = self.get(entry.time_key)
        return None if fact is None else float(fact)


def family(option: Candidate) -> str:
    return option.name.partition("_")[0]


def _store(key: str, fact: Fact) -> None:
    cache.write(_SECTION, key, json.dumps(fact).encode())
