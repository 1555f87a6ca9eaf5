"""The worker threads of an engine."""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gq.backends.cpu import native
from gq.backends.cpu.heap import Heap, address_of, ceil_div
from gq.backends.cpu.isa import PORTABLE
from gq.backends.cpu.jobs import Board

_STATE_BYTES = 128  # holds any system's mutex or condition, and keeps counters on their own lines


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cores, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_quotas(membership: Path, mount: Path) -> list[int]:
    """In cores, the limit of each control group of version 1 or 2 that holds this process."""
    quotas = []
    for entry in _text(membership).splitlines():
        _, controllers, path = entry.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (mount / controllers / level for level in (group, *group.parents)):
            names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            match " ".join(_text(folder / name) for name in names).split():
                case [quota, period] if quota.isdigit():
                    quotas.append(ceil_div(int(quota), int(period)))
    return quotas


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class _Crew:
    """Threads of one process. They spin briefly after a schedule, then sleep until the next."""

    def __init__(self, participate: Callable[..., None]) -> None:
        self.process = os.getpid()
        self.busy = threading.Lock()
        self.workers: list[threading.Thread] = []
        self._participate, self._heap = participate, Heap(mmap.PAGESIZE)
        self._board = board = Board._make(
            native.library_address(name)
            if name.startswith(("sched_", "pthread_"))
            else address_of(self._heap.zeros([_STATE_BYTES], np.uint8))
            for name in Board._fields
        )
        native.call_library("pthread_mutex_init", board.mutex, 0)
        native.call_library("pthread_cond_init", board.condition, 0)
        self.board = self._heap.records(board)

    def hire(self, threads: int) -> None:
        for number in range(len(self.workers) + 1, threads):
            worker = threading.Thread(None, self._serve, f"gq-cpu-{number}", [number], daemon=True)
            worker.start()
            self.workers.append(worker)

    def _serve(self, number: int) -> None:
        self._participate(self.board, 0, False, number)

    def dismiss(self) -> None:
        if self.process != os.getpid():
            return
        native.call_library("pthread_mutex_lock", self._board.mutex)
        ctypes.c_int64.from_address(self._board.dismissed).value = 1
        native.call_library("pthread_mutex_unlock", self._board.mutex)
        native.call_library("pthread_cond_broadcast", self._board.condition)
        # The collector may run this on a worker, which cannot wait for itself.
        if threading.current_thread() not in self.workers:
            for worker in self.workers:
                worker.join()


class Pool:
    """Runs schedules. Workers start at first need, again after a fork, and end with the pool."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._participate = native.as_function(native.address("scheduler.participate", PORTABLE), 4)
        self._crew = self._new_crew()

    def run(self, schedule: int, is_parallel: bool) -> None:
        """One native call. If the workers are busy with another caller, this thread works alone."""
        if is_parallel and self._crew.process != os.getpid():
            self._crew = self._new_crew()
        crew = self._crew
        if not is_parallel or not crew.busy.acquire(blocking=False):
            self._participate(crew.board, schedule, False, 0)
            return
        try:
            crew.hire(self._threads)
            self._participate(crew.board, schedule, True, 0)
        finally:
            crew.busy.release()

    def _new_crew(self) -> _Crew:
        crew = _Crew(self._participate)
        weakref.finalize(self, crew.dismiss)
        return crew
