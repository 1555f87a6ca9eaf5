"""Running a schedule on several threads.

Each thread owns an equal range of a task's items, so it meets the same data layer after layer, and
takes from the others' ranges when its own is done. A task waits for its items, never for threads:
a worker that is asleep or has lost its core delays nobody, unless it holds an item.

A board is two words: the schedule on offer, or 0, and the number of workers that are looking at it.
"""

from collections.abc import Callable

from gq.backends.cpu.isa import Isa
from gq.backends.cpu.jobs import Binding, Parts, Schedule, Task
from gq.backends.cpu.kernels.intrinsics import (
    call,
    fetch_add,
    helper,
    pause,
    peek,
    poke,
    reader,
)

_SPINS_BEFORE_YIELDING = 512
_SPINS_BEFORE_SLEEPING = 4096  # some hundreds of microseconds, enough to bridge two calls
_SPINS_BEFORE_STEALING = 64  # looking at another thread's counter takes the line from it
_schedule_at, _task_at, _parts_at, _binding_at = map(reader, (Schedule, Task, Parts, Binding))


@helper
def _wait(spins: int, sched_yield: int) -> int:
    if spins > _SPINS_BEFORE_YIELDING and spins % 16 == 0:
        call(sched_yield)
    pause(0)
    return spins + 1


@helper
def _work(address: int, me: int, sched_yield: int) -> None:
    schedule = _schedule_at(address, 0)
    threads = schedule.threads
    scratch = schedule.scratch + me * schedule.scratch_pitch
    for index in range(schedule.task_count):
        task = _task_at(schedule.tasks, index)
        counters = schedule.counters + 8 * index
        done = counters + threads * schedule.counter_pitch
        poke(scratch, -1)
        spins = 0
        for turn in range(threads):
            owner = (me + turn) % threads
            # Rounding up gives a lone item to the calling thread.
            first = (task.items * owner + threads - 1) // threads
            count = (task.items * (owner + 1) + threads - 1) // threads - first
            claimed = counters + owner * schedule.counter_pitch
            finished = 0
            while peek(claimed) < count and (me == 0 or task.items > 1):
                item = fetch_add(claimed, 1)
                if item < count:
                    call(task.driver, task.job, first + item, scratch)
                    finished += 1
            if finished:
                fetch_add(done, finished)
            while peek(done) < task.items and spins < _SPINS_BEFORE_STEALING:
                spins = _wait(spins, sched_yield)
            if peek(done) == task.items:
                break
        while peek(done) < task.items:
            spins = _wait(spins, sched_yield)


def participate(isa: Isa) -> Callable[..., None]:
    """Thread 0 offers `schedule` and sees it through. Others help until the board stays empty."""

    def kernel(sched_yield: int, board: int, schedule: int, me: int) -> None:
        visitors = board + 8
        if me == 0:
            poke(board, schedule)
        spins = 0
        while spins < _SPINS_BEFORE_SLEEPING:
            if peek(board) == 0:
                spins = _wait(spins, sched_yield)
                continue
            fetch_add(visitors, 1)
            offered = peek(board)
            if offered:
                _work(offered, me, sched_yield)
            fetch_add(visitors, -1)
            spins = 0
            if me == 0:
                # The schedule's memory may go once it is withdrawn and the last visitor has left.
                fetch_add(board, -schedule)
                while peek(visitors):
                    spins = _wait(spins, sched_yield)
                return
            pause(0)

    return kernel


def parts(isa: Isa) -> Callable[..., None]:
    """A task whose items are instances of a program, each running whole parts of the batch."""

    def driver(jobs: int, instance: int, scratch: int) -> None:
        job = _parts_at(jobs, instance)
        for _ in range(job.parts):
            part = fetch_add(job.taken, 1)
            if part >= job.parts:
                return
            for index in range(job.binding_count):
                binding = _binding_at(job.bindings, index)
                start = peek(binding.argument) + part * binding.part_bytes
                poke(binding.place, start + binding.offset)
            for index in range(job.task_count):
                task = _task_at(job.tasks, index)
                poke(scratch, -1)
                for item in range(task.items):
                    call(task.driver, task.job, item, scratch)

    return driver
