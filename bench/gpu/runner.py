"""Runs jobs in processes of their own, so that a crash or a hang costs just one."""

import contextlib
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.gpu import sharing
from bench.gpu.settings import Row, Rows, Settings

Job = Callable[[Settings], Rows]

_LEAST_SECONDS = 20  # worth starting a job for
_READY_SHARE = 0.88  # of a job's time; the rest is for timing those that are ready


def run_stage(
    stage: str,
    jobs: Mapping[str, Job],
    settings: Settings,
    seconds: float,
    again: bool,
    workers: int,
) -> bool:
    """Whether every job has finished with no failure."""
    deadline = time.monotonic() + seconds
    (settings.folder / "jobs").mkdir(parents=True, exist_ok=True)
    paths = {name: settings.folder / "jobs" / f"{stage}-{name}.jsonl" for name in jobs}

    def run_one(name: str) -> bool:
        path = paths[name]
        if again or not is_finished(read_rows(path)):
            left = deadline - time.monotonic()
            if left < min(_LEAST_SECONDS, seconds / 2):
                print(f"{stage} {name}: not reached; run the stage again", flush=True)
                return False
            _run_job(jobs[name], settings, path, left)
        failures = [row["failure"] for row in read_rows(path) if row.get("failure")]
        print(f"{stage} {name}: {failures[0] if failures else 'ok'}", flush=True)
        return not failures

    # Untried jobs go first, lest one that always hangs keep them waiting for ever.
    in_order = sorted(jobs, key=lambda name: paths[name].exists())
    with ThreadPoolExecutor(workers) as pool:
        return all(list(pool.map(run_one, in_order)))


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def is_finished(rows: list[Row]) -> bool:
    return bool(rows) and "finished" in rows[-1]


def _run_job(job: Job, settings: Settings, path: Path, seconds: float) -> None:
    path.write_text("")
    log = path.with_suffix(".log")
    root = str(Path(__file__).parents[2])
    search_path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    with log.open("w") as output:
        child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | {"PYTHONPATH": search_path},
            start_new_session=True,
        )
    try:
        child.communicate(pickle.dumps((job, settings, path, seconds)), timeout=seconds)
        last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
        failure = f"status {child.returncode}: {last_words[:300]}"
        if child.returncode == -signal.SIGALRM:
            failure = f"stopped after {_READY_SHARE * seconds:.0f} s"
    except subprocess.TimeoutExpired:
        failure = f"stopped after {seconds:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # with any compilers that it started
        child.wait()
    if not is_finished(read_rows(path)):
        _append(path, {"failure": failure})


def _append(path: Path, row: Row) -> None:
    with path.open("a") as file:
        print(json.dumps(row), file=file)


class _Rejections(logging.Handler):
    """gq falls back from a kernel that fails with only a warning, which here is a finding."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.WARNING)
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        if record.module == "qualification":
            _append(self._path, {"failure": record.getMessage()})


def main() -> None:
    job, settings, path, seconds = pickle.load(sys.stdin.buffer)
    logging.getLogger("gq").addHandler(_Rejections(path))
    sharing.join(settings.folder, _READY_SHARE * seconds)
    start = time.monotonic()
    for row in job(settings):
        _append(path, row)
    _append(path, {"finished": round(time.monotonic() - start, 1)})


if __name__ == "__main__":
    main()
