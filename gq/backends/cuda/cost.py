"""A model of how long a launch takes, for ranking candidates without running them.

Its rates come from data sheets and published microbenchmarks. It is never reported as a time.
"""

from dataclasses import dataclass

from gq import ops
from gq.backends.cuda.driver import Device
from gq.runtime.formula import Apply, Fetch, Formula

CLOCK_HZ = 1.7e9
LAUNCH_CYCLES = 2000
MEMORY_LATENCY = 700  # cycles

# Each of these is for one multiprocessor and one cycle.
_MMA_MACS = {75: 1024, 80: 2048, 90: 2600, 100: 2600}
_WGMMA_MACS = 3900
_DRAM_BYTES = {80: 9.0, 90: 13.0, 100: 25.0}
_L2_BYTES = 32
_SHARED_BYTES = 128
_INSTRUCTIONS = 90  # of 128, since integer instructions run at half rate
_WARPS_TO_SATURATE = 8

_REGISTERS = 65_536
_THREADS = 1536


@dataclass(frozen=True, kw_only=True)
class Work:
    """A launch of `blocks` blocks. All else describes one of them."""

    blocks: int
    threads: int
    registers: int = 64  # of each thread
    shared_bytes: int = 0
    macs: float = 0  # on the tensor cores
    instructions: float = 0  # of all its threads together
    global_traffic: float = 0  # bytes, from L2 or beyond
    shared_traffic: float = 0  # bytes
    latency: float = MEMORY_LATENCY  # cycles that it waits, however idle the device is


def estimate(device: Device, work: Work, bytes_moved: int) -> float:
    """Seconds for a launch that reads and writes `bytes_moved` distinct bytes."""
    feeding = max(
        work.macs / _MMA_MACS.get(device.arch, 1024),
        work.shared_traffic / _SHARED_BYTES,
        work.global_traffic / _L2_BYTES,
    )
    issuing = work.instructions / _INSTRUCTIONS
    queued = -(-work.blocks // device.multiprocessors)
    together = min(queued, resident_blocks(device, work))
    occupancy = min(together * work.threads / 32 / _WARPS_TO_SATURATE, 1)
    # A block's phases run one after another; only other blocks can fill the gaps.
    busy = max(feeding, issuing) + min(feeding, issuing) / together
    waiting = work.latency * -(-queued // together)
    cycles = _overlapped(queued * busy / occupancy**0.5, waiting, together)
    return (LAUNCH_CYCLES + _overlapped(cycles, _dram_cycles(device, bytes_moved), 4)) / CLOCK_HZ


def persistent(
    device: Device, work: Work, turns: int, teams: int, preloaded: int, bytes_moved: int
) -> float:
    """Seconds for `wgmma` blocks that load `preloaded` bytes, then take `turns` tiles of `work`."""
    feeding = max(
        work.macs / _WGMMA_MACS,
        work.shared_traffic / _SHARED_BYTES,
        work.global_traffic / _L2_BYTES,
        work.latency,
    )
    issuing = work.instructions / _INSTRUCTIONS
    # Teams overlap one's product with another's epilogue, but a lone team leaves issue slots idle.
    alone = feeding + MEMORY_LATENCY + issuing * (1.5 if teams > 1 else 1)
    steady = max(_overlapped(feeding, issuing, 4), alone / teams)
    cycles = 2 * MEMORY_LATENCY + preloaded / _L2_BYTES + alone + (turns - 1) * steady
    return (LAUNCH_CYCLES + _overlapped(cycles, _dram_cycles(device, bytes_moved), 4)) / CLOCK_HZ


def streaming(device: Device, instructions: float, bytes_moved: int) -> float:
    """Seconds for a launch of many small, independent threads."""
    blocks = device.multiprocessors
    work = Work(
        blocks=blocks,
        threads=1024,
        instructions=instructions / blocks,
        global_traffic=bytes_moved / blocks,
    )
    return estimate(device, work, bytes_moved)


def instruction_count(formula: Formula) -> int:
    """Roughly how many machine instructions a formula takes for one element."""
    slow = ops.Divide | ops.Sqrt
    steps = [i for i in formula.instructions if isinstance(i, Apply | Fetch)]
    return 1 + sum(8 if isinstance(i, Apply) and isinstance(i.op, slow) else 1 for i in steps)


def resident_blocks(device: Device, work: Work) -> int:
    """How many blocks fit on a multiprocessor at once."""
    by_memory = device.shared_bytes_per_multiprocessor // (work.shared_bytes + 1024)
    by_registers = _REGISTERS // (work.registers * work.threads)
    return max(min(by_memory, by_registers, _THREADS // work.threads), 1)


def _dram_cycles(device: Device, nbytes: int) -> float:
    """Small tensors stay in L2 from one layer to the next."""
    missing = min(nbytes / device.l2_bytes * 2, 1)
    return nbytes * missing / (_DRAM_BYTES.get(device.arch, 4.5) * device.multiprocessors)


def _overlapped(a: float, b: float, ways: int) -> float:
    return max(a, b) + min(a, b) / ways
