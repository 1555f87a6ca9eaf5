"""What the CUDA backend needs of a device, met by a real GPU (`gpu`) and by `emulator`."""

from gq.backends.cuda.driver.protocol import (
    A100,
    H100,
    T4,
    Argument,
    Buffer,
    Device,
    Driver,
    Graph,
    KernelError,
    Launch,
    Source,
)

__all__ = [
    "A100",
    "H100",
    "T4",
    "Argument",
    "Buffer",
    "Device",
    "Driver",
    "Graph",
    "KernelError",
    "Launch",
    "Source",
]
