"""gq's CUDA C++ sources, and in `emulator/` their host twins."""

from pathlib import Path

DIRECTORY = Path(__file__).parent
