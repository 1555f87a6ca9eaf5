"""Running a schedule on several threads.

Each thread owns an equal range of a task's items, so it meets the same data layer after layer, and
takes from the others' ranges when its own is done. A task waits for its items, never for threads:
a worker that is asleep or has lost its core delays nobody, unless it holds an item.

Workers sleep and wake without leaving native code, so they never wait for the GIL.
"""

from collections.abc import Callable

from gq.backends.cpu.isa import Isa
from gq.backends.cpu.jobs import Binding, Board, Parts, Schedule, Task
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
_board_at = reader(Board)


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


@helper
def _offer(board: Board, schedule: int) -> None:
    fetch_add(board.offer, schedule)
    if peek(board.sleepers):
        call(board.pthread_mutex_lock, board.mutex)
        call(board.pthread_mutex_unlock, board.mutex)
        call(board.pthread_cond_broadcast, board.condition)


@helper
def _withdraw(board: Board, schedule: int) -> None:
    """The schedule's memory may go once the last visitor has left."""
    fetch_add(board.offer, -schedule)
    spins = 0
    while peek(board.visitors):
        spins = _wait(spins, board.sched_yield)


@helper
def _await_offer(board: Board) -> None:
    """A sleeper signs in before its last look, so it sees the offer or the caller sees it."""
    spins = 0
    while spins < _SPINS_BEFORE_SLEEPING:
        if peek(board.offer):
            return
        spins = _wait(spins, board.sched_yield)
    call(board.pthread_mutex_lock, board.mutex)
    fetch_add(board.sleepers, 1)
    if not (peek(board.offer) or peek(board.dismissed)):
        call(board.pthread_cond_wait, board.condition, board.mutex)
    fetch_add(board.sleepers, -1)
    call(board.pthread_mutex_unlock, board.mutex)


def participate(isa: Isa) -> Callable[..., None]:
    """Thread 0 sees `schedule` through. The others help with what it offers until dismissed."""

    def kernel(address: int, schedule: int, is_offered: int, me: int) -> None:
        board = _board_at(address, 0)
        if me == 0:
            if is_offered:
                _offer(board, schedule)
            _work(schedule, 0, board.sched_yield)
            if is_offered:
                _withdraw(board, schedule)
            return
        while not peek(board.dismissed):
            _await_offer(board)
            fetch_add(board.visitors, 1)
            offered = peek(board.offer)
            if offered:
                _work(offered, me, board.sched_yield)
            fetch_add(board.visitors, -1)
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
