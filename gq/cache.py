"""The on-disk cache of compiled kernels, verdicts and tuning results.

Entries carry a checksum and are written atomically, so damage or a race costs only a rebuild.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from gq.errors import FormatError
from gq.files import replacing

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """`$GQ_CACHE_DIR`, or `gq` in the user's cache folder."""
    # Unlike Path.home, this does not raise in a container whose user has no home.
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("GQ_CACHE_DIR") or Path(caches, "gq"))


def key(*parts: object) -> str:
    """A file name that stands for everything an entry depends on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read(section: str, name: str) -> bytes | None:
    """The entry, or None if it is absent or damaged."""
    try:
        stored = (directory() / section / name).read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def write(section: str, name: str, payload: bytes) -> None:
    """Store an entry, unless the cache is read-only or full."""
    folder = directory() / section
    with contextlib.suppress(OSError, FormatError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder / name) as scratch:
            scratch.write_bytes(hashlib.sha256(payload).digest() + payload)


def fetch(section: str, name: str, make: Callable[[], bytes]) -> bytes:
    """The entry, made and stored first if need be."""
    payload = read(section, name)
    if payload is None:
        payload = make()
        write(section, name, payload)
    return payload
