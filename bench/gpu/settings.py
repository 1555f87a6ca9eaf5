"""What every job of the suite is told."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gq
from gq.backends.cuda.driver import Driver
from gq.backends.cuda.driver.emulator import EmulatorDriver
from gq.backends.cuda.driver.gpu import GpuDriver

MODELS = ["resnet50", "resnet18", "mobilenetv2", "efficientnet_b0", "distilbert", "vit"]
TRANSFORMERS = ["distilbert", "vit"]
TINY = "digits"  # the demo's model, which needs no PyTorch

# A job yields rows. "failure" in one is a wrong result, and "seconds" holds each rival's median.
Row = dict[str, Any]
Rows = Iterator[Row]


@dataclass(frozen=True)
class Settings:
    folder: Path
    model_folder: Path
    models: Sequence[str]
    batches: Sequence[int]
    rehearsal: bool
    autotune: bool = True  # of torch.compile

    @property
    def device(self) -> str:
        return "emulator" if self.rehearsal else "cuda"

    def driver(self) -> Driver:
        return EmulatorDriver() if self.rehearsal else GpuDriver()

    def model_path(self, name: str) -> Path:
        return self.model_folder / name / "model.gq"

    def load(self, name: str) -> gq.IRModule:
        return gq.load(self.model_path(name))
