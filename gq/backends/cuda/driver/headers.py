"""The headers that a kernel's source depends on, for cache keys."""

import functools
import hashlib
import re
from pathlib import Path

import cuda_kernels

_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def fingerprint(text: str, folder: Path = cuda_kernels.DIRECTORY) -> str:
    """A digest of a source and of all that it includes, directly or not."""
    digest = hashlib.sha256(text.encode())
    pending = _included(text, folder)
    seen = set()
    while pending:
        path = pending.pop()
        if path not in seen:
            seen.add(path)
            content, includes = _header(path)
            digest.update(content)
            pending += includes
    return digest.hexdigest()


def _included(text: str, folder: Path) -> list[Path]:
    """A missing header is left for the compiler to report."""
    paths = (folder / name for name in _INCLUDE.findall(text))
    return [path.resolve() for path in paths if path.is_file()]


@functools.cache
def _header(path: Path) -> tuple[bytes, list[Path]]:
    content = path.read_bytes()
    return hashlib.sha256(content).digest(), _included(content.decode(), path.parent)
