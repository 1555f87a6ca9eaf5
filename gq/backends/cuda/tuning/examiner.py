"""The child process that qualifies and times the kernels of one program.

It reads a pickled `Request` from its parent, and answers with a line of JSON for each event:

    running NAME VERDICT_KEY CRASHES_KEY    a kernel starts
    working                                 no kernel runs
    fact KEY VALUE                          for the records
    rejected NAME REASON                    for the log
    done, or error MESSAGE                  the end
"""

import contextlib
import functools
import json
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import filterfalse, islice, zip_longest
from typing import TextIO

from gq.backends.cuda.driver import Driver, KernelError, Source
from gq.backends.cuda.driver.protocol import OutOfMemoryError, compile_workers
from gq.backends.cuda.selection import candidates, schedule
from gq.backends.cuda.tuning.records import PASSED, Entry, Fact, Records
from gq.backends.cuda.tuning.survey import Contest, Survey
from gq.backends.cuda.tuning.trial import Trial, Watch
from gq.runtime.program import Program

_COMPILING_SHARE = 0.6  # of the time for tuning


@dataclass(frozen=True)
class Request:
    open_driver: Callable[[], Driver]
    program: Program
    compiler: object
    facts: dict[str, Fact]
    seconds: float  # for candidates beyond the first that works


class Examiner:
    """Gives every contest a qualified candidate, and times its rivals while there is time."""

    def __init__(self, request: Request, send: Callable[..., None]) -> None:
        start = time.monotonic()
        self._compile_until = start + _COMPILING_SHARE * request.seconds
        self._deadline = start + request.seconds
        self._program, self._send = request.program, send
        self._driver = request.open_driver()
        publish = functools.partial(send, "fact")
        self._records = Records(self._driver.device, request.compiler, request.facts, publish)
        self._compiled: set[Source] = set()

    def run(self) -> None:
        while self._round():
            pass

    def _round(self) -> bool:
        """Returns whether it learned anything, which may bring up new candidates."""
        survey = Survey(self._records, hopeful=True)
        schedule(self._program, self._driver.device, survey)
        undecided = [contest for contest in survey.contests if not survey.is_decided(contest)]
        tunable = [contest for contest in survey.contests if self._untimed(contest)]
        self._compile(entry for c in undecided for entry in (c.entries[0], *self._simplest(c)))
        by_rank = zip_longest(*(self._simplest(c) + self._untimed(c) for c in tunable))
        self._compile((entry for rank in by_rank for entry in rank if entry), self._compile_until)
        before = dict(self._records.facts)
        for contest in survey.contests:
            self._hold(contest, is_decided=survey.is_decided(contest))
        return self._records.facts != before

    def _untimed(self, contest: Contest) -> list[Entry]:
        return [entry for entry in contest.entries if self._records.seconds(entry) is None]

    def _simplest(self, contest: Contest) -> list[Entry]:
        """For each step, the simplest candidate that has not failed, where there is one."""
        found: list[Entry] = []
        for step in contest.entries[0].option.steps:
            entries = map(self._records.entry, reversed(candidates(step, self._driver.device)))
            found += islice(filterfalse(self._records.is_barred, entries), 1)
        return found

    def _compile(self, entries: Iterable[Entry], until: float = float("inf")) -> None:
        def compile_one(source: Source) -> None:
            if time.monotonic() < until:
                # A source that does not compile fails when its turn comes.
                with contextlib.suppress(KernelError):
                    self._driver.compile([source])
                self._compiled.add(source)

        sources = dict.fromkeys(entry.launch.source for entry in entries)
        with ThreadPoolExecutor(compile_workers()) as pool:
            for _ in pool.map(compile_one, sources):
                self._send("working")

    def _hold(self, contest: Contest, is_decided: bool) -> None:
        trial = None
        for entry in self._untimed(contest):
            has_time = time.monotonic() < self._deadline and entry.launch.source in self._compiled
            if self._records.is_barred(entry) or (is_decided and not has_time):
                continue
            trial = trial or self._prepare(contest)
            if trial is None:
                return
            is_decided |= self._attempt(entry, functools.partial(self._examine, trial, entry))

    def _prepare(self, contest: Contest) -> Trial | None:
        """None if a simplest kernel fails; the next round will find another."""
        steps, simplest = contest.entries[0].option.steps, self._simplest(contest)
        if len(simplest) < len(steps):
            return None
        trial = Trial(self._driver, steps)
        passes = (self._attempt(e, functools.partial(trial.establish, e.option)) for e in simplest)
        return trial if all(passes) else None

    def _examine(self, trial: Trial, entry: Entry, watch: Watch) -> str | None:
        failure, seconds = trial.examine(entry.option, watch)
        if failure is None:
            self._records.put(entry.time_key, seconds)
        return failure

    def _attempt(self, entry: Entry, run: Callable[[Watch], str | None]) -> bool:
        """Any other error of the device spoils its context, and so ends this process."""
        try:
            failure = run(self._watch(entry))
        except KernelError as error:
            self._driver.synchronize()
            self._send("working")
            failure = str(error)
        self._records.put(entry.verdict_key, failure or PASSED)
        if failure:
            self._send("rejected", entry.option.name, failure)
        return failure is None

    @contextlib.contextmanager
    def _watch(self, entry: Entry) -> Iterator[None]:
        """The parent blames the kernel for whatever happens in between."""
        self._send("running", entry.option.name, entry.verdict_key, entry.crashes_key)
        yield
        self._send("working")


def _send(channel: TextIO, *event: object) -> None:
    print(json.dumps(event), file=channel, flush=True)


def main() -> None:
    # Whatever a library prints must not mix with the events.
    send = functools.partial(_send, os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    try:
        Examiner(pickle.load(sys.stdin.buffer), send).run()
    except (OutOfMemoryError, MemoryError) as error:
        send("working")  # it is not the fault of the kernel that was running
        send("error", str(error))
    except Exception as error:
        send("error", f"{type(error).__name__}: {error}")
    else:
        send("done")
