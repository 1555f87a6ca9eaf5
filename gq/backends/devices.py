"""Finding the backend for a device name. Each is imported only when it is chosen."""

import logging
import re

from gq.errors import ConfigError, DeviceError, check_count
from gq.runtime.backend import Backend

log = logging.getLogger("gq")
MAX_THREADS = 1024


def open_device(device: str, threads: int | None = None) -> Backend | None:
    """None stands for `reference`, which needs no backend."""
    check_count("threads", threads)
    if threads and threads > MAX_THREADS:
        raise ConfigError(f"{threads} threads is over the limit of {MAX_THREADS}; use one a core")
    match re.sub(r"^(llvm|c)( -.*)?$", "cpu", str(device)):
        case "auto":
            return _best_available(threads)
        case "reference":
            return None
        case "cpu":
            from gq.backends.cpu.backend import CpuBackend

            return CpuBackend(threads and int(threads))
        case "emulator":
            from gq.backends.cuda.backend import CudaBackend
            from gq.backends.cuda.driver.emulator import EmulatorDriver

            return CudaBackend(EmulatorDriver())
        case name if card := re.fullmatch(r"cuda(?::(\d+))?", name):
            from gq.backends.cuda.backend import CudaBackend
            from gq.backends.cuda.driver.gpu import GpuDriver

            return CudaBackend(GpuDriver(int(card[1] or 0)))
    raise ConfigError(
        f"unknown device {device!r}: use auto, cuda, cuda:N, cpu, reference or emulator"
    )


def _best_available(threads: int | None) -> Backend | None:
    from gq.backends.cuda.driver.gpu import gpu_present

    if gpu_present():
        try:
            backend = open_device("cuda")
        except DeviceError as error:
            log.warning("running on the CPU, because the GPU cannot be used: %s", error)
        else:
            log.info("running on cuda")
            return backend
    else:
        log.info("running on the CPU: there is no NVIDIA GPU")
    return open_device("cpu", threads)
