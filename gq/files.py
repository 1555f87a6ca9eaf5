"""Writing files so that a crash never leaves half of one."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gq.errors import FormatError

# A file under the wrong one of these would mislead its reader, or replace a model with data.
_TELLING_SUFFIXES = {".gq", ".onnx", ".npz", ".npy", ".pt", ".csv", ".json", ".txt", ".html"}


def check_output(path: str | os.PathLike[str], suffix: str, *inputs: object) -> None:
    """Refuse a path that cannot or must not be written, before the long work and not after it.

    `suffix` says what the file will hold. Those of `inputs` that are paths are never replaced.
    """
    target = _target(path)
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise FormatError(
            f"cannot write {path}: the folder {target.parent} is missing or read-only"
        )
    paths = (other for other in inputs if isinstance(other, str | os.PathLike))
    if str(target) in map(os.path.realpath, paths):
        raise FormatError(f"{path} is also an input; name another file for the output")
    if Path(path).suffix.lower() in _TELLING_SUFFIXES - {suffix}:
        raise FormatError(f"{path} would not hold what its name says; name it {suffix}")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    target = _target(path)
    scratch = target.with_name(f".{secrets.token_hex(8)}.partial{target.suffix}")
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def _target(path: str | os.PathLike[str]) -> Path:
    """Where `path` leads. Renaming over a device, such as /dev/null, would destroy it."""
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"expected the path of a file to write, not {type(path).__name__}")
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise FormatError(f"cannot write {path}: it is a folder, device or pipe; name a file")
    except FileNotFoundError:
        pass
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror}") from None
    return Path(path).resolve()
