"""The whole job on a small CNN that reads handwritten digits. `train.py` credits the data."""

import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import gq
from gq.ir import IRModule
from gq.progress import Progress, silent

MODEL_FILE = Path(__file__).with_name("digits.onnx")
DATA_FILE = Path(__file__).with_name("digits.npz")
CREDIT = "Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0."
_TIMED_RUNS = 15


@dataclass(frozen=True)
class Outcome:
    """How one form of the model does on the digits that it was not trained on."""

    device: str
    correct: int
    samples: int
    file_bytes: int
    seconds: float | None  # for all the samples; None on the emulator, whose time means nothing


def as_input(pixels: np.ndarray) -> np.ndarray:
    """8x8 images, whose pixels run from 0 to 16, as the model takes them."""
    return pixels[:, None] / np.float32(16)


def load_digits() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Calibration images, test images and the test images' labels."""
    with np.load(DATA_FILE) as data:
        return as_input(data["calibration"]), as_input(data["test"]), data["labels"]


def run_demo(
    device: str = "auto", threads: int | None = None, progress: Progress = silent
) -> dict[str, Outcome]:
    """Load, quantize, save, load again and run; the outcomes are keyed "float" and "int8"."""
    calibration, images, labels = load_digits()

    def outcome(model: IRModule) -> Outcome:
        progress("Compiling and timing", 0, None)
        saved, file_bytes = _through_a_file(model)
        engine = gq.build(saved, device, threads)
        correct = int((engine(images).argmax(1) == labels).sum())
        seconds = None
        if engine.device != "emulator":
            seconds = statistics.median(engine.time({"image": images}, _TIMED_RUNS))
        return Outcome(engine.device, correct, len(labels), file_bytes, seconds)

    model = gq.load(MODEL_FILE)
    return {
        "float": outcome(model),
        "int8": outcome(gq.quantize(model, dataset=calibration, progress=progress)),
    }


def _through_a_file(model: IRModule) -> tuple[IRModule, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.gq")
        gq.save(model, path)
        return gq.load(path), path.stat().st_size
