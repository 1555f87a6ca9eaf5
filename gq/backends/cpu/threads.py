"""The worker threads of an engine."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from gq.backends.cpu import native
from gq.backends.cpu.heap import LINE, address_of, ceil_div, pages
from gq.backends.cpu.isa import PORTABLE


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
    """Threads of one process. They spin briefly after a schedule, then sleep until woken."""

    def __init__(self, participate: Callable[..., None], threads: int) -> None:
        self.process = os.getpid()
        self.busy = threading.Lock()
        self._memory = pages(LINE)
        self.board = address_of(self._memory)
        self._participate, self._dismissed = participate, False
        self._bells = [threading.Event() for _ in range(1, threads)]
        self._threads = [
            threading.Thread(target=self._serve, args=(n, bell), name=f"gq-cpu-{n}", daemon=True)
            for n, bell in enumerate(self._bells, 1)
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self, number: int, bell: threading.Event) -> None:
        while not self._dismissed and bell.wait():
            self._participate(self.board, 0, number)
            bell.clear()

    def wake(self) -> None:
        for bell in self._bells:
            if not bell.is_set():
                bell.set()

    def dismiss(self) -> None:
        if self.process == os.getpid():
            self._dismissed = True
            self.wake()
            # The collector may run this on a worker, which cannot wait for itself.
            if threading.current_thread() not in self._threads:
                for thread in self._threads:
                    thread.join()


class Pool:
    """Runs schedules. Workers start at first need, again after a fork, and end with the pool."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._crew: _Crew | None = None
        participate = native.as_function(native.address("scheduler.participate", PORTABLE), 4)
        self._participate = functools.partial(participate, native.library_address("sched_yield"))

    def run(self, schedule: int, own_board: int, is_parallel: bool) -> None:
        """One native call. If the workers are busy with another caller, this thread works alone."""
        crew = self._current_crew() if is_parallel else None
        if crew is None or not crew.busy.acquire(blocking=False):
            self._participate(own_board, schedule, 0)
            return
        try:
            crew.wake()
            self._participate(crew.board, schedule, 0)
        finally:
            crew.busy.release()

    def _current_crew(self) -> _Crew:
        crew = self._crew
        if crew is None or crew.process != os.getpid():
            self._crew = crew = _Crew(self._participate, self._threads)
            weakref.finalize(self, crew.dismiss)
        return crew
