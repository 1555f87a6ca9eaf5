"""Choosing a plan's launches from kernels that have matched the reference on this card.

Kernels are first run in a child process, which is ended if one of them hangs.
"""

import json
import logging
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.driver import Device, Driver
from gq.backends.cuda.selection import schedule
from gq.backends.cuda.tuning.examiner import Request
from gq.backends.cuda.tuning.records import Records
from gq.backends.cuda.tuning.survey import Survey
from gq.errors import ConfigError
from gq.ir import Constant
from gq.runtime.program import Program

log = logging.getLogger("gq")

DEFAULT_TUNING_SECONDS = 35.0
_KERNEL_SECONDS = 30.0
_SILENT_SECONDS = 600.0  # of any other work, such as one compilation
_CHILD = "from gq.backends.cuda.tuning.examiner import main; main()"


def tuning_budget() -> float:
    """`$GQ_TUNING_SECONDS`: how long an engine may spend timing kernels, over all its shapes."""
    text = os.environ.get("GQ_TUNING_SECONDS") or str(DEFAULT_TUNING_SECONDS)
    if not text.replace(".", "", 1).isdecimal():
        raise ConfigError(f"GQ_TUNING_SECONDS must be a number of seconds from 0 up, not {text!r}")
    return float(text)


class Qualifier:
    """`open_driver` must pickle, and `compiler` is whatever else a verdict depends on."""

    def __init__(
        self,
        device: Device,
        open_driver: Callable[[], Driver],
        compiler: object,
        tuning_seconds: float,
        kernel_seconds: float = _KERNEL_SECONDS,
    ) -> None:
        self.records = Records(device, compiler)
        self._open_driver = open_driver
        self._tuning_seconds = tuning_seconds
        self._kernel_seconds = kernel_seconds

    def schedule(self, program: Program) -> list[Candidate]:
        """The launches of `program`. It is tuned once, if this engine still has time for that."""
        chosen, survey = self._survey(program, hopeful=True)
        is_tuned = not survey.contests or self.records.get(self._tuned_key(survey))
        tune = self._tuning_seconds > 0 and not is_tuned
        if survey.is_complete and not tune:
            return chosen
        finished = self._examine(program, tune)
        chosen, survey = self._survey(program, hopeful=False)
        if finished and not survey.is_complete:
            log.warning("some kernels were left unchecked, so slow ones stand in; restart gq")
        elif finished and tune:
            self.records.put(self._tuned_key(survey), 1)
        return chosen

    def _survey(self, program: Program, hopeful: bool) -> tuple[list[Candidate], Survey]:
        survey = Survey(self.records, hopeful)
        return schedule(program, self.records.device, survey), survey

    def _tuned_key(self, survey: Survey) -> str:
        entries = (entry for contest in survey.contests for entry in contest.entries)
        return self.records.key("tuned", sorted(entry.time_key for entry in entries))

    def _examine(self, program: Program, tune: bool) -> bool:
        """Run children until one finishes; each crash rules out a kernel."""
        records = self.records
        log.info("checking%s kernels on %s, once", " and timing" * tune, records.device.name)
        outcome = None
        while outcome is None:
            start, seconds = time.monotonic(), max(self._tuning_seconds, 0) * tune
            request = Request(self._open_driver, program, records.compiler, records.facts, seconds)
            outcome = self._supervise(request)
            self._tuning_seconds -= (time.monotonic() - start) * tune
        return outcome

    def _supervise(self, request: Request) -> bool | None:
        """Whether the child finished; None if a kernel stopped it."""
        running: list[str] = []
        with closing(_events(request, self._kernel_seconds)) as events:
            for event in events:
                match event:
                    case ["fact", key, fact]:
                        self.records.put(key, fact)
                    case ["rejected", name, reason]:
                        self._report(name, reason)
                    case ["error", reason] if running:
                        name, verdict_key, crashes_key = running
                        self.records.put(verdict_key, reason)
                        self.records.put(crashes_key, float(self.records.get(crashes_key) or 0) + 1)
                        self._report(name, reason)
                        return None
                    case ["error", reason]:
                        log.warning("kernels cannot be checked, so slow ones stand in: %s", reason)
                        return False
                running = event[1:] if event[0] == "running" else []
        return True

    def _report(self, name: str, reason: str) -> None:
        log.warning("kernel %s is not used on %s: %s", name, self.records.device.name, reason)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """A program holds no graph node but its constants."""
        return (Constant, (value.data,)) if isinstance(value, Constant) else NotImplemented


def _events(request: Request, kernel_seconds: float) -> Generator[list[Any], None, None]:
    """A child's events. One that dies, or is silent for too long, ends with an error."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # The child imports from where this process does, and not from its working directory.
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": search_path}
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as noise:
        _Pickler(given, pickle.HIGHEST_PROTOCOL).dump(request)
        given.seek(0)
        command = [sys.executable, "-P", "-c", _CHILD]
        with subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=noise, env=environment
        ) as child:
            reader = threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True)
            reader.start()
            limit = _SILENT_SECONDS
            try:
                while (line := lines.get(timeout=limit)).endswith(b"\n"):
                    event = json.loads(line)
                    if event == ["done"]:
                        return
                    limit = kernel_seconds if event[0] == "running" else _SILENT_SECONDS
                    yield event
                yield ["error", f"the process died with status {child.wait()}{_last_line(noise)}"]
            except queue.Empty:
                yield ["error", f"no answer within {limit:g} s"]
            finally:
                child.kill()
                reader.join()


def _forward(pipe: IO[bytes], lines: "queue.SimpleQueue[bytes]") -> None:
    for line in pipe:
        lines.put(line)
    lines.put(b"")


def _last_line(file: IO[bytes]) -> str:
    file.seek(0)
    return "".join(f": {line.decode(errors='replace')}" for line in file.read().splitlines()[-1:])
