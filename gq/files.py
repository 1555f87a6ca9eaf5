"""Writing files so that a crash never leaves half of one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gq.errors import FormatError


def check_replaceable(path: Path) -> None:
    """Renaming over a device, such as /dev/null, would destroy it."""
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (Path.exists can raise)
        raise FormatError(f"cannot write {path}: it is a folder, device or pipe; name a file")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    target = Path(path).resolve()
    check_replaceable(Path(path))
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
        if scratch.exists():
            scratch.unlink()
