"""The best that a device can do: int8 operations and bytes a second."""

import platform
from dataclasses import dataclass

from gq import ops, workloads
from gq.backends.devices import open_device
from gq.engine import build
from gq.ir import Expr, TensorType, Var

# Dense int8 TOPS and terabytes a second, by the end of the name that the driver gives the card.
_DATA_SHEETS = {
    "H100 80GB HBM3": (1979, 3.35),
    "emulated H100": (1979, 3.35),
    "H200": (1979, 4.8),
}
_GRAPH_LAUNCH_SECONDS = 1.3e-6
_RUNS = 8


@dataclass(frozen=True)
class Roof:
    hardware: str
    origin: str  # of the figures
    tops: float
    terabytes_per_second: float
    launch_seconds: float

    def floor(self, operations: int, bytes_moved: int) -> float:
        """The least seconds for one launch."""
        busy = max(operations / self.tops, bytes_moved / self.terabytes_per_second)
        return self.launch_seconds + busy / 1e12


def find_roof(device: str, threads: int | None) -> Roof | None:
    """From the data sheet of a known card, or else from gq's kernels on work that suits them."""
    if device == "reference":
        return None
    if device == "cpu":
        return _measured(device, threads, f"this {platform.machine()} CPU", 512, 0)
    card = open_device(device).driver.device.name  # type: ignore[union-attr]
    for name, (tops, terabytes) in _DATA_SHEETS.items():
        if card.endswith(name):
            return Roof(card, "data sheet", tops, terabytes, _GRAPH_LAUNCH_SECONDS)
    return _measured(device, threads, card, 8192, _GRAPH_LAUNCH_SECONDS)


def _measured(device: str, threads: int | None, hardware: str, side: int, launch: float) -> Roof:
    def seconds(graph: Expr) -> float:
        engine = build(graph, device, threads)
        return min(engine.time(workloads.random_inputs(engine.module.main, {"batch": 1}), _RUNS))

    tops = 2 * side**3 / seconds(workloads.dense(m=side, n=side, k=side)) / 1e12
    elements = 4 * side**2
    copy = ops.Maximum()(Var("x", TensorType([elements], "int8")), 0)
    origin = "measured on a large product and a copy"
    return Roof(hardware, origin, tops, 2 * elements / seconds(copy) / 1e12, launch)
