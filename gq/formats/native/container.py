"""The bytes of a .gq file: a fixed preamble, then safetensors with the graph in its metadata."""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gq.errors import FormatError
from gq.ir.types import DTYPES

MAGIC = b"\x89GQ\r\n\x1a\n\x00"
VERSION = 1
# The magic, the CRC-32 of the version and payload, the version, and the payload's length.
# This much is the same in every version, so that damage is never taken for a newer file.
_PREAMBLE = struct.Struct("<8sIIQ")
_HEADER_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype
    for dtype in map(np.dtype, DTYPES)
}


def pack(graph: Any, tensors: Mapping[str, np.ndarray]) -> bytes:
    import safetensors.numpy

    text = json.dumps(graph, separators=(",", ":"))
    return seal(safetensors.numpy.save(dict(tensors), {"graph": text}))


def seal(payload: bytes, version: int = VERSION) -> bytes:
    return _PREAMBLE.pack(MAGIC, _checksum(version, payload), version, len(payload)) + payload


def unpack(content: bytes, origin: str) -> tuple[Any, dict[str, np.ndarray]]:
    """The graph and the tensors, as views of `content`: safetensors' own reader copies each."""
    payload = unseal(content, origin)
    start = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(payload)[0]
    header = json.loads(bytes(payload[_HEADER_LENGTH.size : start]))
    graph = json.loads(header.pop("__metadata__")["graph"])
    data = payload[start:]
    return graph, {name: _tensor(data, **entry) for name, entry in header.items()}


def unseal(content: bytes, origin: str) -> memoryview:
    """The payload, once it is known to be whole and of a version that this gq reads."""
    if len(content) < _PREAMBLE.size:
        raise FormatError(f"{origin} is cut short; copy or save it again")
    _, checksum, version, length = _PREAMBLE.unpack_from(content)
    payload = memoryview(content)[_PREAMBLE.size :]
    if len(payload) != length:
        raise FormatError(
            f"{origin} is cut short or damaged: it has {len(content)} bytes and should have "
            f"{length + _PREAMBLE.size}; copy or save it again"
        )
    if checksum != _checksum(version, payload):
        raise FormatError(f"{origin} is damaged: its checksum is wrong; copy or save it again")
    if version > VERSION:
        raise FormatError(
            f"{origin} has format version {version}, and this gq reads up to {VERSION}; upgrade gq"
        )
    return payload


def _checksum(version: int, payload: bytes | memoryview) -> int:
    return zlib.crc32(payload, zlib.crc32(version.to_bytes(4, "little")))


def _tensor(data: memoryview, dtype: str, shape: list[int], data_offsets: list[int]) -> np.ndarray:
    begin, end = data_offsets
    array = np.frombuffer(data[begin:end], _DTYPES[dtype].newbyteorder("<")).reshape(shape)
    return np.require(array, _DTYPES[dtype], "A")
